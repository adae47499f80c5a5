"""A step in a few lines of text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from monarch_hpc.extension.encoding import format_ranks
from monarch_hpc.simulator.cohorts import Cohort, TraceEvent
from monarch_hpc.simulator.timeline import Step

_MOST_ROWS, _MOST_LINES, _MOST_RANGES = 16, 8, 4


class RankReport(NamedTuple):
    """Times are in seconds, and add up to the step's. Communication counts only where no stream computes."""

    peak_mb: float
    compute: float
    communication: float
    waiting: float


@dataclass(frozen=True)
class Report:
    seconds: float
    ranks: list[RankReport]
    lines: list[tuple[str, float]]  # The user's lines, costliest first, with the most seconds that any rank spends.
    sources: dict[str, int]  # How many times came from where.
    guesses: tuple[str, ...] = ()  # The user's lines that have read a value which only a real run has.

    @property
    def peak_mb(self) -> float:
        return max(rank.peak_mb for rank in self.ranks)

    def __str__(self) -> str:
        alike: dict[RankReport, list[int]] = {}
        for index, rank in enumerate(self.ranks):
            alike.setdefault(rank, []).append(index)
        rows = list(alike.items())
        if len(rows) > _MOST_ROWS:
            rows.sort(key=lambda row: -row[0].peak_mb)
        text = [f"Simulated step: {duration(self.seconds)}, at most {self.peak_mb:,.1f} MB on a rank", ""]
        text.append(f"{'peak MB':>12}{'compute':>10}{'communication':>15}{'waiting':>10}  ranks")
        for rank, ranks in rows[:_MOST_ROWS]:
            compute, communication, waiting = (time / (self.seconds or 1) for time in rank[1:])
            shares = f"{compute:10.1%}{communication:15.1%}{waiting:10.1%}"
            text.append(f"{rank.peak_mb:12,.1f}{shares}  {short_ranks(ranks)}")
        if rows[_MOST_ROWS:]:
            text.append(f"The other {sum(len(ranks) for _, ranks in rows[_MOST_ROWS:])} ranks need no more memory.")
        text += ["", "Lines that cost most, with their backward ops:"]
        text += [f"{duration(seconds):>12}  {line[:104]}" for line, seconds in self.lines[:_MOST_LINES]]
        sources = ", ".join(f"{count:,} from {source}" for source, count in self.sources.items())
        text += ["", f"Times of ops and collectives: {sources or 'none'}."]
        if self.guesses:
            text += ["These lines have read zeros in place of unknown values, so a real run may branch otherwise:"]
        return "\n".join([*text, *(f"  {line[:116]}" for line in self.guesses[:_MOST_LINES])])


def duration(seconds: float) -> str:
    unit, factor = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * factor:.4g} {unit}"


def short_ranks(ranks: Sequence[int]) -> str:
    """Return sorted ranks as in "0-3,8", cut short if that is long."""
    ranges = format_ranks(ranks).replace(",", "").split()[1:]
    text = ",".join(ranges[:_MOST_RANGES])
    return f"{text},... ({len(ranks)} ranks)" if ranges[_MOST_RANGES:] else text


def _covered(events: Sequence[TraceEvent], *activities: str) -> int:
    """Return the time during which any stream does one of some activities."""
    total = reached = 0
    for start, end in sorted((event.start, event.end) for event in events if event.activity in activities):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def _rank_report(cohort: Cohort, length: int) -> RankReport:
    compute, busy = _covered(cohort.events, "compute"), _covered(cohort.events, "compute", "communication")
    peak = max((level for _, level in cohort.levels()), default=0)
    return RankReport(peak / 1e6, compute / 1e9, (busy - compute) / 1e9, (length - busy) / 1e9)


def summarize(step: Step, guesses: tuple[str, ...] = ()) -> Report:
    ranks: dict[int, RankReport] = {}
    lines: Counter[str] = Counter()
    for cohort in step.cohorts:
        ranks.update(dict.fromkeys(cohort.ranks, _rank_report(cohort, step.length)))
        own: Counter[str] = Counter()
        for event in cohort.events:
            own[event.origin.line] += (event.end - event.start) * (event.activity != "waiting")
        lines |= own
    costs = [(line, time / 1e9) for line, time in lines.most_common()]
    sources = dict(step.sources.most_common())
    return Report(step.length / 1e9, [ranks[rank] for rank in sorted(ranks)], costs, sources, guesses)
