"""A small event loop, whose coroutines are generators that yield the futures of calls.

`asyncio` would take as long to pass on a call as the call itself takes.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, TypeVar

from monarch_hpc.extension import futures, process

T = TypeVar("T")
Steps = Generator[futures.Future[Any], Any, T]


class StepLoop:
    def __init__(self, on_error: Callable[[Exception], object]) -> None:
        """`on_error` gets what an action or a coroutine raises."""
        self._events: deque[Callable[[], object]] = deque()
        self._timers, self._on_error = futures.Timers(), on_error
        self._wake: Callable[[], object] = int

    def soon(self, action: Callable[[], object]) -> None:
        """For any thread, and for finalizers."""
        self._events.append(action)
        self._wake()

    def later(self, delay: float, action: Callable[[], object]) -> None:
        self._timers.later(delay, partial(self.soon, action))

    def start(self, steps: Steps[None]) -> None:
        self._resume(steps, None)

    def _resume(self, steps: Steps[None], awaited: futures.Future[Any] | None) -> None:
        value, error = futures.outcome(awaited) if awaited else (None, None)
        try:
            awaited = steps.throw(error) if error else steps.send(value)
        except StopIteration:
            return
        futures.on_done(awaited, partial(self.soon, partial(self._resume, steps, awaited)))

    def run(self, is_over: Callable[[], object], after_events: Callable[[], object]) -> None:
        events, (sleep, self._wake) = self._events, process.idler()
        try:
            while not is_over():
                try:
                    pause = self._timers.run_due()
                    if not events:
                        sleep(pause)
                    for _ in range(len(events)):
                        events.popleft()()
                    after_events()
                except Exception as error:
                    self._on_error(error)
        finally:
            self._wake = int
            self._timers.heap.clear()
            events.clear()
