"""The user's own files that a module or a command reaches, found without importing or running any."""

from __future__ import annotations

import ast
import contextlib
import hashlib
import importlib.util
import itertools
import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from monarch_hpc.extension import modules

_SCRIPT = re.compile(r".*\.(py|sh|bash|zsh|r|jl|m|pl|rb|lua|js|do|sas|awk|ipynb|sbatch|slurm)", re.IGNORECASE)


def _imports(source: bytes, package: str) -> Iterator[str]:
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and (package or not node.level):
                with contextlib.suppress(ImportError):
                    base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                    yield from (f"{base}.{alias.name}" for alias in node.names)


class Sources:
    """Each file is read once, so it counts as it was when a task first reached it."""

    def __init__(self) -> None:
        self._files: dict[str, tuple[bytes, list[str]]] = {}  # The digest of each, and what it imports.
        self._digests: dict[tuple[str, ...], bytes] = {}
        self._libraries = modules.library_folders(os.environ.get("PYTHONPATH", "").split(os.pathsep))

    def _file(self, path: str, package: str) -> tuple[bytes, list[str]]:
        if path not in self._files:
            try:
                source = Path(path).read_bytes()
            except OSError:
                source = b""
            is_python = path.endswith(".py") or b"python" in source[:100].partition(b"\n")[0]
            self._files[path] = hashlib.sha256(source).digest(), [*_imports(source, package)] if is_python else []
        return self._files[path]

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
                        found[module], imported = self._file(file, package)
                        wanted += imported
            self._digests[key] = hashlib.sha256(repr(sorted(found.items())).encode()).digest()
        return self._digests[key]

    def _of_script(self, path: str) -> bytes:
        digest, imported = self._file(path, "")
        return digest + self.of_modules(*imported, folder=os.path.dirname(os.path.realpath(path)))

    def of_command(self, words: Sequence[str]) -> list[bytes]:
        """Return the digests of a command's program if that is the user's, and of the scripts and modules it names."""
        if (key := ("\0", words[0])) not in self._digests:
            program = shutil.which(words[0])
            is_own = program and ("/" in words[0] or not program.startswith(("/usr/", "/bin/", f"{sys.prefix}/")))
            self._digests[key] = self._of_script(program) if program and is_own else b""
        digests = [self._digests[key]]
        for before, word in itertools.pairwise(words):
            if before == "-m" and all(map(str.isidentifier, word.split("."))):
                digests.append(self.of_modules(word, f"{word}.__main__", folder=os.getcwd()))
            elif before in ("bash", "sh") and os.path.isfile(word):
                digests.append(self._of_script(word))
            else:  # A line for `sh -c` may name scripts too.
                parts = {word, *re.split(r"""[\s=;&|'"()]+""", word)}
                digests += [
                    self._of_script(one) for one in sorted(parts) if _SCRIPT.fullmatch(one) and os.path.isfile(one)
                ]
        return digests
