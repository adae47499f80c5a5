"""Which process and which actor the running code belongs to, and which message it is handling.

Only the API's entry points and unpickling look the process's runtime up here. All other objects are handed their parts.
"""

from __future__ import annotations

import threading
from contextvars import ContextVar

from monarch_hpc.runtime.base.hooks import Hook
from monarch_hpc.runtime.calls.caller import Caller
from monarch_hpc.runtime.calls.supervision import Owner
from monarch_hpc.runtime.protocol import wire

# The call is None outside an endpoint.
running: ContextVar[tuple[Owner, wire.Call | None] | None] = ContextVar("monarch_running", default=None)
started: Caller | None = None  # Set once, by a proc's main function or the start of a controller.
_starting = threading.Lock()


def caller() -> Caller:
    """Return this process's runtime. The first use in a process that is no proc makes it a controller."""
    if started:
        return started
    with _starting:
        return started or Hook.START_CONTROLLER.load()()


def install(runtime: Caller) -> None:
    global started
    started = runtime


def current() -> Owner:
    """Return the running actor, or else the owner of what this process does outside any."""
    now = running.get()
    return now[0] if now else caller().owner


def current_if_started() -> Owner | None:
    return current() if started else None
