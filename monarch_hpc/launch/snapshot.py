"""A copy of the user's code, so that edits do not change a batch job that is still queued.

Code is copied. Everything else is linked, so that data and results beside the script stay where they are.
"""

from __future__ import annotations

import os
import shutil
import sys
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path

from monarch_hpc.errors import UsageError
from monarch_hpc.runtime import keys

CODE = (".py", ".yaml", ".yml", ".toml")
MAX_FILES = 20_000
MAX_BYTES = 200 << 20
_ENVIRONMENTS = {"pyvenv.cfg", "conda-meta"}
_TAKEN = ".taken"  # Beside the copy, and no older than any of it.
_NOT_CODE = {"__pycache__", "site-packages", "node_modules"}


@dataclass
class Snapshot:
    folder: Path
    script: Path
    path: list[str]  # The copies of those folders of the import path that lie in the project.


class _Survey:
    """The code files under a folder."""

    def __init__(self, root: Path, script: Path) -> None:
        self.root, self.files, self._bytes = root, {script}, 0
        self._visit(root, 0)

    def _visit(self, folder: Path, barren: int) -> None:
        """Look through `folder`, which lies `barren` levels below the nearest one with Python in it."""
        try:
            entries = list(os.scandir(folder))
        except OSError:
            return
        names = {entry.name for entry in entries}
        has_python = any(name.endswith(".py") for name in names)
        looks_like_data = not has_python and (barren > 3 or len(names) > 200)
        if folder != self.root and (names & _ENVIRONMENTS or looks_like_data or folder == keys.home()):
            return
        for entry in entries:
            if entry.name.endswith(CODE) and entry.is_file() and os.access(entry, os.R_OK):
                self._add(entry)
            elif entry.is_dir(follow_symlinks=False) and entry.name[0] != "." and entry.name not in _NOT_CODE:
                self._visit(Path(entry.path), 1 if has_python else barren + 1)

    def _add(self, entry: os.DirEntry[str]) -> None:
        self.files.add(Path(entry.path))
        self._bytes += entry.stat().st_size
        if len(self.files) > MAX_FILES or self._bytes > MAX_BYTES:
            raise UsageError(
                f"{self.root} holds more code than a batch job copies ({MAX_FILES} files, {MAX_BYTES >> 20} MiB). "
                "Put the script and its modules in a folder of their own, and submit from there."
            )


def _mirror(source: Path, target: Path, files: set[Path], folders: set[Path]) -> None:
    target.mkdir(parents=True)
    for path in source.iterdir():
        if path in files:
            shutil.copy2(path, target / path.name)
        elif path in folders:
            _mirror(path, target / path.name, files, folders)
        elif path.name != "__pycache__":
            (target / path.name).symlink_to(path)


def _without_shadows(copy: Path, earlier: list[str]) -> Path:
    """Return `copy`, or else links to those of its files that no module in the `earlier` folders hides.

    The copy goes on PYTHONPATH, where a `types.py` that an editable install had kept behind the standard library's
    would come before it.
    """

    def is_hidden(path: Path) -> bool:
        name = path.name.partition(".")[0]
        is_module = path.suffix in (".py", ".pyc", ".so") or os.path.isfile(path / "__init__.py")
        spec = PathFinder.find_spec(name, earlier) if is_module and name else None
        return spec is not None and spec.has_location

    paths = set(copy.iterdir())
    if not (hidden := set(filter(is_hidden, paths))):
        return copy
    links = copy.with_name(f".{copy.name}.imports")
    links.mkdir()
    for path in paths - hidden:
        (links / path.name).symlink_to(path)
    return links


def _import_path(root: Path, copy: Path, folders: set[Path]) -> list[str]:
    copies: list[str] = []
    others: list[str] = []
    for path in dict.fromkeys(Path(entry).resolve() for entry in sys.path[1:]):
        if path in folders:
            copies.append(str(_without_shadows(copy / path.relative_to(root), others)))
        else:
            others.append(str(path))
    return copies


def _copies() -> Path:
    return keys.home() / "code"


def take(script: Path) -> Snapshot:
    """Copy the code of the project: the working directory if the script is in it, or else the script's folder."""
    script, here = script.resolve(), Path.cwd()
    root = here if script.is_relative_to(here) and not Path.home().resolve().is_relative_to(here) else script.parent
    files = _Survey(root, script).files
    # A folder of settings alone is as likely to hold results, which must not be written into the copy.
    anchors = [
        file for file in files if file.suffix == ".py" or file == script or "conf" in str(file.relative_to(root).parent)
    ]
    folders = {parent for file in anchors for parent in file.parents if parent.is_relative_to(root)}
    folder = _copies() / os.urandom(6).hex()
    copy = folder / (root.name or "root")
    try:
        _mirror(root, copy, files, folders)
        path = _import_path(root, copy, folders)
        (folder / _TAKEN).touch()
    except OSError as error:
        shutil.rmtree(folder, ignore_errors=True)
        raise UsageError(f"Cannot copy the code into {folder}: {error}") from None
    return Snapshot(folder, copy / script.relative_to(root), path)


def written_beside(script: Path) -> list[Path]:
    """Return what a job has written into the copy that holds `script`, where its user would not look."""
    found = []
    for folder in (parent for parent in script.parents if parent.parent == _copies()):
        taken = (folder / _TAKEN).stat().st_mtime
        for place, folders, names in os.walk(folder):
            folders[:] = set(folders) - _NOT_CODE
            found += [path for name in names if (path := Path(place, name)).lstat().st_mtime > taken]
    return sorted(found)
