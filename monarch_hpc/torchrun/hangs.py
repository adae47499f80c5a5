"""Whether an attempt makes progress, and which ranks hold it up. This decides from samples, and does no I/O."""

from __future__ import annotations

import shutil
from collections import Counter
from collections.abc import Callable, Sequence

from monarch_hpc.extension.encoding import format_ranks
from monarch_hpc.extension.inspection import Frame, HostStats, JobStats
from monarch_hpc.extension.system import frames
from monarch_hpc.observe import stacks
from monarch_hpc.torchrun.messages import NodeSample, RankSample


def _ranks(nodes: Sequence[NodeSample]) -> list[RankSample]:
    return [rank for node in nodes for rank in node.ranks]


def _place(rank: RankSample) -> tuple[Frame, ...]:
    return tuple(rank.threads[0].frames) if rank.threads else ()


def _is_in_collective(rank: RankSample) -> bool:
    return any(frames.is_reported_collective(file) for file, _, _ in _place(rank)[-1:])


def _counts(ranks: Sequence[RankSample], extreme: Callable[[int, int], int]) -> dict[str, int]:
    found: dict[str, int] = {}
    for rank in ranks:
        found.update({group: extreme(count, found.get(group, count)) for group, count in rank.collectives.items()})
    return found


def _differs(rank: RankSample, counts: dict[str, int]) -> bool:
    return any(count != counts[group] for group, count in rank.collectives.items())


def has_progressed(before: Sequence[NodeSample], now: Sequence[NodeSample]) -> bool:
    """While a rank waits for others, their computing is no progress: it cannot be told from an endless loop."""
    ranks, old = _ranks(now), {rank.rank: rank for rank in _ranks(before)}
    if {rank.rank for rank in ranks} != old.keys() or any(node.has_moved_data for node in now):
        return True
    if any(rank.has_written or rank.is_paused or rank.collectives != old[rank.rank].collectives for rank in ranks):
        return True
    still, least = [rank for rank in ranks if _place(rank) == _place(old[rank.rank])], _counts(ranks, min)
    # A rank that is ahead may wait anywhere, since a collective on a GPU returns at once.
    if any(not rank.has_computed and (_is_in_collective(rank) or _differs(rank, least)) for rank in still):
        return False
    return len(still) < len(ranks) or any(node.has_computed for node in now)


def _odd_ones(ranks: Sequence[RankSample], finished: Sequence[int]) -> str:
    if stopped := [rank.rank for rank in ranks if rank.trouble.startswith("stopped")]:
        return f" A signal has stopped {format_ranks(stopped)}."
    most = _counts(ranks, max)
    behind = {rank.rank for rank in ranks if _differs(rank, most)}
    outside = {rank.rank for rank in ranks if not _is_in_collective(rank)}
    if finished and not outside:
        return f" The others are waiting for {format_ranks(finished)}, which exited with status 0."
    # Neither sign is sure, since sends and receives count too.
    if suspects := [some for some in (behind & outside, outside, behind) if 0 < len(some) < len(ranks)]:
        fewest = min(suspects, key=len)
        return f" The others are waiting for {format_ranks(fewest)}."
    sizes = Counter(map(_place, ranks)).most_common()
    if len(sizes) > 1 and sizes[1][1] < sizes[0][1]:
        odd = [rank.rank for rank in ranks if _place(rank) != sizes[0][0]]
        return f" Most ranks are at one place, but not {format_ranks(odd)}."
    return "" if outside or len(ranks) < 2 else " Each rank is waiting for another."


def describe(nodes: Sequence[NodeSample], script: str, finished: Sequence[int]) -> tuple[str, str]:
    """Return a sentence that names the odd ones out, if there are any, and all stacks in groups."""
    hosts = [HostStats(node.hostname, 0, [rank.as_proc(script) for rank in node.ranks], []) for node in nodes]
    return _odd_ones(_ranks(nodes), finished), stacks.render(
        JobStats(hosts), shutil.get_terminal_size((120, 0)).columns
    )
