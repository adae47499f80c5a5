"""`endpoint.map`: a queue of items, dealt to whichever actor is free."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sized
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from monarch_hpc.errors import SupervisionError
from monarch_hpc.runtime.base.future import Future, Promise, failed, on_done, wait
from monarch_hpc.runtime.calls import reports
from monarch_hpc.runtime.calls.senders import ActorSender

R = TypeVar("R")


class _Item(NamedTuple):
    number: int
    item: Any
    retries: int


class _Bar:
    """A progress bar, which can leave the screen and come back."""

    def __init__(self, title: str, items: Iterable[Any], wanted: bool | None) -> None:
        self._title, self._total, self._done = title, len(items) if isinstance(items, Sized) else None, 0
        self._wanted = sys.stderr.isatty() or "ipykernel" in sys.modules if wanted is None else wanted
        self._shown: Any = None

    def show(self) -> None:
        if self._wanted and self._shown is None:
            from rich import console, progress

            columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
            bar = progress.Progress(*columns, console=console.Console(stderr=True), redirect_stdout=sys.stdout.isatty())
            bar.add_task(self._title.replace("[", r"\["), total=self._total, completed=self._done)
            self._shown = bar
            bar.start()

    def advance(self) -> None:
        self._done += 1
        if self._shown is not None:
            self._shown.advance(self._shown.task_ids[0])

    def stop(self, erase: bool = False) -> None:
        bar, self._shown = self._shown, None
        if bar is not None:
            bar.live.transient = erase
            bar.stop()


class Dealer(Generic[R]):
    """Deals the items, and keeps each outcome until its turn."""

    def __init__(
        self,
        title: str,
        call: Callable[[int, Any], Future[R]],
        ranks: list[int],
        sender: ActorSender,
        items: Iterable[Any],
        ordered: bool,
        retries: int,
        progress: bool | None,
    ) -> None:
        if retries < 0:
            raise ValueError(f"retries counts reruns, so it cannot be {retries}.")
        self._call, self._ranks, self._ended, self._ordered = call, ranks, sender.ended, ordered
        self._bar = _Bar(title, items, progress)
        self._excuse = partial(reports.excuse, sender.messenger)
        self._tasks = (_Item(number, item, retries) for number, item in enumerate(items))
        self._free = deque(ranks)
        self._again: deque[_Item] = deque()
        self._running: dict[Future[R], tuple[int, _Item]] = {}
        self._answered: deque[Future[R]] = deque()
        self._outcomes: dict[int, Future[R]] = {}
        self._read = self._given = 0
        self._wakeup: Promise[None] = Promise()
        self._wakeup.set(None)
        self._is_over = False
        self.has_just_raised = False

    def next(self) -> R:
        try:
            while wakeup := self._step():
                wait(wakeup)
        except BaseException:
            self._bar.stop(erase=True)
            raise
        return self._give(StopIteration)

    async def anext(self) -> R:
        try:
            while wakeup := self._step():
                await wakeup
        except BaseException:
            self._bar.stop(erase=True)
            raise
        return self._give(StopAsyncIteration)

    def cancel(self) -> None:
        self._is_over = True
        self._outcomes.clear()
        self._answered.clear()
        while self._running:
            self._running.popitem()[0].cancel()
        self._wakeup.set(None)
        self._bar.stop()

    def _step(self) -> Future[None] | None:
        """Return what to wait for; or None, once the next outcome is here or there is no more."""
        self.has_just_raised = False
        try:
            return None if self._is_over else self._work()
        except BaseException:  # Ctrl-C may have come between taking an item and dealing it.
            self.cancel()
            raise

    def _work(self) -> Future[None] | None:
        self._bar.show()
        if self._wakeup.done():  # Before the answers are read, so that no later one goes unheard.
            self._wakeup = Promise(lambda: next(iter(self._running), Future())._describe())
        for _ in range(len(self._answered)):
            self._collect(self._answered.popleft())
        self._deal()
        return self._wakeup if self._running and self._given not in self._outcomes else None

    def _give(self, end: type[Exception]) -> R:
        outcome = self._outcomes.pop(self._given, None)
        self._given += 1
        if not (self._running or self._outcomes or self._is_over):
            self._excuse(self._ended[rank] for rank in self._ranks if rank in self._ended)
            self.cancel()
        if outcome is None:
            raise end
        try:
            return wait(outcome)
        except Exception as error:
            self.has_just_raised = True
            self._bar.stop(erase=True)  # The caller may never ask again.
            if isinstance(error, StopIteration | StopAsyncIteration):
                raise RuntimeError(f"An item of map raised {type(error).__name__}.") from error
            raise

    def _deal(self) -> None:
        """Keep every live actor busy."""
        while self._free:
            rank = self._free.popleft()
            # With no actor left, a call to a dead one raises the error that explains why.
            if (was_dead := rank in self._ended) and (self._free or self._running):
                self._excuse([self._ended[rank]])
                continue
            task = self._next_task()
            if task is None:
                self._free.appendleft(rank)
                break
            try:
                future = self._call(rank, task.item)
            except Exception as error:  # It cannot be pickled.
                future = failed(error)
            self._running[future] = (rank, task._replace(retries=0) if was_dead else task)
            on_done(future, partial(self._on_answer, future))

    def _next_task(self) -> _Item | None:
        if self._again:
            return self._again.popleft()
        try:
            task = next(self._tasks, None)
        except Exception as error:  # That is the last of the items.
            self._keep(self._read, failed(error))
            return None
        self._read += task is not None
        return task

    def _on_answer(self, future: Future[R]) -> None:
        self._answered.append(future)
        self._wakeup.set(None)

    def _collect(self, future: Future[R]) -> None:
        rank, task = self._running.pop(future)
        self._free.append(rank)
        if task.retries and isinstance(future.exception(), SupervisionError):
            self._again.append(task._replace(retries=task.retries - 1))
        else:
            self._keep(task.number, future)
            self._bar.advance()

    def _keep(self, number: int, outcome: Future[R]) -> None:
        self._outcomes[number if self._ordered else self._given + len(self._outcomes)] = outcome


class _Results(Generic[R]):
    """Being dropped is how these learn that their user has left, so no traceback may hold on to one."""

    _dealer: Dealer[R]
    _is_midway = False  # It has begun, and no item's error has just ended a loop over it.

    def __next__(self) -> R:
        try:
            return self._dealer.next()
        finally:
            self._is_midway = not self._dealer.has_just_raised
            del self

    async def __anext__(self) -> R:
        try:
            return await self._dealer.anext()
        finally:
            self._is_midway = not self._dealer.has_just_raised
            del self

    def close(self) -> None:
        """Cancel the items under way, and read no more."""
        self._dealer.cancel()

    async def aclose(self) -> None:
        self.close()


class _Iteration(_Results[R]):
    """One loop over the results. Leaving it cancels the rest, unless an item's error is what ended it."""

    def __init__(self, mapping: MapResults[R]) -> None:
        self._mapping, self._dealer = mapping, mapping._dealer

    def __iter__(self) -> _Iteration[R]:
        return self

    def __aiter__(self) -> _Iteration[R]:
        return self

    def __del__(self) -> None:
        if self._is_midway:
            self.close()


class MapResults(_Results[R]):
    """The results. Items are read, and dealt, as this is iterated.

    An item's error is raised in its place, and the rest follow if you ask for them. Leaving a loop in any other way,
    or dropping this, cancels those under way.
    """

    def __init__(self, dealer: Dealer[R]) -> None:
        self._dealer = dealer

    def __iter__(self) -> Iterator[R]:
        return _Iteration(self)

    def __aiter__(self) -> AsyncIterator[R]:
        return _Iteration(self)

    def __del__(self) -> None:
        self.close()
