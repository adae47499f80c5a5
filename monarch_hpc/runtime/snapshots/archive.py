"""The submitted files, in one zip file. Its comment says where its index is, so a reader needs no `zipfile`."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from typing import NamedTuple

from monarch_hpc.errors import UsageError
from monarch_hpc.runtime.snapshots import disk

_TITLE, _COMMENT_BYTES = "monarch-hpc snapshot, format 1", 64


class ArchivedFile(NamedTuple):
    path: str  # Its folder has no links in it.
    target: str  # Where it leads if it is a link, or else `path`.
    kind: str
    mode: int
    mtime: int
    ctime: int
    size: int
    offset: int = 0


def write(path: str, root: str, ignored: list[str], files: Iterable[tuple[ArchivedFile, bytes]]) -> None:
    import zipfile

    with open(disk.open_fd(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as raw:
        taken = os.fstat(raw.fileno()).st_mtime_ns  # By the store's clock, as the journal's times are.
        with zipfile.ZipFile(raw, "w") as archive:

            def add(name: str, content: bytes) -> int:
                archive.writestr(name.encode(errors="backslashreplace").decode(), content)
                return raw.tell() - len(content)

            rows = [file._replace(size=len(content), offset=add(file.path[1:], content)) for file, content in files]
            index = json.dumps({"root": root, "ignored": ignored, "taken": taken, "files": rows}).encode()
            comment = f"{_TITLE}: {len(index)} {add('.index.json', index)}"
            archive.comment = comment.ljust(_COMMENT_BYTES).encode()


class Archive:
    def __init__(self, path: str) -> None:
        self.path = path
        try:
            comment = disk.read(path, offset=max(0, disk.stat(path).st_size - _COMMENT_BYTES))
            title, _, place = comment.decode("latin-1").partition(":")
            if title != _TITLE:
                raise ValueError("it is damaged, or from a later version of monarch-hpc")
            index = json.loads(disk.read(path, *map(int, place.split())))
        except (OSError, ValueError) as error:
            why = getattr(error, "strerror", error)
            raise UsageError(f"Cannot read the submitted code in {path} ({why}). Submit the job again.") from None
        self.root: str = index["root"]
        self.ignored: list[str] = index["ignored"]
        self.taken: int = index["taken"]
        self.files = {row[0]: ArchivedFile(*row) for row in index["files"]}

    def content(self, file: ArchivedFile) -> bytes:
        return disk.read(self.path, file.size, file.offset)
