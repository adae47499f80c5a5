"""The files of a project that a batch job keeps: its code and its small text files, but no data and no results."""

from __future__ import annotations

import contextlib
import heapq
import os
import re
import stat
import sys
from collections import Counter
from collections.abc import Iterator, Sequence

from monarch_hpc.errors import UsageError
from monarch_hpc.runtime.base import keys, system
from monarch_hpc.runtime.base.frames import is_installed
from monarch_hpc.runtime.snapshots import disk, kinds
from monarch_hpc.runtime.snapshots.archive import ArchivedFile
from monarch_hpc.runtime.snapshots.kinds import CODE, SETTINGS, TEXT

IGNORE_FILE = ".monarchignore"
_LIMITS = {CODE: (20_000, 200 << 20), SETTINGS: (5000, 50 << 20), TEXT: (1000, 20 << 20)}  # Files and bytes.
_CROWDS = {CODE: 20_001, SETTINGS: 2000, TEXT: 200}  # More of one sort in a folder than this are samples.
_MAX_DEPTH, _MAX_FOLDERS = 4, 2000  # Of folders with no sign of code or settings.
_ENVIRONMENTS = {"pyvenv.cfg", "conda-meta"}
_BESIDE = ("../conf", "../config", "../configs")  # For those who submit from `src` or `scripts`.
_BINARY = re.compile(rb"[\x00-\x07\x0e-\x1a\x1c-\x1f]")

Found = Iterator[tuple[ArchivedFile, bytes]]


class ProjectFiles:
    """Looks nearest to the code first, so that the limits leave out what is least likely to be settings."""

    def __init__(self, root: str) -> None:
        self.left_out = ""  # The first path that a limit has kept out.
        self._root = root
        self._seen = {disk.resolved(str(keys.home())), disk.resolved(system.PACKAGE)}
        self._files: Counter[str] = Counter()
        self._bytes: Counter[str] = Counter()
        self.ignored: list[str] = []
        with contextlib.suppress(FileNotFoundError):
            lines = map(str.strip, disk.read(f"{root}/{IGNORE_FILE}").decode("utf-8-sig", "replace").splitlines())
            self.ignored = [line.removeprefix("./").rstrip("/") for line in lines if line and line[0] != "#"]

    def files(self, script: str, arguments: Sequence[str]) -> Found:
        yield from self._take(script, CODE)
        for before, word in zip(["", *arguments], arguments, strict=False):
            option, _, value = word.rpartition("=")
            with contextlib.suppress(OSError, ValueError):
                path = disk.located(value.removeprefix("@"))
                name = os.path.relpath(path, self._root)
                is_settings = kinds.speaks_of_settings(option or before * before.startswith("-")) or value[:1] == "@"
                if (kind := kinds.kind_of(name)) and not self._is_ignored(name):
                    yield from self._take(path, SETTINGS if is_settings and kind == TEXT else kind)
        queue, barren = [(0, 0, "", self._root)], 0
        # These hold code, however deep or hidden they are.
        for folder in {os.path.dirname(disk.resolved(script)), *map(os.path.realpath, sys.path[1:])}:
            name = os.path.relpath(folder, self._root)
            is_library = is_installed(f"{folder}/") or self._is_ignored(name)
            if folder != self._root and disk.is_within(folder, self._root) and not is_library:
                self._seen.add(folder)
                heapq.heappush(queue, (1, 0, name, folder))
        for name in _BESIDE:
            if (folder := os.path.realpath(f"{self._root}/{name}")) != self._root and not self._is_ignored(name):
                heapq.heappush(queue, (1, 1, name, folder))
        while queue:
            depth, _, name, folder = heapq.heappop(queue)
            barren += depth > 1
            if barren > _MAX_FOLDERS:
                self.left_out = self.left_out or folder
                return
            yield from self._visit(folder, name, depth, queue)

    def _is_ignored(self, name: str) -> bool:
        """Say whether the user has listed a name in the project, or a folder above it."""
        return any(kinds.is_ignored(one, self.ignored) for one in [name, *disk.parents(name)] if one)

    def _visit(self, folder: str, name: str, depth: int, queue: list[tuple[int, int, str, str]]) -> Found:
        """Look through a folder, which lies `depth` levels below the nearest one with code or settings."""
        try:
            entries = {entry.name: entry for entry in disk.scandir(folder)}
        except OSError:
            return
        has_python = any(one.endswith(".py") for one in entries)
        is_kept = not name or has_python or kinds.speaks_of_settings(name)
        is_linked = folder != os.path.join(self._root, name).rstrip("/")
        if name and (entries.keys() & _ENVIRONMENTS or (is_linked and not is_kept)):
            return
        if os.path.basename(name) in kinds.RESULTS and not is_kept:
            return
        names = {one: os.path.join(name, one) for one in sorted(entries)}
        names = {one: full for one, full in names.items() if not kinds.is_ignored(full, self.ignored)}
        folders = {one for one in names if entries[one].is_dir(follow_symlinks=False)}
        sorts = {one: _sort_of(full) for one, full in names.items() if one not in folders}
        counts = Counter(sorts.values())
        for one, (kind, _) in sorts.items():
            if kind and counts[sorts[one]] <= _CROWDS[kind]:
                yield from self._take(entries[one].path, kind)
                if entries[one].is_symlink() and os.path.isdir(entries[one]):
                    folders.add(one)
        depth = 1 if is_kept else depth + 1
        is_crowded = len(folders) > _CROWDS[TEXT] and name and "__init__.py" not in entries
        for one in sorted(folders) if depth <= _MAX_DEPTH and not is_crowded else ():
            path = disk.resolved(entries[one].path) if entries[one].is_symlink() else entries[one].path
            is_inner_link = entries[one].is_symlink() and disk.is_within(path, self._root)
            if one[0] != "." and one not in kinds.LIBRARIES and path not in self._seen and not is_inner_link:
                self._seen.add(path)
                heapq.heappush(queue, (depth, names[one].count("/"), names[one], path))

    def _take(self, path: str, kind: str) -> Found:
        if path in self._seen:
            return
        max_files, max_bytes = _LIMITS[kind]
        if self._files[kind] >= max_files or self._bytes[kind] > max_bytes:
            if kind == CODE:
                raise UsageError(
                    f"{self._root} holds more code than a batch job copies ({max_files} files, {max_bytes >> 20} MiB). "
                    f"Submit from a smaller folder, or list the folders to leave out in {IGNORE_FILE}."
                )
            self.left_out = self.left_out or path
            return
        try:
            facts = disk.stat(path)
            if not stat.S_ISREG(facts.st_mode) or (kind != CODE and facts.st_size > kinds.MAX_BYTES):
                return
            content, target = disk.read(path), disk.resolved(path)
        except OSError:
            return
        self._seen.add(path)
        self._files[kind] += 1
        self._bytes[kind] += len(content)
        if kind == CODE or not _BINARY.search(content):
            times = facts.st_mtime_ns, facts.st_ctime_ns
            yield ArchivedFile(path, target, kind, facts.st_mode, *times, len(content)), content
            yield from self._take(target, kind)


def _sort_of(name: str) -> tuple[str, str]:
    """Return a file's kind and its suffix, if it has one."""
    return kinds.kind_of(name), os.path.splitext(name)[1].rstrip("0123456789")
