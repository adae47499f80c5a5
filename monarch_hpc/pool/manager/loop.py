"""A small event loop, whose coroutines are generators that yield the futures of calls.

`asyncio` would take as long to pass on a call as the call itself takes.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from monarch_hpc.extension import futures

T = TypeVar("T")
Steps = Generator[futures.Future[Any], Any, T]
_EVENTS_AT_ONCE = 4096


class StepLoop:
    def __init__(self, on_error: Callable[[Exception], object]) -> None:
        """`on_error` gets what an action or a coroutine raises."""
        self._events: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._timers, self._on_error = futures.Timers(), on_error
        self.soon = self._events.put  # For any thread, and for finalizers.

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

    def turn(self, then: Callable[[], object]) -> None:
        """Wait for events, and handle those that have come. `then` runs after them."""
        try:
            with contextlib.suppress(Empty):
                self._events.get(timeout=self._timers.run_due())()
            for _ in range(min(self._events.qsize(), _EVENTS_AT_ONCE)):
                self._events.get()()
            then()
        except Exception as error:
            self._on_error(error)
