"""What the kernel knows of the work that an attempt's processes do."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import psutil

_BUSY_SHARE = 0.1  # Of a core. Polling takes less.
_STARVED_SHARE = 0.8  # Of the time, in the queue for a core. On a crowded node, a process that computes gets little.
_MAIN_THREAD_READS = 1 << 14  # Polling reads less between two samples.
_READ_RATE, _WRITE_RATE = 1e6, 1e5  # In bytes a second. Threads that monitor the system, or log, move less.


class _Usage(NamedTuple):
    read: int = 0
    written: int = 0
    seconds: float = 0
    queued: float = 0


def _usage(folder: str, seconds: float = 0) -> _Usage:
    """Only `read_bytes` shows the reading of a mapped file."""
    read = written = fetched = queued = 0
    with contextlib.suppress(OSError, ValueError):
        counts = re.findall(r"(?m)^(?:[rw]char|read_bytes): ([0-9]+)", Path(folder, "io").read_text())
        read, written, fetched = map(int, counts)
    with contextlib.suppress(OSError, IndexError):
        queued = int(Path(folder, "schedstat").read_text().split()[1])
    return _Usage(read + fetched, written, seconds, queued / 1e9)


class ActivityMeter:
    """Each method compares with its own last call."""

    def __init__(self) -> None:
        self._time, self._printed = time.monotonic(), 0
        self._processes: dict[int, _Usage] = {}
        self._main_threads: dict[int, _Usage] = {}

    def has_written(self, pid: int) -> bool:
        """Say whether a process's main thread has written anything, or has read much."""
        before, now = self._main_threads.get(pid, _Usage()), _usage(f"/proc/{pid}/task/{pid}")
        self._main_threads[pid] = now
        return now.read > before.read + _MAIN_THREAD_READS or now.written > before.written

    def measure(self, processes: Iterable[psutil.Process], printed: int) -> tuple[set[int], bool]:
        """Return those that have computed, and whether together they have moved much data.

        Args:
            printed: All their output so far, in bytes. It is no data.
        """
        before, began, self._processes, self._time = self._processes, self._time, {}, time.monotonic()
        span, computing, read, written = self._time - began, set(), 0, self._printed - printed
        self._printed = printed
        for process in processes:
            with contextlib.suppress(psutil.Error):
                now = self._processes[process.pid] = _usage(f"/proc/{process.pid}", sum(process.cpu_times()[:4]))
                old = before.get(process.pid, _Usage())
                read, written = read + now.read - old.read, written + now.written - old.written
                if now.seconds - old.seconds > _BUSY_SHARE * span or now.queued - old.queued > _STARVED_SHARE * span:
                    computing.add(process.pid)
        return computing, read > _READ_RATE * span or written > _WRITE_RATE * span
