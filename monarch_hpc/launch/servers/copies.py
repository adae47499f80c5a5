"""The life of a server's copy of code in the store: a batch job's snapshot, or a workspace.

Beside the copy stands a note of its server and its files. A dry run's copy has none, and so is never deleted: its
script may be submitted at any time.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from monarch_hpc.errors import UsageError
from monarch_hpc.launch import slurm
from monarch_hpc.launch.store import KEEP_SECONDS, Folder, Server, status


@dataclass
class _Note:
    server: str  # Its folder, since a handle does not say which cluster or machine.
    files: dict[str, int]


def _files(copy: Path) -> dict[str, int]:
    """Return when each file and link was last written."""
    paths = (Path(place, name) for place, folders, names in os.walk(copy) for name in folders + names)
    found = {str(path.relative_to(copy)): path.lstat() for path in paths}
    return {name: facts.st_mtime_ns for name, facts in found.items() if not stat.S_ISDIR(facts.st_mode)}


def _delete(copy: Path, copied: dict[str, int]) -> None:
    """Delete what was copied, and leave what has been written since: it may be a job's results."""
    for name, written in _files(copy).items():
        if copied.get(name) == written or Path(name).parent.name == "__pycache__":
            (copy / name).unlink()
    for place, _, _ in os.walk(copy, topdown=False):
        with contextlib.suppress(OSError):
            os.rmdir(place)


def _delete_old(notes: Folder) -> bool:
    """Say whether there was any."""
    found = False
    for path in notes.path.glob("*.json"):
        with contextlib.suppress(OSError, UsageError, slurm.SlurmError):
            if time.time() - path.stat().st_mtime > KEEP_SECONDS and (note := notes.load(path.stem, _Note)):
                server = Server(Path(note.server))
                if status.server_at(server.handle) == server and not status.live(server.handle):
                    _delete(path.with_suffix(""), note.files)
                    path.unlink()
                    found = True
    return found


@contextlib.contextmanager
def deleted_if_refused(copy: Path) -> Iterator[None]:
    try:
        yield
    except UsageError:
        shutil.rmtree(copy, ignore_errors=True)
        raise


def start_server(copy: Path, start: Callable[[], Server], tidy: Callable[[], None] = lambda: None) -> Server:
    """Start the server that uses `copy`, which need not exist.

    Old copies of servers that have ended are deleted, and `tidy` is called if there were any.
    """
    notes, files = Folder(copy.parent), _files(copy)
    if _delete_old(notes):
        tidy()
    server = start()
    if files:
        with contextlib.suppress(OSError):  # The job is in the queue, so its user must get its handle.
            notes.write(copy.name, asdict(_Note(str(server.path), files)))
    return server
