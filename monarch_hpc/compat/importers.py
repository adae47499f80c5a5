"""The import finders for Monarch's paths and for the name `monarch`, and the errors for what has no twin."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any

_PACKAGE = __name__.partition(".")[0]
_PUBLIC = ("actor", "job", "config", "rdma", "spmd", "allocator")


def _paths() -> dict[str, list[str]]:
    from monarch_hpc.compat.paths import PATHS

    return PATHS


def _values(path: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for source, names in (target.split(":") for target in _paths().get(path, ())):
        found = importlib.import_module(source)
        values |= {name: getattr(found, name) for name in (found.__all__ if names == "*" else names.split(","))}
    return values


def _lacking(path: str) -> str:
    """Return the error's text for a module or a name, given below the package."""
    from monarch_hpc.compat.paths import INSTEAD

    parts = path.split(".")
    advice = [text for part in reversed(parts) for words, text in INSTEAD.items() if part in words.split()]
    for public in _PUBLIC if not advice else ():
        if parts[-1] in getattr(sys.modules.get(f"{_PACKAGE}.{public}"), "__all__", ()):
            advice.append(f"Use monarch.{public}.{parts[-1]}.")
    advice.append(f"Use the public API in {', '.join(f'monarch.{public}' for public in _PUBLIC[:-1])}.")
    return f"This is monarch-hpc, which has no monarch.{path}. {advice[0]} docs/migrating.md lists what differs."


def _missing_name(module: str, usual: Callable[[str], Any] | None, name: str) -> Any:
    """A module's `__getattr__`."""
    path = module.partition(".")[2]
    if any(name in target.partition(":")[2].split(",") for target in _paths().get(path, ())):
        return _values(path)[name]
    try:
        if usual:
            return usual(name)
    except AttributeError:
        pass
    text, frame = f"module {module!r} has no attribute {name!r}", sys._getframe(1)
    if name.startswith("__") or frame.f_globals is vars(importlib._bootstrap):
        raise AttributeError(text)
    import opcode

    advice = _lacking(f"{path}.{name}".lstrip("."))
    # `from x import y` would drop the text of an AttributeError, and `hasattr` must get one.
    if frame.f_code.co_code[frame.f_lasti] == opcode.opmap["IMPORT_FROM"]:
        raise ImportError(f"cannot import name {name!r} from {module!r}. {advice}", name=module)
    raise AttributeError(f"{text}. {advice}")


def _explain_missing_names(module: ModuleType) -> None:
    if getattr(usual := vars(module).get("__getattr__"), "func", None) is not _missing_name:
        vars(module)["__getattr__"] = functools.partial(_missing_name, module.__name__, usual)


class _FilelessLoader:
    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return None  # Python makes an empty one.

    def get_code(self, name: str) -> CodeType:
        """For `python -m`."""
        return compile(f"from {name} import main; raise SystemExit(main())", name, "exec")


class PathImporter(_FilelessLoader):
    """Serves the table's paths. It comes last on `sys.meta_path`, so Python asks it only for what has no file."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        package, _dot, path = name.partition(".")
        if package == _PACKAGE and path in _paths():
            is_package = any(other.startswith(f"{path}.") for other in _paths())
            return ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]
        # `importlib.util.find_spec` must get None, and an import statement the reason.
        is_imported = sys._getframe(2).f_globals is vars(importlib._bootstrap)
        if path and is_imported and sys.modules.get(package) is sys.modules[_PACKAGE]:
            raise ModuleNotFoundError(f"No module named {name!r}. {_lacking(path)}", name=name)
        return None

    def exec_module(self, module: ModuleType) -> None:
        values = _values(path := module.__name__.partition(".")[2])
        vars(module).update(values, __all__=[name for name in values if not name.startswith("_")])
        _explain_missing_names(module)
        if path == "python_local_mesh":  # The module hides the package's function of this name, so it is callable too.
            module.__class__ = type("Module", (ModuleType,), {"__call__": staticmethod(values[path])})


class _AliasImporter(_FilelessLoader):
    """Makes `monarch.x` the very module `monarch_hpc.x`. It comes first, or Python would load that file again."""

    def __init__(self, alias: str) -> None:
        self._prefix = f"{alias}."

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if not name.startswith(self._prefix):
            return None
        real = importlib.util.find_spec(f"{_PACKAGE}.{name.removeprefix(self._prefix)}")
        return real and ModuleSpec(name, self, is_package=real.submodule_search_locations is not None)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        real = importlib.import_module(f"{_PACKAGE}.{spec.name.removeprefix(self._prefix)}")
        _explain_missing_names(real)
        spec.loader_state = real.__spec__
        return real

    def exec_module(self, module: ModuleType) -> None:
        """Python has just given the module the alias's spec."""
        module.__spec__ = module.__spec__ and module.__spec__.loader_state


def serve_as(alias: str) -> None:
    """Make this package importable by another name too."""
    import importlib.util

    _explain_missing_names(sys.modules[_PACKAGE])
    sys.meta_path.insert(0, _AliasImporter(alias))
    sys.modules[alias] = sys.modules[_PACKAGE]
    _explain_missing_names(importlib.import_module(f"{_PACKAGE}.config"))  # The table adds to it.
