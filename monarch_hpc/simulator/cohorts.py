"""Ranks with the same history, which are simulated once. A cohort splits when a command tells its ranks apart."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from monarch_hpc.simulator.command_history import Origin

StreamId = tuple[int, str]
Seat = tuple[int, StreamId, str]  # In a meeting: a rank, its stream, and the name of its part.


class TraceEvent(NamedTuple):
    name: str
    activity: str  # compute, communication or waiting.
    stream: StreamId
    start: int
    end: int
    origin: Origin


class Change(NamedTuple):
    """A storage is made, or grows; or, with a negative size, is freed."""

    time: int
    size: int
    storage: Any
    origin: Origin


class Allocation(NamedTuple):
    size: int
    handles: frozenset[Any]
    origin: Origin
    last_use: int = 0


@dataclass(eq=False)
class Cohort:
    ranks: list[int]
    clocks: dict[StreamId, int] = field(default_factory=dict)
    storages: dict[Any, Allocation] = field(default_factory=dict)
    events: list[TraceEvent] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)

    def copy_for(self, ranks: list[int]) -> Cohort:
        return Cohort(ranks, dict(self.clocks), dict(self.storages), list(self.events), list(self.changes))

    def levels(self) -> Iterable[tuple[Change, int]]:
        """Yield the changes in the order of time, each with the bytes that are allocated after it."""
        total = 0
        for change in sorted(self.changes, key=lambda change: change.time):
            total += change.size
            yield change, total


class Participant(NamedTuple):
    """What a cohort does in a meeting, which starts when all the `others` have come."""

    cohort: Cohort
    stream: StreamId
    name: str
    others: frozenset[tuple[Cohort, StreamId]]


class Cohorts:
    def __init__(self, world_size: int, grouped: bool) -> None:
        ranks = list(range(world_size))
        self.all = [Cohort(ranks)] if grouped else [Cohort([rank]) for rank in ranks]
        self._of = self.all * world_size if grouped else list(self.all)
        self._parts: dict[Hashable, list[Participant]] = {}

    def parts(self, key: Hashable, meetings: Callable[[], Iterable[Sequence[Seat]]]) -> list[Participant]:
        """Split cohorts until the ranks of each do the same in some meetings, and return what.

        That takes time for each rank, so the answer is kept, under a key, until the next split.
        """
        while key not in self._parts:
            roles: defaultdict[int, set[tuple[StreamId, str, Any]]] = defaultdict(set)
            for seats in meetings():
                others = frozenset((self._of[rank], stream) for rank, stream, _ in seats)
                for rank, stream, name in seats:
                    roles[rank].add((stream, name, others))
            if not self._split(lambda rank: frozenset(roles.get(rank, ()))):  # noqa: B023
                self._parts[key] = [Participant(one, *role) for one in self.all for role in roles[one.ranks[0]]]
        return self._parts[key]

    def _split(self, mark: Callable[[int], Hashable]) -> bool:
        count = len(self.all)
        for cohort in self.all[:count]:
            alike = defaultdict(list)
            for rank in cohort.ranks:
                alike[mark(rank)].append(rank)
            cohort.ranks, *leaving = alike.values()
            for ranks in leaving:
                self.all.append(cohort.copy_for(ranks))
                for rank in ranks:
                    self._of[rank] = self.all[-1]
        if len(self.all) > count:
            self.all.sort(key=lambda cohort: cohort.ranks[0])
            self._parts.clear()
        return len(self.all) > count
