"""Sends `breakpoint()` and `pdb.set_trace()` to the debugger where there is no terminal. That loads only then."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from typing import Any

from monarch_hpc import config
from monarch_hpc.runtime.base import imports
from monarch_hpc.runtime.calls.messenger import NODE
from monarch_hpc.runtime.execution import context
from monarch_hpc.runtime.protocol import wire

sessions: dict[int, Any] = {}  # The debugger's, by the id of the call that they end with.


def debugger() -> Any:
    return importlib.import_module("monarch_hpc.debugger.session")


def end(cell: Any, call: wire.Call, error: BaseException | None = None) -> None:
    """Call this when an endpoint has returned or raised, before its caller hears of that."""
    session = sessions.pop(id(call), None)
    is_users = cell.spec and not cell.spec.internal
    if session or (isinstance(error, Exception) and config.current["post_mortem"] and is_users):
        debugger().end(session, error)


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
        imports.when_imported("pdb", _replace_set_trace)


def _replace_set_trace(pdb: Any) -> None:
    def set_trace(*, header: str | None = None) -> None:
        debugger().pause(sys._getframe(1), header)

    pdb.set_trace = set_trace
