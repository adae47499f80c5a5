"""pdb in a proc, with the controller for its terminal."""

from __future__ import annotations

import bdb
import contextlib
import ctypes
import linecache
import os
import pdb
import re
import socket
import sys
import threading
import traceback
from types import FrameType
from typing import Any

from monarch_hpc import config
from monarch_hpc.debugger.controller import DebugController, debug_controller
from monarch_hpc.debugger.prompt import RESUME
from monarch_hpc.debugger.session_table import SessionInfo
from monarch_hpc.errors import SupervisionError
from monarch_hpc.runtime.base import system
from monarch_hpc.runtime.calls import tracebacks
from monarch_hpc.runtime.calls.future import wait_all
from monarch_hpc.runtime.calls.messenger import NODE
from monarch_hpc.runtime.calls.supervision import Owner
from monarch_hpc.runtime.execution import breakpoints, context, registry
from monarch_hpc.runtime.execution.cell import Cell
from monarch_hpc.runtime.execution.registry import Process
from monarch_hpc.runtime.protocol import tree, wire

_PACKAGE = os.path.join(system.PACKAGE, "")
_RUNNERS = tuple(f"{_PACKAGE}runtime/execution/{name}.py" for name in ("runner", "async_runner"))
_WRAPPERS = (f"{_PACKAGE}actor/telemetry.py", f"{_PACKAGE}runtime/execution/exporting.py")


def _is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_PACKAGE)


def _callers(frame: FrameType) -> list[FrameType]:
    """A list, since pdb would stop in a generator that is closed after `set_trace`."""
    return [one for one, _ in traceback.walk_stack(frame)][1:]


def _owner() -> Owner:
    """Return the actor that a session goes by. A thread that an actor has started knows of none."""
    if now := context.running.get():
        return now[0]
    cells = [cell for cell in [Process.main_actor, *list(registry.live.values())] if cell and cell.runner]
    if threading.current_thread().name.startswith("monarch-stream"):
        cells = [cell for cell in cells if cell.spec and cell.spec.kind.startswith("monarch_hpc.tensor.")]
    return cells[0] if cells else context.process()


class _Terminal:
    """pdb's stdin and stdout."""

    encoding = "utf-8"

    def __init__(self, owner: Owner) -> None:
        # A thread has one trace function, so concurrent endpoints of an actor can only take turns.
        self._id, self._owner = f"{NODE.address} {threading.get_ident()}", owner
        self._written: list[str] = []
        self._is_open = False
        self.controller: DebugController = debug_controller()
        self.place: SessionInfo | None = None

    def write(self, text: str) -> int:
        self._written.append(text)
        return len(text)

    def flush(self) -> None:
        """Output goes with the next request."""

    def isatty(self) -> bool:
        return False

    def _take_output(self) -> str:
        written, self._written = self._written, []
        return "".join(written)

    def readline(self) -> str:
        """Wait for the user. An actor that is being stopped goes on, as it would have without the breakpoint."""
        assert self.place
        self._is_open = True
        line = self.controller.next_line.call_one(self._id, NODE.address, self.place, self._take_output())
        while not wait_all([line], 0.2):
            if getattr(self._owner, "ending", None) or Process.exit_reason:
                return f"{RESUME}\n"
        return f"{RESUME if line.exception() else line._result()}\n"

    def report(self, is_over: bool) -> None:
        """Wait for this to arrive, so that whoever gets the endpoint's result finds the session gone."""
        if self._is_open:
            self._is_open = not is_over
            with contextlib.suppress(SupervisionError):
                self.controller.report.call_one(self._id, self._take_output(), is_over)._result()


class Session(pdb.Pdb):
    """Lasts until its endpoint ends. Outside an endpoint, it lasts until the code runs freely again."""

    def __init__(self, is_in_endpoint: bool) -> None:
        self._owner, self._is_in_endpoint = _owner(), is_in_endpoint
        self._terminal = _Terminal(self._owner)
        stream: Any = self._terminal
        super().__init__(stdin=stream, stdout=stream, nosigint=True, readrc=False)
        self._floor: FrameType | None = None  # The runtime's frame that has called the user's code.

    def pause(self, frame: FrameType) -> None:
        ours = [one for one in _callers(frame) if _is_ours(one) and one.f_code.co_filename not in _WRAPPERS]
        self._floor = ours[0] if ours else None
        self.set_trace(frame)

    def end(self, error: BaseException | None = None) -> None:
        if getattr(sys.gettrace(), "__self__", None) is self:
            sys.settrace(None)
        try:
            if isinstance(error, Exception) and not isinstance(error, bdb.BdbQuit):
                self._post_mortem(error)
        finally:
            self.clear_all_breaks()
            self._floor = self.botframe = None
            self._terminal.report(is_over=True)

    def _post_mortem(self, error: Exception) -> None:
        trace = error.__traceback__
        if not all(_is_ours(frame) for frame, _ in traceback.walk_tb(trace)):
            self._fetch_sources([frame for frame, _ in traceback.walk_tb(trace)])
            self.message(f"{tracebacks.format_exception(error)}\nPost mortem: `c` lets the error go on.")
            self.reset()
            self.interaction(None, trace)

    def _fetch_sources(self, frames: list[FrameType]) -> None:
        """Code that came by value, such as a notebook's, has its source only in the controller."""
        for name in {frame.f_code.co_filename for frame in frames}:
            if not linecache.getlines(name) and (lines := self._terminal.controller.source.call_one(name)._result()):
                linecache.cache[name] = linecache.cache[self.canonic(name)] = (0, None, lines, name)

    # What pdb calls.

    def trace_dispatch(self, frame: FrameType, event: str, arg: Any) -> Any:
        if frame is self._floor and event == "line":  # A step has left the user's code.
            sys.settrace(None)
            if not self._is_in_endpoint:
                self.end()
        elif not _is_ours(frame):
            return super().trace_dispatch(frame, event, arg)
        return self.trace_dispatch if frame is self._floor else None

    def stop_here(self, frame: FrameType) -> bool:
        """Nobody wants to step through the standard library where it works for the runtime."""
        caller: FrameType | None = frame
        while caller and str(caller.f_globals.get("__name__")).partition(".")[0] in sys.stdlib_module_names:
            caller = caller.f_back
        return not (caller and _is_ours(caller)) and super().stop_here(frame)

    def get_stack(self, f: FrameType | None, t: Any) -> tuple[list[tuple[FrameType, int]], int]:
        stack, index = super().get_stack(f, t)
        frames = [frame for frame, _ in stack]
        first = frames.index(self._floor) if self._floor in frames else 0
        kept = [at for at in range(first, len(stack)) if not _is_ours(frames[at])] or [index]
        self._fetch_sources([frames[at] for at in kept])
        return [stack[at] for at in kept], max(sum(at <= index for at in kept) - 1, 0)

    def preloop(self) -> None:
        frame, line = self.stack[self.curindex]
        name, _, view, rank = self._owner.lineage[-1]
        point, function = tree.point_in(view, rank), f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"
        name = re.sub(r"[^-_a-zA-Z0-9]", "_", name).lstrip("-") or "actor"
        self._terminal.place = SessionInfo(name, point.rank, dict(point), socket.gethostname(), function, line)
        super().preloop()

    def _cmdloop(self) -> None:
        """pdb's own would swallow `cancel(interrupt=True)`."""
        self.cmdloop()
        if self._is_in_endpoint or sys.gettrace():
            self._terminal.report(is_over=False)
        else:
            self.end()

    def precmd(self, line: str) -> str:
        if self.curframe:  # Only locals that have been read since they were last written back are written again.
            self.curframe.f_locals  # noqa: B018
        if line != RESUME:
            return super().precmd(line)
        self.clear_all_breaks()
        return "continue"

    def postcmd(self, stop: bool, line: str) -> bool:
        if sys.version_info < (3, 13) and self.curframe:  # Or `where`, `up` and `list` would undo an assignment.
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self.curframe), 0)
        return stop


def pause(frame: FrameType, header: str | None = None) -> None:
    """Stop in a frame that has called `breakpoint()`."""
    call = (context.running.get() or (None, None))[1]
    codes = [one.f_code for one in _callers(frame)]
    is_in_endpoint = any(code.co_name == "_run" and code.co_filename in _RUNNERS for code in codes)
    sys.settrace(None)
    session = breakpoints.sessions.get(id(call)) if is_in_endpoint else None
    session = session or Session(is_in_endpoint)
    if is_in_endpoint:
        breakpoints.sessions[id(call)] = session
    if header:
        session.message(header)
    session.pause(frame)


def end(cell: Cell, call: wire.Call, error: BaseException | None) -> None:
    """An endpoint has returned or raised, and its caller does not know yet."""
    session = breakpoints.sessions.pop(id(call), None)
    is_users = cell.spec and not cell.spec.internal
    try:
        if not session and isinstance(error, Exception) and config.current["post_mortem"] and is_users:
            session = Session(is_in_endpoint=True)
        if session:
            session.end(error)
    except BaseException as failure:  # The endpoint's own outcome must reach its caller.
        print(f"monarch: the debugger has failed: {tracebacks.summary(failure)}", file=sys.stderr)
