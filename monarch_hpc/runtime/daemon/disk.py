"""A daemon's writes to its logs. A shared file system may stall for minutes, so a thread does them, in order."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from functools import partial

from monarch_hpc.runtime.sockets.loop import Action, Loop, guarded

_BACKLOG = 64 << 20
_WRITE_COST = 256  # The memory of a waiting write, besides its data.
_LAST_WAIT = 60  # How long a stall may keep a daemon that has ended.


class Disk:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._writes: queue.SimpleQueue[tuple[Action, int] | None] = queue.SimpleQueue()
        self._given = self._written = 0  # Each has one thread that changes it.
        self._thread = threading.Thread(target=self._serve, name="monarch-disk", daemon=True)

    def submit(self, write: Action, size: int = 0) -> None:
        if not self._given:
            self._thread.start()
        self._given += size + _WRITE_COST
        self._writes.put((write, size + _WRITE_COST))

    def lags(self, resume: Callable[[], None]) -> bool:
        """Say whether too much is waiting. If so, the loop calls `resume` once that has been written."""
        if self._given - self._written < _BACKLOG:
            return False
        self.submit(partial(self._loop.soon, resume))
        return True

    def _serve(self) -> None:
        for write, size in iter(self._writes.get, None):
            guarded(write)
            self._written += size

    def close(self) -> None:
        self._writes.put(None)
        if self._given:
            self._thread.join(_LAST_WAIT)
