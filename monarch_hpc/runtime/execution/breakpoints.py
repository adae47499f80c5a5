"""Sends `breakpoint()` and `pdb.set_trace()` to the debugger where there is no terminal. That loads only then."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

from monarch_hpc import config
from monarch_hpc.runtime.calls.node import NODE
from monarch_hpc.runtime.execution import context
from monarch_hpc.runtime.protocol import wire

sessions: dict[int, Any] = {}  # The debugger's, by the id of the call that they end with.


def debugger() -> Any:
    return importlib.import_module("monarch_hpc.debugger.session")


def end(cell: Any, call: wire.Call, error: BaseException | None = None) -> None:
    """Call this when an endpoint has returned or raised, before its caller hears of that."""
    if id(call) in sessions or (error and config.current["post_mortem"]):
        debugger().end(cell, call, error)


def _has_terminal() -> bool:
    return NODE.name == wire.CONTROLLER and context.running.get() is None


@functools.cache
def catch() -> None:
    """Call this before a proc runs any of the user's code, and before an actor runs in the controller."""
    usual = sys.breakpointhook

    def on_breakpoint(*args: Any, **kwargs: Any) -> Any:
        chosen = os.environ.get("PYTHONBREAKPOINT", "") not in ("", "pdb.set_trace")
        if chosen or (_has_terminal() and usual is not sys.__breakpointhook__):
            return usual(*args, **kwargs)
        if _has_terminal():  # The usual hook would stop in this frame.
            return importlib.import_module("pdb").Pdb().set_trace(sys._getframe(1))
        return debugger().pause(sys._getframe(1), kwargs.get("header"))

    sys.breakpointhook = on_breakpoint
    if NODE.name != wire.CONTROLLER:
        if pdb := sys.modules.get("pdb"):
            _replace_set_trace(pdb)
        else:
            sys.meta_path.insert(0, _PdbFinder())


def _replace_set_trace(pdb: Any) -> None:
    def set_trace(*, header: str | None = None) -> None:
        debugger().pause(sys._getframe(1), header)

    pdb.set_trace = set_trace


class _PdbLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _replace_set_trace(module)


class _PdbFinder:
    """Waits for the program to import pdb, which takes longer than the rest of a proc's start."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name) if name == "pdb" else None
        if spec and spec.origin and type(spec.loader) is SourceFileLoader:
            spec.loader = _PdbLoader(name, spec.origin)
        return spec
