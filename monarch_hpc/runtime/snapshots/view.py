"""Which of a project's files a job gets as they were submitted: those that the user has changed since."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any

from monarch_hpc.runtime.snapshots import disk, kinds
from monarch_hpc.runtime.snapshots.archive import Archive, ArchivedFile
from monarch_hpc.runtime.snapshots.journal import NAMED, UNSEEN, WRITTEN, Journal

AS_IT_IS, EDITED, DELETED, UNCLEAR = range(4)
_COARSE = 2 * 10**9  # Two changes this close can have the same time.
_NEWS = {
    EDITED: "has changed since this job was submitted, so the job reads it as it was then",
    DELETED: "has been deleted or renamed since this job was submitted, so the job reads it as it was then",
    UNCLEAR: "changed while a job ran, so it may be that job's output, and is read as it is now. "
    "If it holds settings, keep it in a folder named conf",
}


def text_of(path: Any) -> str:
    """Return "" for a descriptor, and for what the function that was called will refuse."""
    try:
        text = path if type(path) is str else os.fsdecode(path)
    except TypeError:
        return ""
    return "" if "\0" in text else text


def _paths_to(file: ArchivedFile) -> set[str]:
    return {file.path, file.target, *disk.parents(file.path)}


class View:
    """Its paths are those of the machine that submitted, as `place` gives them."""

    def __init__(self, path: str) -> None:
        self.archive = Archive(path)
        self.root, self.files = self.archive.root, self.archive.files
        self.copies = os.path.dirname(os.path.dirname(path))
        self.journal = Journal(self.copies)
        self.written: set[str] = set()  # By this process, in case the store takes no more.
        self.folders: dict[str, set[str]] = {}
        for child in self.files:
            while child != "/":
                child, name = os.path.split(child)
                is_known = child in self.folders
                self.folders.setdefault(child, set()).add(name)
                if is_known:
                    break
        self._names = {"", ".", ".."}.union(*self.folders.values())
        self._root_here = disk.resolved(self.root)
        self._states: dict[str, tuple[tuple[int, ...], int]] = {}
        self._said: set[tuple[str, str]] = set()

    def place(self, path: str, resolve: Callable[[str], str] = disk.located) -> str:
        try:
            found = resolve(path)
        except OSError:
            return ""
        return self.root + found[len(self._root_here) :] if disk.is_within(found, self._root_here) else found

    def find(self, path: Any) -> str:
        """Return the place of a path that may be in the archive, or "". Most paths cost no system call."""
        text = text_of(path)
        return self.place(text) if text and text.rpartition("/")[2] in self._names else ""

    def say(self, path: str, news: str) -> None:
        # The workers of a DataLoader would repeat at every epoch what their parent has said of its modules.
        is_repeat = path.endswith(".py") and "--multiprocessing-fork" in sys.orig_argv
        if not is_repeat and (path, news) not in self._said:
            self._said.add((path, news))
            with contextlib.suppress(OSError):
                os.write(2, os.fsencode(f"monarch: {path.removeprefix(self.root + '/')} {news}.\n"))

    def is_untouched(self, file: ArchivedFile, facts: os.stat_result) -> bool:
        return facts.st_ctime_ns == file.ctime < self.archive.taken - _COARSE

    def state(self, file: ArchivedFile) -> int:
        try:
            if not (facts := disk.fresh_stat(file.path)):
                is_users = file.kind != kinds.TEXT or file.path in self.journal.gone(self.archive.path)
                is_jobs = self._is_written(file) or self._has_mark(_paths_to(file), NAMED)
                return DELETED if is_users and not is_jobs else AS_IT_IS
            if self.is_untouched(file, facts):
                return AS_IT_IS
            version = facts.st_ino, facts.st_size, facts.st_ctime_ns
            known = self._states.get(file.path)
            if not known or known[0] != version:
                known = self._states[file.path] = version, self._judge(file, facts)
            return known[1]
        except (PermissionError, IsADirectoryError):
            return AS_IT_IS

    def _judge(self, file: ArchivedFile, facts: os.stat_result) -> int:
        submitted = self.archive.content(file)
        has_all = facts.st_size >= file.size and disk.read(file.path, file.size) == submitted
        if (has_all and facts.st_size == file.size) or self._is_written(file):
            return AS_IT_IS
        begun_by = changed = max(facts.st_ctime_ns, disk.lstat(file.path).st_ctime_ns)
        if file.kind != kinds.TEXT and not self._has_mark({file.path, file.target}, NAMED):
            # It is the user's, unless it has only grown, and a job may have held it open since before the submission.
            begun_by = self.journal.last_mark([file.path], WRITTEN) if has_all else -1
        elif file.kind == kinds.TEXT and not has_all and self._looks_like_input(file):
            # It is the user's, unless a job that still ran had opened it, or could write without a mark.
            unseen = self.journal.last_mark([self.root, *disk.parents(file.path)], UNSEEN)
            begun_by = min(changed, max(unseen, self.journal.last_mark([file.path], WRITTEN)))
        return UNCLEAR if begun_by > 0 and self._has_run(file.path, begun_by, changed) else EDITED

    def _looks_like_input(self, file: ArchivedFile) -> bool:
        name = file.path.removeprefix(f"{self.root}/")
        is_plain = file.path == file.target and b"\0" not in disk.read(file.path, 512)
        return is_plain and kinds.is_watched(name) and not kinds.speaks_of_output(name)

    def _is_written(self, file: ArchivedFile) -> bool:
        return not self.written.isdisjoint(paths := _paths_to(file)) or self._has_mark(paths, WRITTEN)

    def _has_mark(self, paths: set[str], what: str) -> bool:
        return self.journal.last_mark(paths, what) >= self.archive.taken

    def _has_run(self, path: str, begun_by: int, until: int) -> bool:
        return self.journal.has_run([self.root, *disk.parents(path)], begun_by, until)

    def is_outdated(self, file: ArchivedFile) -> bool:
        return self.state(file) in (EDITED, DELETED)

    def content(self, path: Any) -> bytes | None:
        """Return what a read must get in place of the file on disk, and say so."""
        if not (file := self.files.get(self.find(path))) or (state := self.state(file)) == AS_IT_IS:
            return None
        self.say(file.path, _NEWS[state])
        return None if state == UNCLEAR else self.archive.content(file)

    def deleted_file(self, path: str) -> ArchivedFile | None:
        """Return the file at this place that the user has deleted, or else one from below it."""
        if file := self.files.get(path):
            return file if self.state(file) == DELETED else None
        below = (self.deleted_file(os.path.join(path, name)) for name in self.folders.get(path, ()))
        return next(filter(None, below), None)

    def stand_in(self, path: Any) -> ArchivedFile | None:
        """Like `deleted_file`, for a path that the job has just found missing."""
        if file := self.deleted_file(self.find(path)):
            self.say(file.path, _NEWS[DELETED])
        return file

    def listing(self, folder: str, names: list[str]) -> list[str]:
        """Return a folder's names with what the user has deleted, and without what would be taken for submitted."""
        submitted = self.folders[folder]
        deleted = [name for name in sorted(submitted.difference(names)) if self.deleted_file(f"{folder}/{name}")]
        suffixes = {kinds.suffix(name) for name in deleted if f"{folder}/{name}" in self.files}
        if any(name.endswith(".py") for name in submitted) and disk.is_within(folder, self.root):
            suffixes.add("py")

        def is_hidden(name: str) -> bool:
            return f"{name}.py" in deleted or (kinds.suffix(name) in suffixes and self._is_new(folder, name, deleted))

        return [name for name in names if name in submitted or not is_hidden(name)] + deleted

    def _is_new(self, folder: str, name: str, deleted: list[str]) -> bool:
        """Say whether a file is a module that the user has added, or the new name of a submitted file."""
        path = f"{folder}/{name}"
        try:
            facts = disk.lstat(path)
        except OSError:
            return False
        if (made := facts.st_ctime_ns) < self.archive.taken or self._is_ignored(path):
            return False
        former = filter(None, (self.files.get(f"{folder}/{old}") for old in deleted))
        if any((file.mtime, file.size) == (facts.st_mtime_ns, facts.st_size) for file in former):
            return True
        is_new = name.endswith(".py") and facts.st_mtime_ns > self.archive.taken and not self._has_run(path, made, made)
        if is_new:
            self.say(path, "is newer than this job, so the job does not see it")
        return is_new

    def _is_ignored(self, path: str) -> bool:
        return kinds.is_ignored(os.path.relpath(path, self.root), self.archive.ignored)

    def note_deletions(self) -> None:
        """Call this before a run begins. Later, nothing says when a file went, and so whether a job deleted it."""
        gone = []
        for folder, names in self.folders.items():
            texts = {name for name in names if (file := self.files.get(f"{folder}/{name}")) and file.kind == kinds.TEXT}
            with contextlib.suppress(*disk.MISSING, PermissionError):
                texts = texts and texts.difference(disk.listdir(folder))
            if texts:
                facts = next(filter(None, map(disk.fresh_stat, [folder, *disk.parents(folder)])))
                if not self._has_run(f"{folder}/", facts.st_ctime_ns, self.archive.taken):
                    gone += [f"{folder}/{name}" for name in texts]
        self.journal.add_gone(self.archive.path, gone)
