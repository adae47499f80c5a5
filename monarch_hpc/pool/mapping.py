"""`Pool.map`: it reads its items a little ahead of the workers, so that its memory does not grow with their number."""

from __future__ import annotations

import concurrent.futures
import contextlib
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from queue import Empty, SimpleQueue
from typing import Any

from monarch_hpc.extension.dealing import Bar
from monarch_hpc.pool.manager.manager import Manager
from monarch_hpc.pool.task import Task, TaskFuture

_AHEAD, _AHEAD_PER_CPU, _AHEAD_BYTES = 4096, 16, 256 << 20
_READING_SECONDS = 0.05  # Items may come slowly, and results must not wait for them.
_PERIOD = 0.1


class Sweep:
    """The futures of tasks that an iterator submits. Only the user's thread runs it. It may yield None for a pause.

    Args:
        ahead: The most tasks that are submitted and not yet taken. By default, only unfinished ones are limited.
    """

    def __init__(
        self, manager: Manager, tasks: Iterator[Task | None], bar: Bar, is_ordered: bool, ahead: int | None = None
    ) -> None:
        self._manager, self._bar, self._is_ordered, self._limit = manager, bar, is_ordered, ahead
        self._tasks: Iterator[Task | None] | None = tasks
        self._error: Exception | None = None  # Of the iterator. It is raised after the results before it.
        self._futures: deque[TaskFuture] = deque()  # If they are ordered, those that have not been taken.
        self._sizes: dict[TaskFuture, int] = {}  # Of the unfinished.
        self._ended: SimpleQueue[Any] = SimpleQueue()
        self._on_done = self._ended.put
        self._bytes = self._finished = 0
        self._shown_at = time.monotonic()
        self.has_begun = False
        self.on_pause: Callable[[], object] = int  # Is called whenever all results so far have been taken.

    @property
    def has_items(self) -> bool:
        return self._tasks is not None

    def _window(self) -> int:
        return self._limit or _AHEAD + _AHEAD_PER_CPU * int(self._manager.cpus)

    def read(self, is_waiting: bool = False, seconds: float = _READING_SECONDS) -> bool:
        """Submit more tasks, and say whether only the time has stopped that.

        Results that wait for a slow reader count as ahead. Those that wait for a long task do not.
        """
        is_ahead = self._futures if self._is_ordered and (self._limit or not is_waiting) else self._sizes
        room, deadline = self._window() - len(is_ahead), time.monotonic() + seconds
        while room > 0 and (self._bytes < _AHEAD_BYTES or len(self._sizes) <= 2 * self._manager.cpus):
            if not self._read_one():
                return False
            if time.monotonic() > deadline:
                return True
            room -= 1
        return False

    def read_all(self) -> None:
        while self._read_one():
            pass

    def _read_one(self) -> bool:
        try:
            task = next(self._tasks) if self._tasks else None
        except Exception as error:
            task, self._tasks, self._error = None, None, None if isinstance(error, StopIteration) else error
        if task is None:
            return False
        future = task.future
        self._sizes[future] = size = task.size
        self._bytes += size
        if self._is_ordered:
            self._futures.append(future)
        future.add_done_callback(self._on_done)
        return True

    def _note(self, future: TaskFuture) -> None:
        self._bytes -= self._sizes.pop(future)
        self._finished += 1
        if not self._is_ordered:
            self._futures.append(future)

    def _show(self) -> None:
        if self._bar.is_wanted and time.monotonic() > self._shown_at + _PERIOD:
            self._shown_at, status = time.monotonic(), self._manager.status()
            counts = f"{status.running} running, {status.waiting} waiting, {status.failed} failed"
            self._bar.update(self._finished, f"{counts}; {status.reason}" if status.reason else counts)
            self._bar.show()

    def futures(self, deadline: float | None = None) -> Generator[TaskFuture, None, None]:
        """Yield each future once it is done. Leaving the loop cancels the rest."""
        self.has_begun, futures, sizes, ended = True, self._futures, self._sizes, self._ended
        try:
            while futures or sizes or self._tasks:
                while futures and futures[0] not in sizes:
                    yield futures.popleft()
                    if self._tasks and len(futures) + len(sizes) * (not self._is_ordered) == self._window() // 2:
                        self.read()
                self.on_pause()
                self._show()
                is_reading = self._tasks and 2 * len(sizes) <= self._window() and self.read(is_waiting=True)
                left = _PERIOD if deadline is None else min(_PERIOD, deadline - time.monotonic())
                with contextlib.suppress(Empty):
                    self._note(ended.get(bool(sizes) and not is_reading, max(left, 0)))
                for _ in range(ended.qsize()):
                    self._note(ended.get())
                if left <= 0 and sizes and not (futures and futures[0] not in sizes):
                    raise concurrent.futures.TimeoutError(f"The time is up, and {len(sizes)} tasks have not ended.")
            self._bar.update(self._finished)
            if self._error:
                raise self._error
        finally:
            self._tasks = None
            for future in list(sizes):
                future.cancel()
            self._bar.stop(erase=bool(sizes))


def results(sweep: Sweep, deadline: float | None) -> Iterator[Any]:
    with contextlib.closing(sweep.futures(deadline)) as futures:
        for future in futures:
            yield future.result()
