"""What the kernel knows of the work that an attempt's processes do."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Iterable
from pathlib import Path

import psutil

_BUSY_SHARE = 0.1  # Of a core. Polling takes less.
_BUSY_BYTES = 1 << 14  # And reads less between two samples.


def _bytes_moved(path: str) -> tuple[int, int]:
    with contextlib.suppress(OSError, ValueError):
        read, written = re.findall(r"(?m)^[rw]char: ([0-9]+)", Path(path).read_text())
        return int(read), int(written)
    return 0, 0


class ActivityMeter:
    def __init__(self) -> None:
        self._time = time.monotonic()
        self._processes: dict[int, tuple[float, int, int]] = {}
        self._main_threads: dict[int, tuple[int, int]] = {}

    def has_written(self, pid: int) -> bool:
        """Say whether a process's main thread has written anything since the last call, or has read much."""
        before, now = self._main_threads.get(pid, (0, 0)), _bytes_moved(f"/proc/{pid}/task/{pid}/io")
        self._main_threads[pid] = now
        return now[0] > before[0] + _BUSY_BYTES or now[1] > before[1]

    def is_busy(self, processes: Iterable[psutil.Process], spinning: set[int]) -> bool:
        """Say whether any has computed, or moved many bytes, since the last call. Those that spin never compute."""
        before, began, self._processes, self._time = self._processes, self._time, {}, time.monotonic()
        for process in processes:
            with contextlib.suppress(psutil.Error):
                seconds = 0 if process.pid in spinning else sum(process.cpu_times()[:4])
                self._processes[process.pid] = seconds, *_bytes_moved(f"/proc/{process.pid}/io")
        for pid, (seconds, *moved) in self._processes.items():
            old_seconds, *old_moved = before.get(pid, (0, 0, 0))
            if seconds - old_seconds > _BUSY_SHARE * (self._time - began) or sum(moved) > sum(old_moved) + _BUSY_BYTES:
                return True
        return False
