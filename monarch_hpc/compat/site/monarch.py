"""`import monarch`. The file `monarch_hpc.pth` puts this folder on the import path, by default at its end."""

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder


def _torchmonarch() -> ModuleSpec | None:
    """Find one that Python has not come to yet: in a later folder, or installed for editing."""
    later = sys.path[sys.path.index(here) + 1 :] if (here := os.path.dirname(__file__)) in sys.path else []
    if os.path.dirname(os.__file__) in later:  # The user has put this folder first.
        return None
    # Several environments may have a copy of this file, and a folder with no `__init__.py` has no origin.
    others = [entry for entry in later if not entry.endswith("/monarch_hpc/compat/site")]
    found = (finder.find_spec(__name__, others if finder is PathFinder else None) for finder in list(sys.meta_path))
    return next((spec for spec in found if spec and spec.origin and not spec.origin.endswith("/site/monarch.py")), None)


def _give_way() -> None:
    """Python hands out whatever is in `sys.modules` once this file has run."""
    if (spec := _torchmonarch()) and spec.loader:
        sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])
    else:
        from monarch_hpc.compat.importers import serve_as

        serve_as(__name__)


def __getattr__(name: str) -> object:
    """A thread that imports `monarch` at the same moment as another gets this module itself."""
    if getattr(real := sys.modules.get(__name__), "__dict__", globals()) is globals():
        raise AttributeError(name)
    return getattr(real, name)


_give_way()
