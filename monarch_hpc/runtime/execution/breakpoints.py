"""Sends `breakpoint()` and `pdb.set_trace()` to the debugger where there is no terminal. That loads only then."""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any

from monarch_hpc import config
from monarch_hpc.runtime.base import imports
from monarch_hpc.runtime.base.hooks import Hook
from monarch_hpc.runtime.calls import context
from monarch_hpc.runtime.messaging.messenger import Messenger
from monarch_hpc.runtime.protocol import wire


class Breakpoints:
    def __init__(self, messenger: Messenger) -> None:
        self._messenger, self._is_catching = messenger, False
        self.sessions: dict[int, Any] = {}  # The debugger's, by the id of the call that they end with.

    def end(self, cell: Any, call: wire.Call, error: BaseException | None = None) -> None:
        """Call this when an endpoint has returned or raised, before its caller hears of that."""
        session = self.sessions.pop(id(call), None)
        is_users = cell.spec and not cell.spec.internal
        if session or (isinstance(error, Exception) and config.current["post_mortem"] and is_users):
            Hook.DEBUG_SESSION.load().end(session, error)

    def _has_terminal(self) -> bool:
        return self._messenger.is_controller and context.running.get() is None

    def catch(self) -> None:
        """Call this before a proc runs any of the user's code, and before an actor runs in the controller."""
        if self._is_catching:
            return
        self._is_catching, usual = True, sys.breakpointhook

        def on_breakpoint(*args: Any, **kwargs: Any) -> Any:
            chosen = os.environ.get("PYTHONBREAKPOINT", "") not in ("", "pdb.set_trace")
            if chosen or (self._has_terminal() and usual is not sys.__breakpointhook__):
                return usual(*args, **kwargs)
            if self._has_terminal():  # The usual hook would stop in this frame.
                return importlib.import_module("pdb").Pdb().set_trace(sys._getframe(1))
            return Hook.DEBUG_SESSION.load().pause(sys._getframe(1), kwargs.get("header"))

        sys.breakpointhook = on_breakpoint
        if not self._messenger.is_controller:
            imports.when_imported("pdb", _replace_set_trace)


def _replace_set_trace(pdb: Any) -> None:
    def set_trace(*, header: str | None = None) -> None:
        Hook.DEBUG_SESSION.load().pause(sys._getframe(1), header)

    pdb.set_trace = set_trace
