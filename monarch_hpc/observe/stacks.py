"""Stacks of many procs, grouped so that the odd rank stands out."""

from __future__ import annotations

import os
import sysconfig
import textwrap
import traceback
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import dropwhile
from typing import Any

from monarch_hpc.observe.collecting import Picture, Proc
from monarch_hpc.runtime.calls.reports import format_ranks
from monarch_hpc.runtime.protocol.stats import Frame

# By their last parts, since a node may have them in other places than this machine.
_OURS = tuple(f"/monarch_hpc/{part}" for part in ("runtime/", "actor/", "debugger/", "observe/", "shape.py"))
_LIBRARY = f"/{os.path.basename(sysconfig.get_path('stdlib'))}/"
_CARRIERS = tuple(_LIBRARY + part for part in ("threading.py", "asyncio/", "selectors.py", "contextlib.py", "queue.py"))
_RUNNERS = (
    "runtime/execution/runner.py",
    "runtime/execution/async_runner.py",
    "runtime/proc/main.py",
    "tensor/worker/executor.py",
)
_HOSTS_SHOWN = 4


@dataclass
class Group:
    """Threads of procs of one mesh that are at the same place."""

    mesh: str
    frames: tuple[Frame, ...]
    state: str
    is_main: bool  # It runs an actor or the script, and is no helper thread.
    procs: list[Proc] = field(default_factory=list)
    threads: set[str] = field(default_factory=set)

    @property
    def note(self) -> str:
        """Procs that did not answer stay in the group of those that did, or a slow one would look odd."""
        late = [proc for proc in self.procs if proc.sight.trouble]
        if self.state or not late:
            return self.state
        return late[0].sight.trouble if len(late) == len(self.procs) else f"the GIL is held on {_ranks(late)}"

    def to_json(self) -> dict[str, Any]:
        return {
            "mesh": self.mesh,
            "ranks": [proc.sight.rank for proc in self.procs],
            "hosts": _hostnames(self.procs),
            "threads": sorted(self.threads),
            "note": self.note,
            "frames": [{"file": file, "line": line, "function": function} for file, line, function in self.frames],
        }


def _has(frame: Frame, parts: Iterable[str]) -> bool:
    return any(part in frame[0] for part in parts)


def users_frames(frames: list[Frame]) -> tuple[Frame, ...]:
    """Leave out the runtime, and what only carries it. Nothing is left of a thread that waits for a message."""
    # A proc's main thread begins in `python -c`.
    begun = frames[1:] if len(frames) > 1 and frames[0][0] == "<string>" and _has(frames[1], _OURS) else frames
    shown = list(dropwhile(lambda frame: _has(frame, _OURS + _CARRIERS), begun))
    paused = [index for index, frame in enumerate(shown) if frame[0].endswith(f"{_LIBRARY}bdb.py")]
    return tuple(frame for frame in shown[: min(paused, default=None)] if not _has(frame, _OURS))


def _places(proc: Proc) -> Iterable[tuple[str, tuple[Frame, ...], str, bool]]:
    is_busy = False
    for thread in proc.sight.inside.threads:
        if frames := users_frames(thread.frames):
            is_main = frames[0][2] == "<module>" or any(frame[0].endswith(_RUNNERS) for frame in thread.frames)
            is_paused = any(frame[0].endswith("monarch_hpc/debugger/session.py") for frame in thread.frames)
            is_busy |= is_main
            yield thread.name, frames, "paused in the debugger" if is_paused else "", is_main
    if not is_busy:
        yield "", (), proc.sight.trouble or "idle", True


def group(procs: list[Proc]) -> list[Group]:
    """Return the groups of actors' threads, the smallest share of a mesh first; then those of other threads."""
    groups: dict[tuple[Any, ...], Group] = {}
    for proc in procs:
        for thread, *place in _places(proc):
            one = groups.setdefault((proc.mesh, *place), Group(proc.mesh, *place))  # type: ignore[arg-type]
            one.threads |= {thread} - {"", "MainThread"}
            if not one.procs or one.procs[-1] is not proc:
                one.procs.append(proc)
    sizes = Counter(proc.mesh for proc in procs)
    return sorted(groups.values(), key=lambda one: (not one.is_main, len(one.procs) / sizes[one.mesh], not one.frames))


def _ranks(procs: list[Proc]) -> str:
    return format_ranks(proc.sight.rank for proc in procs)


def _hostnames(procs: list[Proc]) -> list[str]:
    return list(dict.fromkeys(proc.host.hostname for proc in procs))


def _heading(one: Group, size: int) -> str:
    hosts = _hostnames(one.procs)
    where = ", ".join(hosts[:_HOSTS_SHOWN]) + (f" and {len(hosts) - _HOSTS_SHOWN} more" * (len(hosts) > _HOSTS_SHOWN))
    if one.procs[0].is_controller:
        text = f"{one.mesh} on {where}"
    else:
        text = f"{one.mesh} {_ranks(one.procs)} ({len(one.procs)} of {size}) on {where}"
    if one.threads:
        text += f", {'in' if one.is_main else 'thread'} {', '.join(sorted(one.threads)[:_HOSTS_SHOWN])}"
    return f"{text}: {one.note}" if one.note else f"{text}:"


def _split(picture: Picture) -> tuple[list[Group], list[Group]]:
    procs = picture.procs()
    controllers = group([proc for proc in procs if proc.is_controller])
    # A notebook's kernel has a dozen threads that nobody is looking for.
    return group([proc for proc in procs if not proc.is_controller]), [one for one in controllers if one.is_main]


def to_json(picture: Picture) -> dict[str, Any]:
    groups, controllers = ([one.to_json() for one in part] for part in _split(picture))
    return {"groups": groups, "controllers": controllers, "silent_hosts": picture.silent}


def render(picture: Picture, width: int) -> str:
    sizes = Counter(proc.mesh for proc in picture.procs())
    groups, controllers = _split(picture)
    paragraphs = [f"No answer from {', '.join(picture.silent)}."] if picture.silent else []
    paragraphs += [] if groups else ["No procs are running."]
    for one in [*groups, *controllers]:
        heading = textwrap.fill(_heading(one, sizes[one.mesh]), width, subsequent_indent=" ", break_on_hyphens=False)
        lines = traceback.StackSummary.from_list([(*frame, None) for frame in one.frames]).format()
        paragraphs.append(f"{heading}\n{''.join(lines)}".rstrip())
    return "\n\n".join(paragraphs)
