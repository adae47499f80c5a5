"""Stacks of many procs, grouped so that the odd rank stands out."""

from __future__ import annotations

import textwrap
import traceback
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import dropwhile
from typing import Any

from monarch_hpc.extension.encoding import format_ranks
from monarch_hpc.extension.inspection import Frame, InspectedProc, JobStats
from monarch_hpc.extension.system import frames

_HOSTS_SHOWN = 4


@dataclass
class StackGroup:
    """Threads of procs of one mesh that are at the same place."""

    mesh: str
    frames: tuple[Frame, ...]
    state: str
    is_main: bool  # It runs an actor or the script, and is no helper thread.
    procs: list[InspectedProc] = field(default_factory=list)
    threads: set[str] = field(default_factory=set)

    @property
    def note(self) -> str:
        """Procs that did not answer stay in the group of those that did, or a slow one would look odd."""
        late = [proc for proc in self.procs if proc.stats.trouble]
        if self.state or not late:
            return self.state
        return late[0].stats.trouble if len(late) == len(self.procs) else f"the GIL is held on {_ranks(late)}"

    def to_json(self) -> dict[str, Any]:
        return {
            "mesh": self.mesh,
            "ranks": [proc.stats.rank for proc in self.procs],
            "hosts": _hostnames(self.procs),
            "threads": sorted(self.threads),
            "note": self.note,
            "frames": [{"file": file, "line": line, "function": function} for file, line, function in self.frames],
        }


def _is_ours(frame: Frame) -> bool:
    return frames.is_reported_internal(frame[0])


def users_frames(stack: list[Frame]) -> tuple[Frame, ...]:
    """Leave out the runtime, and what only carries it. Nothing is left of a thread that waits for a message."""
    # A proc's main thread begins in `python -c`.
    begun = stack[1:] if len(stack) > 1 and stack[0][0] == "<string>" and _is_ours(stack[1]) else stack
    shown = list(dropwhile(lambda frame: _is_ours(frame) or frames.is_reported_carrier(frame[0]), begun))
    paused = [index for index, frame in enumerate(shown) if frames.is_reported_bdb(frame[0])]
    return tuple(frame for frame in shown[: min(paused, default=None)] if not _is_ours(frame))


def _places(proc: InspectedProc) -> Iterable[tuple[str, tuple[Frame, ...], str, bool]]:
    is_busy = False
    for thread in proc.stats.inside.threads:
        if shown := users_frames(thread.frames):
            files = [frame[0] for frame in thread.frames]
            is_main = shown[0][2] == "<module>" or any(map(frames.is_reported_main_loop, files))
            is_paused = any(map(frames.is_reported_debug_session, files))
            is_busy |= is_main
            yield thread.name, shown, "paused in the debugger" if is_paused else "", is_main
    if not is_busy:
        yield "", (), proc.stats.trouble or "idle", True


def group(procs: list[InspectedProc]) -> list[StackGroup]:
    """Return the groups of actors' threads, the smallest share of a mesh first; then those of other threads."""
    groups: dict[tuple[Any, ...], StackGroup] = {}
    for proc in procs:
        for thread, *place in _places(proc):
            one = groups.setdefault((proc.mesh, *place), StackGroup(proc.mesh, *place))  # type: ignore[arg-type]
            one.threads |= {thread} - {"", "MainThread"}
            if not one.procs or one.procs[-1] is not proc:
                one.procs.append(proc)
    sizes = Counter(proc.mesh for proc in procs)
    return sorted(groups.values(), key=lambda one: (not one.is_main, len(one.procs) / sizes[one.mesh], not one.frames))


def _ranks(procs: list[InspectedProc]) -> str:
    return format_ranks(proc.stats.rank for proc in procs)


def _hostnames(procs: list[InspectedProc]) -> list[str]:
    return list(dict.fromkeys(proc.host.hostname for proc in procs))


def _heading(one: StackGroup, size: int) -> str:
    hosts = _hostnames(one.procs)
    where = ", ".join(hosts[:_HOSTS_SHOWN]) + (f" and {len(hosts) - _HOSTS_SHOWN} more" * (len(hosts) > _HOSTS_SHOWN))
    if one.procs[0].is_controller:
        text = f"{one.mesh} on {where}"
    else:
        text = f"{one.mesh} {_ranks(one.procs)} ({len(one.procs)} of {size}) on {where}"
    if one.threads:
        text += f", {'in' if one.is_main else 'thread'} {', '.join(sorted(one.threads)[:_HOSTS_SHOWN])}"
    return f"{text}: {one.note}" if one.note else f"{text}:"


def _split(job: JobStats) -> tuple[list[StackGroup], list[StackGroup]]:
    procs = job.procs()
    controllers = group([proc for proc in procs if proc.is_controller])
    # A notebook's kernel has a dozen threads that nobody is looking for.
    return group([proc for proc in procs if not proc.is_controller]), [one for one in controllers if one.is_main]


def to_json(job: JobStats) -> dict[str, Any]:
    groups, controllers = ([one.to_json() for one in part] for part in _split(job))
    return {"groups": groups, "controllers": controllers, "silent_hosts": job.silent}


def render(job: JobStats, width: int) -> str:
    sizes = Counter(proc.mesh for proc in job.procs())
    groups, controllers = _split(job)
    paragraphs = [f"No answer from {', '.join(job.silent)}."] if job.silent else []
    paragraphs += [] if groups else ["No procs are running."]
    for one in [*groups, *controllers]:
        heading = textwrap.fill(_heading(one, sizes[one.mesh]), width, subsequent_indent=" ", break_on_hyphens=False)
        lines = traceback.StackSummary.from_list([(*frame, None) for frame in one.frames]).format()
        paragraphs.append(f"{heading}\n{''.join(lines)}".rstrip())
    return "\n\n".join(paragraphs)
