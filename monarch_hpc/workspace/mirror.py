"""The receiving side: one target folder, and the ledger of what syncs have put in it.

A file is written as a draft and then renamed, so it is always whole. The ledger gets a line after each change, so an
interrupted sync is simply taken up by the next.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import stat
from collections.abc import Iterable, Mapping
from typing import BinaryIO

import msgspec

from monarch_hpc.errors import UsageError
from monarch_hpc.workspace.manifest import OWN_FOLDER, Entry, Piece, as_sent
from monarch_hpc.workspace.relocation import Relocation
from monarch_hpc.workspace.tree import Tree, open_folder

_LEDGER, _LOCK, _DRAFT = "ledger", "lock", "draft"
_NEW_FILE = os.O_RDWR | os.O_CREAT | os.O_EXCL

_Line = tuple[str, int, str, str, str]  # A path, its entry, and the version of the copy. Mode 0 says that it is gone.


def _version(facts: os.stat_result | None) -> str:
    if facts is None or stat.S_ISDIR(facts.st_mode):
        return "folder" if facts else ""
    return f"{facts.st_mode} {facts.st_size} {facts.st_mtime_ns}"


class Mirror(contextlib.ExitStack):
    """One sync of one target: `claim`, `plan`, then `write` until done.

    Args:
        moves: Paths to replace with others, in the files' content.
    """

    def __init__(self, root: str, moves: Mapping[str, str] | None = None) -> None:
        super().__init__()
        self.root, self.changed = root, set[str]()
        self._relocation = Relocation(moves) if moves else None
        self._salt = hashlib.sha256(os.fsencode(repr(moves))).hexdigest()[:8] if moves else ""
        self._ledger: dict[str, _Line] = {}
        self._needed: dict[str, Entry] = {}
        self._draft: BinaryIO | None = None

    def _held(self, fd: int) -> int:
        self.callback(os.close, fd)
        return fd

    def claim(self, sync_id: str) -> bool:
        """Say whether this host is the one to write. Of all that share the target, one is."""
        os.makedirs(self.root, exist_ok=True)
        self._tree = Tree(self.root)
        self.callback(self._tree.close)
        self._own = own = self._held(open_folder(OWN_FOLDER, self._tree.fd, 0o700))
        try:
            os.mkdir(sync_id, dir_fd=own)
        except FileExistsError:
            return False
        self.callback(shutil.rmtree, f"{self.root}/{OWN_FOLDER}/{sync_id}", ignore_errors=True)
        lock = self._held(os.open(_LOCK, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600, dir_fd=own))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"Another sync is writing to {self.root}. Try again when it has ended.") from None
        except OSError:  # Some parallel file systems have no locks.
            pass
        for name in set(os.listdir(own)) - {sync_id, _LEDGER, _LOCK}:
            shutil.rmtree(f"{self.root}/{OWN_FOLDER}/{name}", ignore_errors=True)
        self._drafts = self._held(open_folder(sync_id, own))
        self.callback(lambda: self._draft and self._draft.close())
        self._read_ledger()
        return True

    def _read_ledger(self) -> None:
        flags = os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
        self._journal = self._held(os.open(_LEDGER, flags, 0o600, dir_fd=self._own))
        with open(self._journal, "rb", closefd=False) as file:
            lines = file.read().split(b"\n")
        # A full disk may have cut the last line short. With no record at all, all is sent and nothing is deleted.
        latest: dict[str, _Line] = {}
        with contextlib.suppress(ValueError):
            records = msgspec.convert(json.loads(b"[%b]" % b",".join(lines[:-1])), list[_Line])
            latest = {line[0]: line for line in records}
        self._ledger = {path: line for path, line in latest.items() if line[1]}
        if lines[-1] or len(lines) > 2 * len(self._ledger) + 1:
            self._journal = self._held(os.open(_LEDGER, _NEW_FILE | os.O_APPEND, 0o600, dir_fd=self._drafts))
            with open(self._journal, "w", closefd=False) as file:
                file.writelines(f"{json.dumps(line)}\n" for line in self._ledger.values())
            os.rename(_LEDGER, _LEDGER, src_dir_fd=self._drafts, dst_dir_fd=self._own)

    def _note(self, path: str, entry: Entry) -> None:
        mode, stamp, part = entry
        version = _version(self._tree.facts(path)) if mode else ""
        os.write(self._journal, json.dumps([path, mode, stamp + self._salt, part, version]).encode() + b"\n")
        self.changed.add(path)

    def plan(self, entries: Mapping[str, Entry], parts: Iterable[str]) -> list[str]:
        """Mirror all but the content of files, and return the paths whose content is needed.

        Args:
            parts: The target folders of this sync. Entries and files of other parts are left alone.
        """
        parts = set(parts)
        entries = {path: entry for path, entry in entries.items() if entry[2] in parts}
        gone = [
            (path, mode, part)
            for path, mode, _, part, _ in self._ledger.values()
            if (stat.S_IFMT(entries[path][0] ^ mode) if path in entries else part in parts)
        ]
        for path, mode, part in sorted(gone, reverse=True):
            self._tree.remove(path, stat.S_ISDIR(mode))
            self._note(path, (0, "", part))
            del self._ledger[path]
        for path, entry in entries.items():
            mode, stamp, part = entry
            found = _version(self._tree.facts(path))
            if self._ledger.get(path) == (path, mode, stamp + self._salt, part, found):
                continue
            if stat.S_ISDIR(mode):
                if found != "folder" or path in self._ledger:  # A folder that was there is not ours to remove.
                    self._tree.make_folder(path)
                    self._note(path, entry)
                continue
            if found == "folder":
                self._tree.remove(path, is_folder=True)
            if stat.S_ISLNK(mode):
                os.symlink(self._relocation.of_link(stamp) if self._relocation else stamp, _DRAFT, dir_fd=self._drafts)
                self._put(path, entry)
            else:
                self._needed[path] = entry
        return list(self._needed)

    def _put(self, path: str, entry: Entry) -> None:
        self._tree.put(_DRAFT, self._drafts, path)
        self._note(path, entry)

    def write(self, pieces: Iterable[Piece]) -> None:
        """Take the next pieces. Those that only other hosts need are passed over."""
        for path, data, is_last in pieces:
            if path not in self._needed:
                continue
            if self._draft is None:
                self._draft = open(os.open(_DRAFT, _NEW_FILE, 0o600, dir_fd=self._drafts), "r+b")  # noqa: SIM115
            self._draft.write(data)
            if is_last:
                with self._draft as draft:
                    self._draft = None
                    if self._relocation:
                        self._relocation.apply(draft)
                    os.fchmod(draft.fileno(), stat.S_IMODE(self._needed[path][0]))
                self._put(path, as_sent(self._needed.pop(path), data))

    def remove_ledger(self) -> None:
        shutil.rmtree(f"{self.root}/{OWN_FOLDER}")
