"""Finding the file that an import would load, without running any code."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder

from monarch_hpc.extension.system import frames


def import_path(program: str, is_module: bool, env: Mapping[str, str]) -> list[str]:
    """Return the path with which a rank starts. This process has the same Python, but other entries at the front."""
    first = os.getcwd() if is_module else os.path.dirname(os.path.realpath(program))
    if env.get("PYTHONSAFEPATH") and sys.version_info >= (3, 11):
        first = os.devnull
    given = env["PYTHONPATH"].split(os.pathsep) if env.get("PYTHONPATH") else []
    standard = os.path.dirname(os.__file__)
    return [first, *map(os.path.abspath, given), *sys.path[sys.path.index(standard) if standard in sys.path else 0 :]]


def find(name: str, path: Sequence[str]) -> ModuleSpec | None:
    """Look for a module in these folders: a package's own, or for a top-level one the import path."""
    if "." in name:
        # Under its whole name, a namespace package would look for its parent among the loaded modules.
        return PathFinder.find_spec(name.rpartition(".")[2], list(path))
    for finder in sys.meta_path:
        spec = PathFinder.find_spec(name, list(path)) if finder is PathFinder else finder.find_spec(name, None)
        if spec:
            return spec
    return None


def folders_of(spec: ModuleSpec) -> list[str]:
    """Return where a package's modules are, as they were found. A namespace package would look again."""
    folders = spec.submodule_search_locations or []
    return list(getattr(folders, "_path", folders))


def files_of(name: str, path: list[str]) -> Iterator[str | None]:
    """Yield the files that importing a module would run, its packages' first. None stands for one that is missing."""
    parts = name.split(".")
    for count in range(1, len(parts) + 1):
        if not (spec := find(".".join(parts[:count]), path)):
            yield None
            return
        yield spec.origin or ""
        path = folders_of(spec)


def library_folders(path: Iterable[str]) -> tuple[str, ...]:
    """Return where installed libraries are. Sites' module systems and `pip --target` put them on PYTHONPATH."""
    found = list(frames.installed_folders())
    for entry in path:
        with contextlib.suppress(OSError):
            if entry.endswith("-packages") or any(name.endswith(".dist-info") for name in os.listdir(entry)):
                found.append(f"{entry}/")
    return tuple(dict.fromkeys(found))
