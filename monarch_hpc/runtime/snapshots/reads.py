"""Python's ways to read a file or a folder, replaced by ones that ask a `View`. Imports go through them too."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import SourceFileLoader
from typing import Any

from monarch_hpc.runtime.snapshots import disk
from monarch_hpc.runtime.snapshots.archive import ArchivedFile
from monarch_hpc.runtime.snapshots.view import View, text_of

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# The modules that define the functions, and those that keep them under names of their own.
_HOLDERS = ("builtins", "io", "_io", "os", "posix", "tokenize", "pathlib", "glob", "bz2", "tarfile")


class _Replacement:
    """Acts as the built-in function does: it is never bound to an object, and is found in `os.supports_fd`."""

    def __init__(self, usual: Callable[..., Any], new: Callable[..., Any]) -> None:
        self.__wrapped__, self._new = usual, new
        for name in ("__module__", "__name__", "__qualname__", "__doc__"):
            setattr(self, name, getattr(usual, name))

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        try:
            return self._new(self.__wrapped__, *args, **options)
        except OSError as error:
            error.__traceback__ = None  # A missing file is the caller's, so its traceback ends there.
            raise

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> str:
        return self.__wrapped__.__name__


class _Entry:
    """An `os.DirEntry` for a submitted file, which may be gone."""

    def __init__(self, folder: str, name: str, real: os.DirEntry[str] | None) -> None:
        self.name, self.path, self._real = name, os.path.join(folder, name), real

    def __fspath__(self) -> str:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._real.is_dir(follow_symlinks=follow_symlinks) if self._real else os.path.isdir(self.path)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._real.is_file(follow_symlinks=follow_symlinks) if self._real else os.path.isfile(self.path)

    def is_symlink(self) -> bool:
        return bool(self._real and self._real.is_symlink())

    def is_junction(self) -> bool:
        return False


class _Scan(contextlib.AbstractContextManager["_Scan"]):
    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


def _descriptor_with(content: bytes) -> int:
    folder = os.environ.get("TMPDIR", "")
    path = f"{folder if os.access(folder, os.W_OK) else '/tmp'}/monarch-{os.urandom(8).hex()}"
    with open(disk.open_fd(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        fd = disk.open_fd(path, os.O_RDONLY)
        os.unlink(path)
        file.write(content)
    return fd


def _stat_of(file: ArchivedFile, is_folder: bool = False) -> os.stat_result:
    """Caches such as Numba's know a file's version by its time and size."""
    mode, seconds = stat.S_IFDIR | 0o755 if is_folder else file.mode, file.mtime / 1e9
    times = {f"st_{which}time": seconds for which in "amc"} | {f"st_{which}time_ns": file.mtime for which in "amc"}
    fields = mode, file.offset + is_folder, 0, 1, os.getuid(), os.getgid(), file.size, *[int(seconds)] * 3
    return os.stat_result(fields, {**times, "st_blksize": 4096, "st_blocks": file.size // 512 + 1, "st_rdev": 0})


class Reads:
    """Each method gets the usual function, and then its arguments."""

    def __init__(self, view: View) -> None:
        self._view = view

    def open(self, usual: Any, /, file: Any, mode: Any = "r", *args: Any, **options: Any) -> Any:
        is_plain = mode in ("r", "rb", "rt", "br", "tr") and len(args) < 6 and not options.get("opener")
        if is_plain and (content := self._view.content(file)) is not None:
            options["opener"] = lambda *_: _descriptor_with(content)
        return usual(file, mode, *args, **options)

    def open_fd(self, usual: Any, /, path: Any, flags: int, *args: Any, **options: Any) -> Any:
        is_plain = not flags & (WRITING | os.O_PATH | os.O_DIRECTORY) and options.get("dir_fd") is None
        if is_plain and (content := self._view.content(path)) is not None:
            return _descriptor_with(content)
        return usual(path, flags, *args, **options)

    def stat(self, usual: Any, /, path: Any, **options: Any) -> Any:
        view = self._view
        if options.get("dir_fd") is not None or not (place := view.find(path)):
            return usual(path, **options)
        try:
            facts = usual(path, **options)
        except disk.MISSING:
            if file := view.stand_in(path):
                return _stat_of(file, is_folder=file.path != place)
            raise
        if not (file := view.files.get(place)) or view.is_untouched(file, facts):
            return facts
        is_same_link = stat.S_ISLNK(facts.st_mode) and view.place(place, disk.resolved) == file.target
        return _stat_of(file) if not is_same_link and view.is_outdated(file) else facts

    def access(self, usual: Any, /, path: Any, mode: int, **options: Any) -> Any:
        return usual(path, mode, **options) or (not mode & os.X_OK and bool(self._view.stand_in(path)))

    def listxattr(self, usual: Any, /, path: Any = None, **options: Any) -> Any:
        try:
            return usual(path, **options)
        except disk.MISSING:
            if self._view.stand_in(path):
                return []
            raise

    def _folder(self, path: Any) -> str:
        """Return the place of a folder that holds submitted files, or "". One that is named in bytes has none."""
        text = "." if path is None else text_of(path)
        is_text = text and (path is None or isinstance(os.fspath(path), str))
        place = self._view.place(text, disk.resolved) if is_text else ""
        return place if place in self._view.folders else ""

    def _list(self, usual: Any, path: Any) -> list[Any]:
        try:
            return list(usual(path))
        except FileNotFoundError:
            if self._view.stand_in(path):
                return []
            raise

    def listdir(self, usual: Any, /, path: Any = None) -> Any:
        folder = self._folder(path)
        return self._view.listing(folder, self._list(usual, path)) if folder else usual(path)

    def scandir(self, usual: Any, /, path: Any = None) -> Any:
        if not (folder := self._folder(path)):
            return usual(path)
        real, text = {entry.name: entry for entry in self._list(usual, path)}, text_of(path) or "."
        unsubmitted = {name: entry for name, entry in real.items() if f"{folder}/{name}" not in self._view.files}
        names = self._view.listing(folder, list(real))
        return _Scan([unsubmitted.get(name) or _Entry(text, name, real.get(name)) for name in names])


def _replace(holder: Any, replacements: dict[int, _Replacement]) -> None:
    for name, value in list(vars(holder).items()):
        if new := replacements.get(id(value.__func__ if type(value) is staticmethod else value)):
            setattr(holder, name, new)


def install(view: View) -> None:
    reads, usual_stats = Reads(view), SourceFileLoader.path_stats
    methods: dict[Any, Callable[..., Any]] = {
        open: reads.open,
        os.open: reads.open_fd,
        os.stat: reads.stat,
        os.lstat: reads.stat,
        os.access: reads.access,
        os.listxattr: reads.listxattr,
        os.listdir: reads.listdir,
        os.scandir: reads.scandir,
    }
    replacements = {id(usual): _Replacement(usual, new) for usual, new in methods.items()}
    for module in filter(None, map(sys.modules.get, _HOLDERS)):
        classes = [value for value in vars(module).values() if isinstance(value, type)]
        for holder in (module, *classes):
            _replace(holder, replacements)

    def path_stats(loader: SourceFileLoader, path: str) -> Any:
        if (file := view.files.get(view.find(path))) and view.is_outdated(file):
            raise OSError(errno.ESTALE, path)  # Then the loader neither reads nor writes `__pycache__`.
        return usual_stats(loader, path)

    SourceFileLoader.path_stats = path_stats  # type: ignore[method-assign, assignment]
    sys.path_importer_cache.clear()
