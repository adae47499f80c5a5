"""Equal lines of many ranks, shown once. Lines that differ in any way are never merged."""

from __future__ import annotations

from collections.abc import Iterable

from monarch_hpc.runtime.calls.reports import format_ranks

RANKS_SHOWN = 8
_MOST_HELD = 4 << 20


class Fold:
    """The lines of one stream of one proc mesh, over one period.

    Args:
        shown: How many ranks may print a line before further ones are held back. With 0, all are held.
    """

    def __init__(self, name: str, shown: int) -> None:
        self._name, self._most_shown = name, shown
        self._shown: dict[str, set[int]] = {}
        self._held: dict[str, list[int]] = {}
        self._size = 0

    def add(self, rank: int, lines: Iterable[str]) -> list[str]:
        """Return the lines to show now."""
        now = []
        for line in lines:
            self._size += len(line) + 64
            ranks = self._shown.setdefault(line, set()) if self._most_shown else set()
            if len(ranks) < self._most_shown or rank in ranks:
                ranks.add(rank)
                now.append(line)
            else:
                self._held.setdefault(line, []).append(rank)
        return now

    @property
    def is_full(self) -> bool:
        return self._size > _MOST_HELD

    def summary(self) -> str:
        """Return what was held back, in the order in which it first came."""
        return "".join(
            f"[{self._name} {format_ranks(set(ranks)).partition(' ')[2]}] "
            + (f"[{len(ranks)} similar log lines] {line}\n" if len(ranks) > 1 else f"{line}\n")
            for line, ranks in self._held.items()
        )
