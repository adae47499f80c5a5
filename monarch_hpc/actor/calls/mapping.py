"""`endpoint.map`: a queue of items, dealt to whichever actor is free."""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sized
from functools import partial
from typing import Any, Generic, TypeVar

from monarch_hpc.errors import SupervisionError
from monarch_hpc.runtime.base.future import Future, Promise, failed, on_done, wait
from monarch_hpc.runtime.base.progress import Bar
from monarch_hpc.runtime.calls import reports
from monarch_hpc.runtime.calls.senders import ActorSender
from monarch_hpc.runtime.protocol.dealer import Deal, Dealer, DealtHost, DealtTask, Pace, Size, TaskNeeds

R = TypeVar("R")


class _Item(DealtTask):
    __slots__ = ("item",)

    def __init__(self, item: Any, retries: int) -> None:
        super().__init__(TaskNeeds(), Pace(), retries)
        self.item = item


class _Rank(DealtHost):
    def __init__(self, rank: int) -> None:
        super().__init__(Size())
        self.rank = rank


class MapRun(Generic[R]):
    """Makes the calls that the dealer asks for, and keeps each outcome until its turn."""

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
        self._bar = Bar(title, len(items) if isinstance(items, Sized) else None, progress)
        self._excuse = partial(reports.excuse, sender.messenger)
        self._tasks = (_Item(item, retries) for item in items)
        self._dealer: Dealer[_Item, _Rank] = Dealer()
        for rank in ranks:
            self._dealer.add_host(_Rank(rank))
        self._running: dict[Future[R], Deal[_Item, _Rank]] = {}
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
        dealer = self._dealer
        while dealer.deals < len(dealer.hosts) and (dealer.waiting or self._read_item()):
            if not (deals := dealer.deal(0)):  # The item waits for another actor than the one that it has failed on.
                break
            for deal in deals:
                self._start(deal)

    def _start(self, deal: Deal[_Item, _Rank]) -> None:
        (task,), ((actor, _),) = deal.tasks, deal.seats
        if actor.rank in self._ended:
            if self._dismiss(actor):
                self._dealer.release(deal)
                return self._dealer.give_back([task])
            task.retries = 0
        try:
            future = self._call(actor.rank, task.item)
        except Exception as error:  # It cannot be pickled.
            future = failed(error)
        self._running[future] = deal
        on_done(future, partial(self._on_answer, future))

    def _dismiss(self, actor: _Rank) -> bool:
        """Deal no more to a dead actor, unless it is the last: a call to it raises the error that explains why."""
        if has_others := len(self._dealer.hosts) > 1:
            self._excuse([self._ended[actor.rank]])
            self._dealer.remove_host(actor)
        return has_others

    def _read_item(self) -> bool:
        try:
            task = next(self._tasks, None)
        except Exception as error:  # That is the last of the items.
            self._keep(self._read, failed(error))
            return False
        if task:
            self._dealer.add(task)
            self._read += 1
        return bool(task)

    def _on_answer(self, future: Future[R]) -> None:
        self._answered.append(future)
        self._wakeup.set(None)

    def _collect(self, future: Future[R]) -> None:
        self._dealer.release(deal := self._running.pop(future))
        (task,), ((actor, _),) = deal.tasks, deal.seats
        if actor.rank in self._ended:
            self._dismiss(actor)
        is_lost = task.retries and isinstance(future.exception(), SupervisionError)
        if not (is_lost and self._dealer.retry(task, actor)):
            self._keep(task.number, future)
            self._bar.advance()

    def _keep(self, number: int, outcome: Future[R]) -> None:
        self._outcomes[number if self._ordered else self._given + len(self._outcomes)] = outcome


class _Results(Generic[R]):
    """Being dropped is how these learn that their user has left, so no traceback may hold on to one."""

    _run: MapRun[R]
    _is_midway = False  # It has begun, and no item's error has just ended a loop over it.

    def __next__(self) -> R:
        try:
            return self._run.next()
        finally:
            self._is_midway = not self._run.has_just_raised
            del self

    async def __anext__(self) -> R:
        try:
            return await self._run.anext()
        finally:
            self._is_midway = not self._run.has_just_raised
            del self

    def close(self) -> None:
        """Cancel the items under way, and read no more."""
        self._run.cancel()

    async def aclose(self) -> None:
        self.close()


class _Iteration(_Results[R]):
    """One loop over the results. Leaving it cancels the rest, unless an item's error is what ended it."""

    def __init__(self, mapping: MapResults[R]) -> None:
        self._mapping, self._run = mapping, mapping._run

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

    def __init__(self, run: MapRun[R]) -> None:
        self._run = run

    def __iter__(self) -> Iterator[R]:
        return _Iteration(self)

    def __aiter__(self) -> AsyncIterator[R]:
        return _Iteration(self)

    def __del__(self) -> None:
        self.close()
