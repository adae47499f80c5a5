"""Whether an attempt makes progress, and which ranks hold it up. This decides from samples, and does no I/O."""

from __future__ import annotations

import shutil
from collections import Counter
from collections.abc import Sequence

from monarch_hpc.extension.encoding import format_ranks
from monarch_hpc.extension.inspection import Frame, HostStats, Inside, JobStats, ProcStats, Thread
from monarch_hpc.extension.system import frames
from monarch_hpc.observe import stacks
from monarch_hpc.torchrun.messages import NodeSample, RankSample


def _ranks(nodes: Sequence[NodeSample]) -> list[RankSample]:
    return [rank for node in nodes for rank in node.ranks]


def _place(rank: RankSample) -> tuple[Frame, ...]:
    return tuple(rank.threads[0].frames) if rank.threads else ()


def _is_in_collective(rank: RankSample) -> bool:
    return any(frames.is_reported_collective(file) for file, _, _ in _place(rank)[-1:])


def _behind(ranks: Sequence[RankSample]) -> list[int]:
    """Return those that have not entered a collective that others of their group have."""
    most: dict[str, int] = {}
    for rank in ranks:
        most.update({group: max(count, most.get(group, 0)) for group, count in rank.collectives.items()})
    return [rank.rank for rank in ranks if any(count < most[group] for group, count in rank.collectives.items())]


def has_progressed(before: Sequence[NodeSample], now: Sequence[NodeSample]) -> bool:
    ranks, old = _ranks(now), {rank.rank: rank for rank in _ranks(before)}
    if {rank.rank for rank in ranks} != old.keys():
        return True
    if any(rank.has_written or rank.is_paused or rank.collectives != old[rank.rank].collectives for rank in ranks):
        return True
    still = [rank for rank in ranks if _place(rank) == _place(old[rank.rank])]
    # A backward pass may also be long, so being in one shows no wait unless the counts do.
    waits = _behind(ranks) or any(_is_in_collective(rank) and not rank.collectives for rank in still)
    return not waits and (len(still) < len(ranks) or any(node.is_busy for node in now))


def _odd_ones(ranks: Sequence[RankSample]) -> str:
    if stopped := [rank.rank for rank in ranks if rank.trouble.startswith("stopped")]:
        return f" A signal has stopped {format_ranks(stopped)}."
    outside = [rank.rank for rank in ranks if not _is_in_collective(rank)]
    if behind := _behind(ranks) or (outside if len(outside) < len(ranks) else []):
        return f" The others are waiting for {format_ranks(behind)}."
    sizes = Counter(map(_place, ranks)).most_common()
    if len(sizes) > 1 and sizes[-1][1] < sizes[0][1]:
        odd = [rank.rank for rank in ranks if _place(rank) != sizes[0][0]]
        return f" Most ranks are at one place, but not {format_ranks(odd)}."
    return ""


def _own_frames(thread: Thread) -> Thread:
    """Leave out what only starts the script."""
    first = next((index for index, frame in enumerate(thread.frames) if frame[2] == "<module>"), 0)
    return Thread(thread.name, thread.frames[first:])


def describe(nodes: Sequence[NodeSample], name: str) -> tuple[str, str]:
    """Return a sentence that names the odd ones out, if there are any, and all stacks in groups."""
    hosts = []
    for node in nodes:
        procs = [
            ProcStats(
                f"ranks.{rank.rank}",
                name,
                rank.rank,
                rank.pid,
                inside=Inside(list(map(_own_frames, rank.threads))),
                trouble=rank.trouble,
            )
            for rank in node.ranks
        ]
        hosts.append(HostStats(node.hostname, 0, procs, []))
    return _odd_ones(_ranks(nodes)), stacks.render(JobStats(hosts), shutil.get_terminal_size((120, 0)).columns)
