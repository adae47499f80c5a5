"""Changes under one folder that no name and no symbolic link can lead out of.

Every path is walked a name at a time, from the root's descriptor, and no link is ever followed.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat

from monarch_hpc.errors import UsageError
from monarch_hpc.workspace.manifest import is_safe

FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_NO_FOLDER = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


def open_folder(name: str, parent: int, mode: int = 0o777) -> int:
    """Open a folder, which takes the place of anything else of that name."""
    try:
        return os.open(name, FOLDER_FLAGS, dir_fd=parent)
    except FileNotFoundError:
        pass
    except OSError as error:
        if error.errno not in _NO_FOLDER:
            raise
        os.unlink(name, dir_fd=parent)
    with contextlib.suppress(FileExistsError):
        os.mkdir(name, mode, dir_fd=parent)
    return os.open(name, FOLDER_FLAGS, dir_fd=parent)


class Tree:
    def __init__(self, root: str) -> None:
        self._root = root
        self.fd = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
        self._names: list[str] = []  # The way to the folder that was used last,
        self._open: list[int] = []  # and its descriptors.

    def close(self) -> None:
        self._back_to(0)
        os.close(self.fd)

    def _back_to(self, depth: int) -> None:
        while len(self._open) > depth:
            os.close(self._open.pop())
            self._names.pop()

    def _parent(self, path: str, make: bool) -> tuple[int | None, str]:
        """Return the folder that holds a path, if there is one, and the path's last name."""
        if not is_safe(path):
            raise UsageError(f"The path {path!r} does not lie inside {self._root}.")
        *folders, name = path.split("/")
        if folders and folders == self._names:
            return self._open[-1], name
        fd = self.fd
        for depth, folder in enumerate(folders):
            if depth >= len(self._open) or self._names[depth] != folder:
                self._back_to(depth)
                try:
                    opened = open_folder(folder, fd) if make else os.open(folder, FOLDER_FLAGS, dir_fd=fd)
                except OSError as error:
                    if make or error.errno not in _NO_FOLDER:
                        raise
                    return None, name
                self._names.append(folder)
                self._open.append(opened)
            fd = self._open[depth]
        self._back_to(len(folders))
        return fd, name

    def facts(self, path: str) -> os.stat_result | None:
        parent, name = self._parent(path, make=False)
        try:
            return None if parent is None else os.stat(name, dir_fd=parent, follow_symlinks=False)
        except FileNotFoundError:
            return None

    def make_folder(self, path: str) -> None:
        self._parent(f"{path}/_", make=True)

    def put(self, draft: str, drafts: int, path: str) -> None:
        """Move a finished file or link to its place."""
        parent, name = self._parent(path, make=True)
        try:
            os.rename(draft, name, src_dir_fd=drafts, dst_dir_fd=parent)
        except IsADirectoryError:
            raise UsageError(
                f"{self._root}/{path} is a folder with files that no sync put there, and the source has a file of "
                "that name. Move the folder away."
            ) from None
        self._forget_bytecode(path)

    def remove(self, path: str, is_folder: bool) -> None:
        """Remove a file, or a folder if nothing is left in it."""
        facts = self.facts(path)
        if facts is None or stat.S_ISDIR(facts.st_mode) != is_folder:
            return
        if is_folder:
            self.remove(f"{path}/__pycache__", is_folder=True)
        parent, name = self._parent(path, make=False)
        try:
            (os.rmdir if is_folder else os.unlink)(name, dir_fd=parent)
        except OSError as error:
            if error.errno != errno.ENOTEMPTY:
                raise
        self._forget_bytecode(path)

    def _forget_bytecode(self, path: str) -> None:
        """Python would trust it after an edit that keeps the size and falls in the same second."""
        folder, slash, name = path.rpartition("/")
        if name.endswith(".py") and (cache := self._parent(f"{folder}{slash}__pycache__/_", make=False)[0]) is not None:
            for cached in os.listdir(cache):
                if cached.endswith(".pyc") and cached.partition(".")[0] == name[:-3]:
                    with contextlib.suppress(FileNotFoundError):
                        os.unlink(cached, dir_fd=cache)
