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
from functools import partial

from monarch_hpc import config
from monarch_hpc.runtime.base.hooks import Hook
from monarch_hpc.runtime.calls.reports import MeshFailure, format_ranks, reason_of
from monarch_hpc.runtime.messaging.messenger import Messenger
from monarch_hpc.runtime.protocol import wire
from monarch_hpc.runtime.sockets.loop import JobThread

_ACTOR_FAULT_TIMEOUT = 5
_POLL = 0.25


class FaultMonitor:
    def __init__(self, messenger: Messenger) -> None:
        self._messenger, self.thread = messenger, JobThread("monarch-faults")
        self._open: dict[str, MeshFailure] = {}  # By cause: printed, and not yet raised to any caller.
        self._printed: dict[str, float] = {}
        self._handled: set[str] = set()
        self._unread: Counter[str] = Counter()
        self.exiting = threading.Event()
        self._has_hook_raised = False

    def submit(self, failure: MeshFailure) -> None:
        """Hand a failure to the fault hook, on a thread of its own."""
        self.thread.jobs.put(partial(self._run_hook, failure))

    def _run_hook(self, failure: MeshFailure) -> None:
        if self._has_hook_raised:
            return
        try:
            Hook.FAULT_HOOK.load()(failure)
        except BaseException as error:
            self._has_hook_raised = True
            if not isinstance(error, SystemExit):
                traceback.print_exc()
            self._open[reason_of(failure).cause] = failure
            self._handled.discard(reason_of(failure).cause)
            self._exit(f"{failure.report()}\nmonarch: exiting, because the fault hook raised.")

    def report(self, failure: MeshFailure) -> None:
        """Do what the default hook does."""
        why = reason_of(failure)
        if why.cause in self._open:
            return
        self._open[why.cause] = failure
        # Ranks that fail in the same way at the same time print once.
        what, now = why.text.partition("\n")[2] if why.in_actor else why.cause, time.monotonic()
        if what and now - self._printed.get(what, -60) < _ACTOR_FAULT_TIMEOUT:
            say(f"monarch: so has {format_ranks(failure.crashed_ranks)} of {failure.mesh_name}, on {why.hostname}.")
        else:
            say(f"monarch: {failure.report()}")
        self._printed[what] = now
        if not is_interactive():
            longest = config.seconds("fault_timeout")
            soonest = min(_ACTOR_FAULT_TIMEOUT, longest) if why.in_actor else longest
            self._messenger.later(soonest, lambda: self._check(why.cause, now + longest))

    def _check(self, cause: str, deadline: float) -> None:
        if cause in self._handled or self.exiting.is_set():
            return
        if self._unread[cause] > 0 and time.monotonic() < deadline:
            return self._messenger.timers.later(_POLL, lambda: self._check(cause, deadline))
        threading.Thread(target=self._exit, args=(self.verdict(),), name="monarch-exit", daemon=True).start()

    def verdict(self) -> str:
        """Return why the exit status must be 1, or nothing."""
        names = sorted({failure.mesh_name for cause, failure in list(self._open.items()) if cause not in self._handled})
        if not names or is_interactive():
            return ""
        return (
            f"monarch: exiting with status 1, because nothing handled the failure of {', '.join(names)}. To carry on, "
            "catch SupervisionError from a call to it, or set monarch_hpc.actor.unhandled_fault_hook."
        )

    def settle(self) -> str:
        """Let the hook see the failures that have come so far, and return the verdict."""
        seen = threading.Event()
        self._messenger.soon(partial(self.thread.jobs.put, seen.set))
        if threading.current_thread() is not self.thread:
            seen.wait(5)
        return self.verdict()

    def _exit(self, why: str) -> None:
        """Exit from a thread, whatever the main one is doing."""
        say(why)
        if self.exiting.is_set() or is_interactive():
            return
        self.exiting.set()
        atexit._run_exitfuncs()
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(1)

    def on_failure_seen(self, seen: wire.FailureSeen) -> None:
        if seen.unread:
            self._unread[seen.cause] += seen.unread
        else:
            self._handled.add(seen.cause)


def is_interactive() -> bool:
    return hasattr(sys, "ps1") or bool(sys.flags.inspect) or "ipykernel" in sys.modules


def say(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        print(f"{text}\n", end="", file=sys.stderr, flush=True)  # In one write, so that no other line cuts in.
