"""The user's own files that a module or a command reaches, found without importing or running any."""

from __future__ import annotations

import ast
import contextlib
import hashlib
import importlib.util
import io
import itertools
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from monarch_hpc.extension import modules

_SCRIPT = re.compile(r".*\.(py|sh|bash|zsh|r|jl|m|pl|rb|lua|js|do|sas|awk|ipynb|sbatch|slurm)", re.IGNORECASE)
_FEW_FILES, _SECONDS_PER_FILE = 20, 0.001  # More than a few are not looked at for each result.
_TOKEN = re.compile(r"""[^\s=;&|'"()]+""")


def _imports(source: bytes, package: str) -> Iterator[str]:
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and (package or not node.level):
                with contextlib.suppress(ImportError):
                    base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                    yield from (f"{base}.{alias.name}" for alias in node.names)


def _read(path: str) -> bytes:
    """In a batch job, only Python reads a file as it was at submission."""
    try:
        with open(path, "rb") if path.endswith(".py") else io.FileIO(path) as file:
            return file.read()
    except OSError:
        return b""


def _stamp(path: str) -> object:
    with contextlib.suppress(OSError):
        return (found := os.stat(path)).st_mtime_ns, found.st_size
    return None


class _File(NamedTuple):
    digest: bytes
    imports: list[str]
    line: str  # Its text, if it is for a shell.


class Sources:
    """Each file is read once, so it counts as it was when a task first reached it."""

    def __init__(self) -> None:
        self._files: dict[str, _File] = {}
        self._stamps: dict[str, object] = {}  # Of those that tasks share. One task's own may be its data, and change.
        self._looked_at = 0.0
        self._digests: dict[tuple[str, ...], bytes] = {}
        self._libraries = modules.library_folders(sys.path[1:])

    def _file(self, path: str, package: str, is_shared: bool) -> _File:
        if is_shared or path in self._files:
            self._stamps.setdefault(path, None)
        if path not in self._files:
            first = (source := _read(path))[:100].partition(b"\n")[0]
            is_python = path.endswith(".py") or re.match(rb"#!.*python", first)
            is_shell = not is_python and (path.endswith("sh") or re.match(rb"#!.*sh\b", first))
            imported, line = [*_imports(source, package)] if is_python else [], os.fsdecode(source) if is_shell else ""
            self._files[path] = _File(hashlib.sha256(source).digest(), imported, line)
        return self._files[path]

    def changed(self) -> str:
        """Return a file that is no longer as it counts in keys, if there is one."""
        if (
            len(self._stamps) > _FEW_FILES
            and time.monotonic() < self._looked_at + len(self._stamps) * _SECONDS_PER_FILE
        ):
            return ""
        self._looked_at = time.monotonic()
        for path, known in list(self._stamps.items()):
            if path in self._files and (stamp := _stamp(path)) != known:
                if hashlib.sha256(_read(path)).digest() != self._files[path].digest:
                    return path
                self._stamps[path] = stamp
        return ""

    def of_modules(self, *names: str, folder: str = "") -> bytes:
        """Return a digest of the user's files that importing these runs, or may. `folder` is searched first."""
        if (key := (folder, *names)) not in self._digests:
            found: dict[str, bytes] = {}
            wanted, path = list(filter(None, names)), [*filter(None, [folder]), *map(os.path.abspath, sys.path)]
            for name in wanted:
                for count, file in enumerate(modules.files_of(name, path), 1):
                    module = ".".join(name.split(".")[:count])
                    if file and (not os.path.isabs(file) or file.startswith(self._libraries)):
                        break
                    if file and module not in found and module != "__main__":
                        package = module if file.endswith("/__init__.py") else module.rpartition(".")[0]
                        found[module], imported, _ = self._file(file, package, is_shared=True)
                        wanted += imported
            self._digests[key] = hashlib.sha256(repr(sorted(found.items())).encode()).digest()
        return self._digests[key]

    def _of_script(self, path: str, seen: set[str], is_shared: bool = False) -> bytes:
        seen.add(path)
        digest, imported, line = self._file(path, "", is_shared)
        folder = os.path.dirname(os.path.realpath(path))
        return b"".join([digest, self.of_modules(*imported, folder=folder), *self._of_words([line], seen, folder)])

    def _of_words(self, words: Sequence[str], seen: set[str], folder: str = "") -> Iterator[bytes]:
        """A word may be a line for `sh -c` or `python -c`."""
        tokens: list[str] = []
        for word in words:
            tokens += parts if (parts := _TOKEN.findall(word)) == [word] else [word, *parts]
        folders = ["", folder, *(token for before, token in itertools.pairwise(tokens) if before == "cd")]
        for before, token in itertools.pairwise(["", *tokens]):
            module = token if before == "-m" else token[2:] if token.startswith("-m") else ""
            for place in dict.fromkeys(folders):
                path = os.path.join(place, token)
                if all(map(str.isidentifier, module.split("."))):
                    yield self.of_modules(module, f"{module}.__main__", folder=os.path.abspath(place))
                elif before == "-c" and "import" in token:
                    yield self.of_modules(*_imports(os.fsencode(token), ""), folder=os.path.abspath(place))
                elif (
                    (before in ("bash", "sh") or _SCRIPT.fullmatch(token)) and path not in seen and os.path.isfile(path)
                ):
                    yield self._of_script(path, seen)

    def of_command(self, words: Sequence[str]) -> list[bytes]:
        """Return the digests of a command's program if that is the user's, and of the scripts and modules it names."""
        if (key := ("\0", words[0])) not in self._digests:
            program = shutil.which(words[0])
            is_own = program and ("/" in words[0] or not program.startswith(("/usr/", "/bin/", f"{sys.prefix}/")))
            self._digests[key] = self._of_script(program, set(), is_shared=True) if program and is_own else b""
        return [self._digests[key], *self._of_words(words, {words[0]})]
