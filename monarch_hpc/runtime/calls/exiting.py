"""How far this process is in the program's orderly end. `controller/ending.py` leads that."""

from __future__ import annotations

import math
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable

from monarch_hpc import config
from monarch_hpc.runtime.base.frames import belongs_to, is_installed
from monarch_hpc.runtime.protocol import wire


class ExitState:
    def __init__(self) -> None:
        # Set once the script has ended. It says what the running code is part of: `wire.WORK`, `LOOP` or `DAEMON`.
        self.origin: Callable[[], int] | None = None
        self.stage = wire.DRAINING
        self.is_patient = False  # All is being stopped, and only the controller limits how long that takes.
        self.sent = 0  # The messages that other work has sent since the script ended.
        self.failures: deque[wire.ActorEnded] = deque(maxlen=128)  # The latest here. Owners may not have heard yet.
        self.reason = ""  # Why this proc is being stopped.
        self.is_proc_ending = False  # Then all who have called its actors hear of that from the daemon.

    def counts(self, origin: int) -> bool:
        """Say whether the script's end waits for a call now."""
        return origin == wire.WORK or (origin == wire.LOOP and self.stage > wire.DRAINING)

    def patience(self) -> float | None:
        """Return the `patience` with which to stop a mesh now."""
        return math.inf if self.is_patient else None

    def limit(self, setting: str) -> float:
        """Return the seconds that a part of stopping may take now."""
        return math.inf if self.is_patient else config.seconds(setting)


# The `daemon` flag that a thread inherits from an actor in the controller. Python would wait for such a thread before
# the actor's `__cleanup__` could end it, so we do the waiting, after that.
JOINED_LAST = type("JoinedLast", (int,), {})(True)


def unfinished_threads() -> list[threading.Thread]:
    """Return those that a stopped process waits for."""
    others = set(threading.enumerate()) - {threading.main_thread(), threading.current_thread()}
    return sorted((one for one in others if one.daemon is JOINED_LAST or not one.daemon), key=lambda one: one.name)


def is_at_work(thread: threading.Thread) -> bool:
    """Say whether a thread runs the user's code, and does not just wait for a signal to go on or for the exit."""
    top = sys._current_frames().get(thread.ident or 0)
    codes = [frame.f_code for frame, _ in traceback.walk_stack(top)] if top else []
    users = [code for code in codes if not is_installed(code.co_filename)]
    if not users or any("main_thread" in code.co_names for code in users):
        return False
    return not belongs_to(codes[0].co_filename, threading)
