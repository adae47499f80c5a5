"""Order per sender, whatever the route: the sender numbers its messages to each rank, and the receiver sorts them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

T = TypeVar("T")
Runs = list[tuple[int, int, int]]


def despite_interrupts(send: Callable[[], None]) -> None:
    """Run `send` to its end, and only then let Ctrl-C out: a number that is taken and not sent is a gap for ever.

    Running `send` twice must be harmless.
    """
    try:
        send()
    except (KeyboardInterrupt, SystemExit):
        despite_interrupts(send)
        raise


class Counters:
    """The next number for each rank of a mesh: a count of whole-mesh casts, plus an offset per rank.

    Reading and advancing are separate, and advancing twice is harmless, so an interrupted send can be repeated.
    """

    def __init__(self) -> None:
        self.whole = 0
        self.offsets: dict[int, int] = {}
        self._runs: Runs | None = []

    def of(self, ranks: Iterable[int]) -> dict[int, int]:
        return {rank: self.offsets.get(rank, 0) for rank in ranks}

    def advance(self, before: dict[int, int]) -> None:
        """Count a send to a part of the mesh, whose offsets were `before`."""
        self._runs = None
        for rank, offset in before.items():
            self.offsets[rank] = offset + 1

    def runs(self) -> Runs:
        """Return the offsets as (first rank, end, offset), which is short when neighbours agree."""
        if self._runs is None:
            runs: Runs = []
            for rank, offset in sorted(self.offsets.items()):
                if runs and runs[-1][1:] == (rank, offset):
                    runs[-1] = (runs[-1][0], rank + 1, offset)
                else:
                    runs.append((rank, rank + 1, offset))
            self._runs = runs
        return self._runs


def offsets_of(ranks: Iterable[int], runs: Runs) -> list[int]:
    """Look ranks up in `Counters.runs`."""
    return [next((offset for first, end, offset in runs if first <= rank < end), 0) for rank in ranks]


class Reorder(Generic[T]):
    """One sender's messages, put back in order."""

    def __init__(self) -> None:
        self._next = 0
        self.early: dict[int, T] = {}

    def accept(self, seq: int, message: T) -> list[T]:
        """Return the messages now ready, in order. A repeat returns nothing."""
        if seq != self._next:
            if seq > self._next:
                self.early[seq] = message
            return []
        ready = [message]
        self._next += 1
        while self._next in self.early:
            ready.append(self.early.pop(self._next))
            self._next += 1
        return ready
