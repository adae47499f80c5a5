"""Hooks into Python's imports, for procs and the Pythons that they start."""

from __future__ import annotations

import importlib
import importlib.util
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Surround = Callable[[], AbstractContextManager[object]]


class _Finder:
    """Has the usual finders find a module, and adds an action to its loader."""

    def __init__(self) -> None:
        self.actions: dict[str, tuple[Callable[[ModuleType], object], Surround]] = {}
        self._asking = threading.local()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.actions or target or getattr(self._asking, "name", "") == name:
            return None
        self._asking.name = name
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._asking.name = ""
        if spec and spec.loader:
            run = spec.loader.exec_module

            def run_and_act(module: ModuleType) -> None:
                if module.__name__ != name or name not in self.actions:
                    return run(module)
                action, during = self.actions[name]
                with during():
                    run(module)
                del self.actions[name]
                action(module)

            spec.loader.exec_module = run_and_act  # type: ignore[method-assign]
        return spec


_finder = _Finder()


def when_imported(name: str, action: Callable[[Any], None], during: Surround = nullcontext) -> None:
    """Act on a module now, or once the program imports it. Importing it here would slow every proc's start."""
    if name in sys.modules:
        return action(sys.modules[name])
    _finder.actions[name] = action, during
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def import_parents_first(applies: Callable[[], object]) -> None:
    """Let the threads for which `applies()` is true import parts of one package at the same time.

    Python locks `a.b` before it imports `a`. If another thread is importing `a`, which needs `a.b`, each waits for the
    other, and Python ends that by handing one of them a half-made module.
    """
    bootstrap: Any = sys.modules["_frozen_importlib"]
    usual = bootstrap._find_and_load

    def find_and_load(name: str, import_: Any) -> Any:
        if "." in name and applies():
            import_(name.rpartition(".")[0])
        return usual(name, import_)

    # Warnings and tracebacks skip the frames of the import system, which they know by this name.
    find_and_load.__code__ = find_and_load.__code__.replace(co_filename=usual.__code__.co_filename)
    bootstrap._find_and_load = find_and_load
