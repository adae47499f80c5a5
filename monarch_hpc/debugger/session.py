"""pdb in a proc, with the controller for its terminal."""

from __future__ import annotations

import bdb
import contextlib
import ctypes
import linecache
import pdb
import re
import socket
import sys
import threading
import traceback
from types import FrameType
from typing import Any

from monarch_hpc.debugger.controller import DebugController, debug_controller
from monarch_hpc.debugger.prompt import RESUME
from monarch_hpc.debugger.session_table import SessionInfo
from monarch_hpc.errors import SupervisionError
from monarch_hpc.extension import process, running
from monarch_hpc.extension.encoding import format_exception, summary
from monarch_hpc.extension.futures import wait, wait_all
from monarch_hpc.extension.system import frames


def _is_ours(frame: FrameType) -> bool:
    return frames.is_ours(frame.f_code.co_filename)


def _callers(frame: FrameType) -> list[FrameType]:
    """A list, since pdb would stop in a generator that is closed after `set_trace`."""
    return [one for one, _ in traceback.walk_stack(frame)][1:]


class _Terminal:
    """pdb's stdin and stdout."""

    encoding = "utf-8"

    def __init__(self, actor: running.RunningActor) -> None:
        # A thread has one trace function, so concurrent endpoints of an actor can only take turns.
        self._id, self._actor = f"{process.address()} {threading.get_ident()}", actor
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
        line = self.controller.next_line.call_one(self._id, process.address(), self.place, self._take_output())
        while not wait_all([line], 0.2):
            if running.is_stopping(self._actor):
                return f"{RESUME}\n"
        return f"{RESUME if line.exception() else wait(line)}\n"

    def report(self, is_over: bool) -> None:
        """Wait for this to arrive, so that whoever gets the endpoint's result finds the session gone."""
        if self._is_open:
            self._is_open = not is_over
            with contextlib.suppress(SupervisionError):
                wait(self.controller.report.call_one(self._id, self._take_output(), is_over))


class Session(pdb.Pdb):
    """Lasts until its endpoint ends. Outside an endpoint, it lasts until the code runs freely again."""

    def __init__(self, is_in_endpoint: bool) -> None:
        self._actor, self._is_in_endpoint = running.nearest_actor(), is_in_endpoint
        self._terminal = _Terminal(self._actor)
        stream: Any = self._terminal
        super().__init__(stdin=stream, stdout=stream, nosigint=True, readrc=False)
        self._entry_frame: FrameType | None = None  # The runtime's frame that has called the user's code.

    def pause(self, frame: FrameType) -> None:
        ours = [one for one in _callers(frame) if _is_ours(one) and not frames.is_wrapper(one.f_code.co_filename)]
        self._entry_frame = ours[0] if ours else None
        self.set_trace(frame)

    def end(self, error: BaseException | None = None) -> None:
        if getattr(sys.gettrace(), "__self__", None) is self:
            sys.settrace(None)
        try:
            if isinstance(error, Exception) and not isinstance(error, bdb.BdbQuit):
                self._post_mortem(error)
        finally:
            self.clear_all_breaks()
            self._entry_frame = self.botframe = None
            self._terminal.report(is_over=True)

    def _post_mortem(self, error: Exception) -> None:
        trace = error.__traceback__
        if not all(_is_ours(frame) for frame, _ in traceback.walk_tb(trace)):
            self._fetch_sources([frame for frame, _ in traceback.walk_tb(trace)])
            self.message(f"{format_exception(error)}\nPost mortem: `c` lets the error go on.")
            self.reset()
            self.interaction(None, trace)

    def _fetch_sources(self, stack: list[FrameType]) -> None:
        """Code that came by value, such as a notebook's, has its source only in the controller."""
        for name in {frame.f_code.co_filename for frame in stack}:
            if not linecache.getlines(name) and (lines := wait(self._terminal.controller.source.call_one(name))):
                linecache.cache[name] = linecache.cache[self.canonic(name)] = (0, None, lines, name)

    # What pdb calls.

    def trace_dispatch(self, frame: FrameType, event: str, arg: Any) -> Any:
        if frame is self._entry_frame and event == "line":  # A step has left the user's code.
            sys.settrace(None)
            if not self._is_in_endpoint:
                self.end()
        elif not _is_ours(frame):
            return super().trace_dispatch(frame, event, arg)
        return self.trace_dispatch if frame is self._entry_frame else None

    def stop_here(self, frame: FrameType) -> bool:
        """Nobody wants to step through the standard library where it works for the runtime."""
        caller: FrameType | None = frame
        while caller and frames.is_in_stdlib(caller):
            caller = caller.f_back
        return not (caller and _is_ours(caller)) and super().stop_here(frame)

    def get_stack(self, f: FrameType | None, t: Any) -> tuple[list[tuple[FrameType, int]], int]:
        stack, index = super().get_stack(f, t)
        every = [frame for frame, _ in stack]
        first = every.index(self._entry_frame) if self._entry_frame in every else 0
        kept = [at for at in range(first, len(stack)) if not _is_ours(every[at])] or [index]
        self._fetch_sources([every[at] for at in kept])
        return [stack[at] for at in kept], max(sum(at <= index for at in kept) - 1, 0)

    def preloop(self) -> None:
        frame, line = self.stack[self.curindex]
        identity = running.identity_of(self._actor)
        point, function = identity.rank, f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"
        name = re.sub(r"[^-_a-zA-Z0-9]", "_", identity.name).lstrip("-") or "actor"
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
    sys.settrace(None)
    if running.is_in_endpoint(_callers(frame)):
        session = running.debug_session(lambda: Session(is_in_endpoint=True))
    else:
        session = Session(is_in_endpoint=False)
    if header:
        session.message(header)
    session.pause(frame)


def end(session: Session | None, error: BaseException | None) -> None:
    """An endpoint has returned or raised, and its caller does not know yet. With no session, this is a post mortem."""
    try:
        (session or Session(is_in_endpoint=True)).end(error)
    except BaseException as failure:  # The endpoint's own outcome must reach its caller.
        print(f"monarch: the debugger has failed: {summary(failure)}", file=sys.stderr)
