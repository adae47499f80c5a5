"""The actor that takes a sync on one host."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass

from monarch_hpc.actor import Actor, endpoint
from monarch_hpc.errors import UsageError
from monarch_hpc.extension import process
from monarch_hpc.workspace.manifest import Entry, Part, Piece
from monarch_hpc.workspace.mirror import Mirror

WORKSPACE, CONDA = "WORKSPACE_DIR", "CONDA_PREFIX"


def target(variable: str) -> str:
    if variable == CONDA and not os.environ.get(CONDA):
        raise UsageError(
            f"CONDA_PREFIX is not set on {socket.gethostname()}, so the environment has nowhere to go. "
            "Start the workers with it, as in `monarch create -arg env=CONDA_PREFIX=/tmp/env`."
        )
    return os.path.abspath(os.environ.get(variable) or process.default_workspace())


@dataclass
class SyncRequest:
    """What a host is to mirror under the folder that one of its variables names."""

    id: str
    variable: str
    parts: list[Part]
    moves: dict[str, tuple[str, str]]  # From a path of the sender's to a variable and a path under that.


class Receiver(Actor):
    def __init__(self) -> None:
        self._mirror: Mirror | None = None
        self._parts: list[str] = []

    def __cleanup__(self, error: BaseException | None) -> None:
        if self._mirror:
            self._mirror.close()

    @contextlib.contextmanager
    def _writing(self, root: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            name = f" ({error.filename2 or error.filename})" if error.filename else ""
            raise UsageError(
                f"Cannot sync to {root} on {socket.gethostname()}: {error.strerror}{name}. Fix that, and sync again."
            ) from None

    @endpoint(instrument=False)
    def inodes(self, request: SyncRequest) -> list[int]:
        """Only a target with its source's inode can be that very folder."""
        folders = [os.path.join(target(request.variable), part.remote) for part in request.parts]
        return [os.stat(folder).st_ino if os.path.isdir(folder) else -1 for folder in folders]

    @endpoint(instrument=False)
    def claim(self, request: SyncRequest, marks: list[tuple[int, str]]) -> None:
        """Take each part but those whose target has the inode and shows the mark that the sender has left."""
        root = target(request.variable)

        def is_source(part: Part, inode: int, mark: str) -> bool:
            folder = os.path.join(root, part.remote)
            return (
                os.path.isdir(folder) and os.stat(folder).st_ino == inode and (not mark or mark in os.listdir(folder))
            )

        sources = {part.remote for part, mark in zip(request.parts, marks, strict=True) if is_source(part, *mark)}
        # A part under one that is its source would be written into the source.
        inside = tuple(f"{remote}/".lstrip("/") for remote in sources)
        self._parts = [part.remote for part in request.parts if not f"{part.remote}/".startswith(inside)]
        moves = {old: os.path.join(target(name), path).rstrip("/") for old, (name, path) in request.moves.items()}
        self._mirror = Mirror(root, moves)
        with self._writing(root):
            if self._parts and not self._mirror.claim(request.id):
                self._parts = []

    @endpoint(instrument=False)
    def plan(self, entries: dict[str, Entry]) -> list[str]:
        assert self._mirror
        with self._writing(self._mirror.root):
            return self._mirror.plan(entries, self._parts) if self._parts else []

    @endpoint(instrument=False)
    def write(self, pieces: list[Piece]) -> None:
        assert self._mirror
        with self._writing(self._mirror.root):
            self._mirror.write(pieces)

    @endpoint(instrument=False)
    def finish(self, import_path: list[str]) -> list[str]:
        """Have this host's later procs import from these folders of the target. Return the modules that changed."""
        assert self._mirror
        self._mirror.close()
        if import_path:
            folders = [os.path.join(self._mirror.root, folder).rstrip("/") for folder in import_path]
            process.extend_synced_path(folders)
        return [path for path in self._mirror.changed if path.endswith(".py")]
