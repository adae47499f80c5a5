"""The output that a server has left in the store: of the job, its daemons and each rank."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from monarch_hpc.errors import UsageError
from monarch_hpc.launch.store import status
from monarch_hpc.launch.store.status import Status


class Tail:
    """Reads what has been added to files since the last look."""

    def __init__(self) -> None:
        self._offsets: dict[Path, int] = {}

    def read(self, path: Path, to_end: bool) -> Iterator[str]:
        """Yield the new lines. An unfinished one waits for its end, unless `to_end`."""
        if not path.is_file():
            return
        with path.open("rb") as file:
            file.seek(self._offsets.get(path, 0))
            for line in file:
                if to_end or line.endswith(b"\n"):
                    self._offsets[path] = file.tell()
                    yield line.decode(errors="replace").removesuffix("\n")


@dataclass
class LogSource:
    label: str
    path: Path
    names: tuple[str, ...] = ()  # What --mesh may call it: its proc mesh and its host mesh.
    rank: int | None = None


def _sources(current: Status) -> list[LogSource]:
    folder = current.server.logs
    found = [LogSource("job", Path(current.record.log))]
    daemons = sorted((int(path.stem.partition("-")[2]), path) for path in folder.glob("daemon-*.log"))
    found += [LogSource(f"daemon {rank}", path) for rank, path in daemons]
    ranks = [path for pattern in ("*/*.log", "*/*/*.log") for path in folder.glob(pattern) if path.stem.isdecimal()]
    began = {path.parent: os.stat(path.parent).st_mtime for path in ranks}
    for path in sorted(ranks, key=lambda path: (began[path.parent], path.parent, int(path.stem))):
        *hosts, procs = path.parent.relative_to(folder).parts
        names = (*hosts, procs.rpartition("-")[0])
        found.append(LogSource(f"{'/'.join(names)} {path.stem}", path, names, int(path.stem)))
    return found


def lines(current: Status, mesh: str | None, rank: int | None, follow: bool) -> Iterator[tuple[LogSource, str]]:
    """Yield each line with its source. With a mesh or a rank, only procs' output counts."""

    def wanted(source: LogSource) -> bool:
        return (mesh is None or mesh in source.names) and rank in (None, source.rank)

    known = {one.name for one in current.record.layout()}.union(*(source.names for source in _sources(current)))
    if mesh is not None and mesh not in known and not follow:
        raise UsageError(f"{current.server.handle} has no mesh {mesh!r}. It has: {', '.join(sorted(known))}.")
    tail = Tail()
    for current in status.watch(current):  # noqa: B020
        last = current.over or not follow
        for source in filter(wanted, _sources(current)):
            yield from ((source, line) for line in tail.read(source.path, to_end=last))
        if last:
            return
