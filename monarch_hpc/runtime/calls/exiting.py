"""How far this process is in the program's orderly end. `root/ending.py` leads that."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable

from monarch_hpc import config


class Exit:
    # Set once the script has ended. It says whether the running code would never end, so nobody should wait for it.
    is_background: Callable[[], bool] | None = None
    is_patient = False  # All is being stopped, and only the controller limits how long that takes.
    sent = 0  # The messages that other work has sent since the script ended.


# The `daemon` flag that a thread inherits from an actor in the controller. Python would wait for such a thread before
# the actor's `__cleanup__` could end it, so we do the waiting, after that.
JOINED_LAST = type("JoinedLast", (int,), {})(True)


def unfinished_threads() -> list[threading.Thread]:
    """Return those that a stopped process waits for."""
    others = set(threading.enumerate()) - {threading.main_thread(), threading.current_thread()}
    return sorted((one for one in others if one.daemon is JOINED_LAST or not one.daemon), key=lambda one: one.name)


def patience() -> float | None:
    """Return the `patience` with which to stop a mesh now."""
    return math.inf if Exit.is_patient else None


def limit(setting: str) -> float:
    """Return the seconds that a part of stopping may take now."""
    return math.inf if Exit.is_patient else config.seconds(setting)
