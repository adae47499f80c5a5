"""Which actor the running code belongs to, and which message it is handling."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextvars import ContextVar

from monarch_hpc.runtime.calls.supervision import Owner
from monarch_hpc.runtime.controller import controller
from monarch_hpc.runtime.protocol import wire

# The call is None outside an endpoint.
running: ContextVar[tuple[Owner, wire.Call | None] | None] = ContextVar("monarch_running", default=None)
_process: list[Owner] = []
_starting = threading.Lock()
when_started: list[Callable[[], None]] = []  # What a new controller runs.


def current() -> Owner:
    """Return the running actor. The first use in a process that is no proc makes it a controller."""
    now = running.get()
    return now[0] if now else process()


def current_if_started() -> Owner | None:
    return current() if _process else None


def process() -> Owner:
    """Return the owner of what this process does outside any actor."""
    if not _process:
        with _starting:
            if not _process:
                _process.append(controller.start())
                for hook in when_started:
                    hook()
    return _process[0]


def become_proc(owner: Owner) -> None:
    _process.append(owner)
