"""`endpoint.map`: a queue of items, dealt to whichever actor is free."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Iterator, Sized
from contextlib import closing, contextmanager
from typing import Any, Generic, NamedTuple, TypeVar

from monarch_hpc.errors import SupervisionError
from monarch_hpc.runtime.calls import reports
from monarch_hpc.runtime.calls.future import Future, Promise
from monarch_hpc.runtime.protocol import wire

R = TypeVar("R")


class _Task(NamedTuple):
    number: int
    item: Any
    retries: int


@contextmanager
def _progress_bar(title: str, items: Iterable[Any], wanted: bool | None) -> Iterator[Callable[[], None]]:
    """Yield the function that counts one item as done."""
    if not (sys.stderr.isatty() or "ipykernel" in sys.modules if wanted is None else wanted):
        yield lambda: None
        return
    from rich import console, progress

    columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
    with progress.Progress(*columns, console=console.Console(stderr=True), redirect_stdout=sys.stdout.isatty()) as bar:
        task = bar.add_task(title.replace("[", r"\["), total=len(items) if isinstance(items, Sized) else None)
        yield lambda: bar.advance(task)


class Mapping(Generic[R]):
    """The results. Items are read, and dealt, as this is iterated; leaving the loop early cancels those under way."""

    def __init__(
        self,
        title: str,
        call: Callable[[int, Any], Future[R]],
        ranks: list[int],
        ended: dict[int, wire.Ending],
        items: Iterable[Any],
        ordered: bool,
        retries: int,
        progress: bool | None,
    ) -> None:
        if retries < 0:
            raise ValueError(f"retries counts reruns, so it cannot be {retries}.")
        self._title, self._call, self._ranks, self._ended = title, call, ranks, ended
        self._tasks = (_Task(number, item, retries) for number, item in enumerate(items))
        self._free = deque(ranks)
        self._again: deque[_Task] = deque()
        self._running: dict[Future[R], tuple[int, _Task]] = {}
        self._answered: deque[Future[R]] = deque()
        self._bell: Future[None] = Future()
        self._steps = self._run(_progress_bar(title, items, progress), ordered)

    def __iter__(self) -> Iterator[R]:
        with closing(self._steps):
            while True:
                try:
                    yield next(self)
                except StopIteration:
                    return

    def __next__(self) -> R:
        for bell, value in self._steps:
            if bell is None:
                return value
            bell._result()
        raise StopIteration

    async def __aiter__(self) -> AsyncIterator[R]:
        with closing(self._steps):
            for bell, value in self._steps:
                if bell is None:
                    yield value
                else:
                    await bell

    def _run(self, bar: Any, ordered: bool) -> Generator[tuple[Future[None] | None, Any], None, None]:
        """Yield (a future to wait for, None), or (None, a result)."""
        results: dict[int, R] = {}
        yielded = 0
        try:
            with bar as advance:
                while self._deal() or results:
                    if self._answered:
                        for number, result in self._collect(self._answered.popleft()):
                            results[number if ordered else yielded + len(results)] = result
                            advance()
                    elif yielded in results:
                        yield None, results.pop(yielded)
                        yielded += 1
                    else:
                        self._bell = Promise(lambda: next(iter(self._running), Future())._describe())
                        if not self._answered:
                            yield self._bell, None
            reports.excuse(self._ended[rank] for rank in self._ranks if rank in self._ended)
        finally:
            for future in self._running:
                future.cancel()

    def _deal(self) -> bool:
        """Keep every live actor busy, and say whether any is."""
        while self._free:
            rank = self._free.popleft()
            # With no actor left, a call to a dead one raises the error that explains why.
            if (was_dead := rank in self._ended) and (self._free or self._running):
                reports.excuse([self._ended[rank]])
                continue
            task = self._again.popleft() if self._again else next(self._tasks, None)
            if task is None:
                self._free.appendleft(rank)
                break
            future = self._call(rank, task.item)
            self._running[future] = (rank, task._replace(retries=0) if was_dead else task)
            future._when_done(lambda future=future: self._ring(future))  # type: ignore[misc]
        return bool(self._running)

    def _ring(self, future: Future[R]) -> None:
        self._answered.append(future)
        self._bell._set(None)

    def _collect(self, future: Future[R]) -> list[tuple[int, R]]:
        rank, task = self._running.pop(future)
        self._free.append(rank)
        if task.retries and isinstance(future.exception(), SupervisionError):
            self._again.append(task._replace(retries=task.retries - 1))
            return []
        return [(task.number, future._value())]
