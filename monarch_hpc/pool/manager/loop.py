"""A small event loop, whose coroutines are generators that yield the futures of calls.

`asyncio` would take as long to pass on a call as the call itself takes. So would handing a lone task to the loop's
thread, and its result back. So while that thread sleeps, another may take a turn in its place.
"""

from __future__ import annotations

import _signal  # Without the enums of `signal`, which cost ten times the system call.
import threading
from collections import deque
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, TypeVar

from monarch_hpc.extension import futures, process

T = TypeVar("T")
Steps = Generator[futures.Future[Any], Any, T]
_FOLLOW_SECONDS = 0.01


class StepLoop:
    def __init__(self, after_events: Callable[[], object], on_error: Callable[[BaseException], object]) -> None:
        """`on_error` gets what an action or a coroutine raises."""
        self._events: deque[Callable[[], object]] = deque()
        self._timers, self._after_events, self._on_error = futures.Timers(), after_events, on_error
        self._wake: Callable[[], object] = int
        self._turn_lock = threading.Lock()  # Free only while the loop's thread sleeps.
        self._turn_lock.acquire()
        self._guest = 0  # The thread that is about to take a turn, so that its own events need wake nobody.

    def soon(self, action: Callable[[], object]) -> None:
        """For any thread, and for finalizers."""
        self._events.append(action)
        if self._guest != threading.get_ident():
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

    def _turn(self) -> None:
        try:
            for _ in range(len(events := self._events)):
                events.popleft()()
            self._after_events()
        except BaseException as error:
            self._on_error(error)
            if not isinstance(error, Exception) and self._guest == threading.get_ident():
                raise

    def run(self, is_over: Callable[[], object]) -> None:
        sleep, self._wake = process.idler()
        try:
            while not is_over():
                pause = self._timers.run_due()
                if not self._events:
                    self._turn_lock.release()
                    sleep(pause)
                    self._turn_lock.acquire()
                self._turn()
        finally:
            self._wake = int
            self._timers.heap.clear()
            self._events.clear()

    def visit(self, action: Callable[[], object], call: futures.Future[Any] | None = None) -> None:
        """Like `soon`, but take the turn on this thread if possible, after a short wait for the answer to `call`."""
        try:
            self._guest = threading.get_ident()
            self._events.append(action)
            if call is None or futures.wait_all([call], _FOLLOW_SECONDS):
                self._take_turn()
        finally:
            self._guest = 0
            if self._events:
                self._wake()

    def _take_turn(self) -> None:
        """Ctrl-C is put off until the turn is over."""
        usual, caught = _signal.getsignal(_signal.SIGINT), list[Any]()
        if is_exposed := callable(usual) and threading.current_thread() is threading.main_thread():
            _signal.signal(_signal.SIGINT, lambda *arguments: caught.append(arguments))
        try:
            if self._turn_lock.acquire(blocking=False):
                try:
                    self._turn()
                finally:
                    self._turn_lock.release()
        finally:
            if is_exposed:
                _signal.signal(_signal.SIGINT, usual)
            if caught:
                usual(*caught[0])
