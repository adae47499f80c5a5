"""The sending side of a mirror: what the source folders hold, and their content in batches."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import stat
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from monarch_hpc.errors import UsageError

OWN_FOLDER = ".monarch-sync"  # In a target: the ledger and the drafts.
_NO_NAMES = frozenset({"", ".", "..", OWN_FOLDER})
BATCH_BYTES = 8 << 20
_HASHED = 1 << 20  # A larger file goes by its size and times.
_SETTLED = 2 * 10**9  # A file that changed more recently can change again without a new time.

# A mode, a stamp that changes with the content (for a link, where it points), and the target folder it belongs to.
Entry = tuple[int, str, str]
Piece = tuple[str, bytes, bool]  # A path, its next bytes, and whether they are the last.


class Part(NamedTuple):
    source: str
    remote: str  # Under the target.


class Files(NamedTuple):
    """Both are by path under the target."""

    entries: dict[str, Entry]
    sources: dict[str, str]


def is_safe(path: str) -> bool:
    """Say whether a path names something under a target, whatever is there."""
    return "\0" not in path and _NO_NAMES.isdisjoint(path.split("/"))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def as_sent(entry: Entry, last_piece: bytes) -> Entry:
    """A file that changed between the scan and its sending must not count as the version that was scanned."""
    mode, stamp, part = entry
    return entry if stamp.startswith("(") or stamp == _digest(last_piece) else (mode, "", part)


def _digest_of_file(path: str, version: tuple[int, int, int]) -> str:
    """`version` is its size and its two times, by which the cache below tells that it has changed."""
    fd = os.open(path, os.O_RDONLY)  # A file object would take as long again.
    try:
        return _digest(os.read(fd, version[0]))
    finally:
        os.close(fd)


_digest_of_settled_file = functools.cache(_digest_of_file)


def _stamp(path: str, facts: os.stat_result, now: int) -> str:
    version = (facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns)
    if facts.st_size > _HASHED:
        return str(version)
    return (_digest_of_settled_file if now - facts.st_ctime_ns > _SETTLED else _digest_of_file)(path, version)


def _visit(folder: str, prefix: str, part: Part, files: Files, now: int) -> None:
    with os.scandir(folder) as listing:
        found = list(listing)
    if folder != part.source and any(entry.name == OWN_FOLDER for entry in found):
        del files.entries[prefix[:-1]]  # A target inside the source would be copied into itself, deeper each time.
        return
    for entry in found:
        if entry.name in ("__pycache__", OWN_FOLDER):
            continue
        path = prefix + entry.name
        with contextlib.suppress(FileNotFoundError):  # It has gone since the listing.
            facts = entry.stat(follow_symlinks=False)
            if stat.S_ISDIR(facts.st_mode):
                files.entries[path] = (stat.S_IFDIR, "", part.remote)
                _visit(entry.path, f"{path}/", part, files, now)
            elif stat.S_ISLNK(facts.st_mode):
                files.entries[path] = (stat.S_IFLNK, os.readlink(entry.path), part.remote)
            elif stat.S_ISREG(facts.st_mode):
                mode = stat.S_IFREG | facts.st_mode & 0o777
                files.entries[path] = (mode, _stamp(entry.path, facts, now), part.remote)
                files.sources[path] = entry.path


def scan(parts: Iterable[Part]) -> Files:
    """List the parts. Of two files with one path, the later part's counts. Links are not followed."""
    files = Files({}, {})
    for part in parts:
        if part.remote:
            files.entries[part.remote] = (stat.S_IFDIR, "", part.remote)
        try:
            _visit(part.source, f"{part.remote}/" if part.remote else "", part, files, time.time_ns())
        except PermissionError as error:
            raise UsageError(
                f"Cannot read {error.filename}. Move it out of the workspace, or allow reading it."
            ) from None
    folders = {path.rpartition("/")[0] for path in files.entries}
    for path in sorted(folders.intersection(files.entries)):
        if files.entries[path][0] != stat.S_IFDIR:
            raise UsageError(f"{path} is a folder in one of the workspace's folders and not in another. Rename one.")
    return files


def batches(files: Files, paths: Iterable[str]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    size = 0
    for path in sorted(paths):
        with contextlib.suppress(FileNotFoundError), open(files.sources[path], "rb") as file:
            is_last = False
            while not is_last:
                data = file.read(min(os.fstat(file.fileno()).st_size + 1, BATCH_BYTES))
                is_last = not file.peek(1)
                batch.append((path, data, is_last))
                size += len(data) + 256
                if size >= BATCH_BYTES:
                    yield batch
                    batch, size = [], 0
    if batch:
        yield batch
