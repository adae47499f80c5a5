"""Handlers of Python's audit events, which put a job's writes in the journal before they happen."""

from __future__ import annotations

import contextlib
import functools
import os
import stat
from collections.abc import Callable, Mapping
from typing import Any

from monarch_hpc.runtime.snapshots import ARCHIVE_VARIABLE, commands, disk, kinds
from monarch_hpc.runtime.snapshots.journal import NAMED, UNSEEN, WRITTEN, touch
from monarch_hpc.runtime.snapshots.reads import WRITING
from monarch_hpc.runtime.snapshots.view import View, text_of

# Each mark is a file, so after this many, one UNSEEN stands for the rest.
_MAX_OTHERS = {kinds.CODE: 5000, kinds.SETTINGS: 5000, kinds.TEXT: 50}
# Modules, and functions of the C library, that write text files without Python.
_NATIVE = {"polars", "pyarrow.csv", "duckdb", "xgboost", "lightgbm", "catboost", "lxml", "cffi", "tensorflow"}
_NATIVE |= {"fopen", "open", "creat", "rename", "system"}
_KEPT = {ARCHIVE_VARIABLE, "PYTHONPATH"}  # A Python that lacks one marks nothing.


class Writes:
    def __init__(self, view: View) -> None:
        self._view = view
        self._others: dict[str, set[str]] = {kind: set() for kind in _MAX_OTHERS}
        self._restoring: set[str] = set()
        self._is_unseen = False
        self.handlers: dict[str, Callable[..., object]] = {
            "open": self._open,
            "os.truncate": lambda path, size: self._open(path, "", os.O_WRONLY),
            "os.remove": lambda path, at: self._remove(self._place(path, at)),
            "os.rename": self._rename,
            "shutil.rmtree": lambda path, at=None: self._move(self._place(path, at)),
            # These fail on what exists, so they change no submitted file.
            "os.mkdir": lambda path, mode, at: self._restore(os.path.dirname(self._place(path, at))),
            "os.link": lambda source, path, _, at: self._restore(self._place(path, at)),
            "os.symlink": lambda source, path, at: self._restore(self._place(path, at)),
            "os.system": lambda command: self._start(["sh", "-c", command]),
            "os.exec": lambda program, words, env: self._start(words, env),
            "os.posix_spawn": lambda program, words, env: self._start(words, env),
            "subprocess.Popen": lambda program, words, folder, env: self._start(words, env),
            "import": self._load,
            "ctypes.dlopen": lambda path: self._load("", path),
            "ctypes.dlsym": lambda library, name: self._load(name, None),
        }

    def _load(self, name: str, path: Any, *_: object) -> None:
        """Only native code comes with a path. The project's own may write anything."""
        is_own = "/" in (text := text_of(path)) and "/site-packages/" not in text and "/lib-dynload/" not in text
        if name in _NATIVE or (is_own and disk.is_within(self._place(text), self._view.root)):
            self._mark_unseen()

    def _mark_unseen(self) -> None:
        if not self._is_unseen:
            self._is_unseen = True
            self._mark(self._view.root, UNSEEN)

    def _place(self, path: Any, at: int | None = None) -> str:
        """Return "" for a descriptor, and for the journal's own files."""
        if not (text := text_of(path)) or text.startswith(f"{self._view.copies}/"):
            return ""
        return self._view.place(text if at in (None, -1) else os.path.join(f"/proc/self/fd/{at}", text))

    def _open(self, path: Any, mode: Any, flags: int) -> None:
        if flags & WRITING and (place := self._place(path)):
            self._restore(place)
            if not flags & os.O_EXCL:
                for name in {place, self._view.place(text_of(path), disk.resolved)}:
                    self._change(name)

    def _rename(self, source: Any, path: Any, source_at: int, at: int) -> None:
        place = self._place(source, source_at)
        self._restore(place)
        is_folder = os.path.isdir(place) and not os.path.islink(place)
        (self._move if is_folder else self._remove)(place)
        self._restore(place := self._place(path, at))
        self._change(place)

    def _move(self, folder: str) -> None:
        """Take away all that is in a folder. No other event marks one: `tempfile` opens folders for writing."""
        self._restore(folder)
        if folder in self._view.folders or self._may_be_in_another_archive(folder):
            self._mark(folder, WRITTEN)

    def _remove(self, place: str) -> None:
        self._restore(place)
        self._change(place)

    def _change(self, place: str) -> None:
        is_own = place in self._view.files
        if is_own or (self._is_small_file(place) and self._may_be_in_another_archive(place)):
            self._mark(place, WRITTEN)

    def _is_small_file(self, place: str) -> bool:
        with contextlib.suppress(OSError):
            if disk.is_within(place, self._view.root) and stat.S_ISREG((facts := disk.stat(place)).st_mode):
                return facts.st_size <= kinds.MAX_BYTES
        return False

    def _may_be_in_another_archive(self, place: str) -> bool:
        """A job that was submitted after this one may hold a file that this one has made."""
        name = place.removeprefix(os.path.join(self._view.root, ""))
        kind, is_in_store = kinds.kind_of(name), disk.is_within(place, os.path.dirname(self._view.copies))
        if not name or not kind or not kinds.is_watched(name) or is_in_store:
            return False
        if len(self._others[kind]) < _MAX_OTHERS[kind]:
            self._others[kind].add(place)
        else:
            self._mark_unseen()
        return place in self._others[kind]

    def _mark(self, place: str, what: str) -> None:
        if what == WRITTEN:
            self._view.written.add(place)
        try:
            self._view.journal.mark(place, what)
        except OSError as error:
            self._view.say(place, f"may look like your edit to other processes: the store failed ({error.strerror})")

    def _restore(self, place: str) -> None:
        """The job still sees what the user has deleted, so it must be able to change that, or to write into it."""
        view = self._view
        if place not in view.files and place not in view.folders:
            place = os.path.dirname(place)
        if place in self._restoring or (place not in view.files and place not in view.folders):
            return
        self._restoring.add(place)  # Making it comes here again.
        with contextlib.suppress(OSError):  # The job's own call will fail, and say why.
            if not disk.fresh_stat(place) and disk.fresh_stat(view.root) and (file := view.deleted_file(place)):
                self._restore(os.path.dirname(place))
                if file.path == place:
                    touch(place, view.archive.content(file), stat.S_IMODE(file.mode))
                else:
                    os.mkdir(place)
        self._restoring.discard(place)

    @functools.cached_property
    def _by_name(self) -> dict[str, list[str]]:
        view = self._view
        found: dict[str, list[str]] = {}
        for path in [*view.files, *(folder for folder in view.folders if folder.startswith(f"{view.root}/"))]:
            found.setdefault(os.path.basename(path), []).append(path)
        return found

    def _start(self, words: Any, env: Mapping[Any, Any] | None = None) -> None:
        view, command = self._view, " ".join(map(text_of, words if isinstance(words, list | tuple) else [words]))
        if commands.is_python(command):
            if env is not None and not ({*map(os.fsdecode, env)} >= _KEPT):
                self._mark_unseen()
            return
        if not commands.is_harmless(command):
            self._mark_unseen()
        scripts = []
        for file in filter(None, (view.files.get(view.find(word)) for word in commands.words(command))):
            if not commands.runs_python(command) and view.is_outdated(file):
                view.say(file.path, "has changed since this job was submitted, and only Python reads it as it was then")
            with contextlib.suppress(OSError):
                scripts += [os.fsdecode(disk.read(file.path))] if file.path.endswith((".sh", ".bash")) else []
        for word in commands.may_change("\n".join([command, *scripts])):
            for path in self._by_name.get(os.path.basename(word.rstrip("/")), ()):
                if path.endswith(commands.path_suffix(word)) or path == view.find(word):
                    self._mark(path, NAMED)
