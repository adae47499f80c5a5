"""Finding the file that an import would load, without running any code."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder

from monarch_hpc.extension.system import frames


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


def library_folders(path: Iterable[str]) -> tuple[str, ...]:
    """Return where installed libraries are. Sites' module systems and `pip --target` put them on PYTHONPATH."""
    found = list(frames.installed_folders())
    for entry in path:
        with contextlib.suppress(OSError):
            if entry.endswith("-packages") or any(name.endswith(".dist-info") for name in os.listdir(entry)):
                found.append(f"{entry}/")
    return tuple(dict.fromkeys(found))
