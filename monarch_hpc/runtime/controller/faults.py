"""What the controller does about a failure that no actor has handled."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import time
import traceback
from collections import Counter
from queue import SimpleQueue

from monarch_hpc import config
from monarch_hpc.runtime.calls.messenger import NODE, handles
from monarch_hpc.runtime.calls.reports import MeshFailure, format_ranks
from monarch_hpc.runtime.protocol import wire

_ACTOR_FAULT_TIMEOUT = 5
_POLL = 0.25

_queue: SimpleQueue[MeshFailure | threading.Event] = SimpleQueue()
_thread: list[threading.Thread] = []
_open: dict[str, MeshFailure] = {}  # By cause: printed, and not yet raised to any caller.
_printed: dict[str, float] = {}
_handled: set[str] = set()
_unread: Counter[str] = Counter()
exiting = threading.Event()


def start() -> None:
    """Call this early: no thread can start while the interpreter exits."""
    _thread.append(threading.Thread(target=_serve, name="monarch-faults", daemon=True))
    _thread[0].start()


def submit(failure: MeshFailure) -> None:
    """Hand a failure to the fault hook, on a thread of its own."""
    _queue.put(failure)


def _serve() -> None:
    while True:
        item = _queue.get()
        if isinstance(item, threading.Event):
            item.set()
            continue
        try:
            sys.modules["monarch_hpc.actor"].unhandled_fault_hook(item)
        except BaseException as error:
            if not isinstance(error, SystemExit):
                traceback.print_exc()
            _open[item._ending.cause] = item
            _handled.discard(item._ending.cause)
            return _exit(f"{item.report()}\nmonarch: exiting, because the fault hook raised.")


def default_hook(failure: MeshFailure) -> None:
    """Print the report. Then exit with status 1, unless the failure is raised to a caller in time."""
    ending = failure._ending
    if ending.cause in _open:
        return
    _open[ending.cause] = failure
    # Ranks that fail in the same way at the same time print once.
    what, now = ending.text.partition("\n")[2] if ending.in_actor else ending.cause, time.monotonic()
    if what and now - _printed.get(what, -60) < _ACTOR_FAULT_TIMEOUT:
        say(f"monarch: so has {format_ranks(failure.crashed_ranks)} of {failure.mesh_name}, on {ending.hostname}.")
    else:
        say(f"monarch: {failure.report()}")
    _printed[what] = now
    if not is_interactive():
        longest = config.seconds("fault_timeout")
        soonest = min(_ACTOR_FAULT_TIMEOUT, longest) if ending.in_actor else longest
        NODE.later(soonest, lambda: _check(ending.cause, now + longest))


def is_interactive() -> bool:
    return hasattr(sys, "ps1") or bool(sys.flags.inspect) or "ipykernel" in sys.modules


def _check(cause: str, deadline: float) -> None:
    if cause in _handled or exiting.is_set():
        return
    if _unread[cause] > 0 and time.monotonic() < deadline:
        return NODE.timers.later(_POLL, lambda: _check(cause, deadline))
    threading.Thread(target=_exit, args=(verdict(),), name="monarch-exit", daemon=True).start()


def verdict() -> str:
    """Return why the exit status must be 1, or nothing."""
    names = sorted({failure.mesh_name for cause, failure in list(_open.items()) if cause not in _handled})
    if not names or is_interactive():
        return ""
    return (
        f"monarch: exiting with status 1, because nothing handled the failure of {', '.join(names)}. To carry on, "
        "catch SupervisionError from a call to it, or set monarch_hpc.actor.unhandled_fault_hook."
    )


def settle() -> str:
    """Let the hook see the failures that have come so far, and return the verdict."""
    seen = threading.Event()
    NODE.soon(lambda: _queue.put(seen) if _thread and _thread[0].is_alive() else seen.set())
    if threading.current_thread() not in _thread:
        seen.wait(5)
    return verdict()


def say(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        print(f"{text}\n", end="", file=sys.stderr, flush=True)  # In one write, so that no other line cuts in.


def _exit(why: str) -> None:
    """Exit from a thread, whatever the main one is doing."""
    say(why)
    if exiting.is_set() or is_interactive():
        return
    exiting.set()
    atexit._run_exitfuncs()
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(1)


@handles(wire.FailureSeen)
def _on_noticed(noticed: wire.FailureSeen) -> None:
    if noticed.unread:
        _unread[noticed.cause] += noticed.unread
    else:
        _handled.add(noticed.cause)
