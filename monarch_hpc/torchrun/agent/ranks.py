"""One rank's process in one attempt."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from monarch_hpc import config
from monarch_hpc.extension import system
from monarch_hpc.extension.inspection import Thread, parse_dump, printable
from monarch_hpc.torchrun.agent import children
from monarch_hpc.torchrun.agent.children import AgentLink, Children, RankCommand
from monarch_hpc.torchrun.agent.late_import import LateImports
from monarch_hpc.torchrun.agent.output import RankOutput
from monarch_hpc.torchrun.agent.preloaders import PreloaderHandle
from monarch_hpc.torchrun.messages import RankEvent, RankSample
from monarch_hpc.torchrun.worker.link import Message

_PATIENCE, _DUMP_TIME = 0.5, 0.2


class RankProcess:
    def __init__(
        self,
        rank: int,
        local_rank: int,
        command: RankCommand,
        output: RankOutput,
        parts: tuple[Children, LateImports | None],
        tell: Callable[[RankEvent], None],
    ) -> None:
        self.rank, self.local_rank, self.command, self.output, self._tell = rank, local_rank, command, output, tell
        self._children, self._late = parts
        self.pid, self.exited = 0, asyncio.Event()
        self.is_spinning = False  # It uses NCCL, which keeps a core busy while it waits.
        self._link = AgentLink(self._on_message)
        self._parent: PreloaderHandle | None = None
        self._traceback = self._verdict = ""
        self._has_imported_late = False
        self._probe: Message = {}
        self._printed = 0
        self._sample = RankSample(rank, 0)
        self._asked, self._answered = 0, asyncio.Event()
        self._oom_kills, self._stopped_for = system.oom_kills(), 0.0

    @property
    def is_running(self) -> bool:
        return bool(self.pid) and not self.exited.is_set()

    def start(self, parent: PreloaderHandle | None, port: int) -> None:
        self._parent = parent
        try:
            if parent:
                for stream, data in zip(self.output.streams, parent.output, strict=True):
                    stream.feed(bytes(data))  # What its libraries have printed as they loaded.
                parent.fork(self._link, self.output.ends, self.command.env, steps=[], port=port)
            else:
                self._on_start(self._children.start(self.command, self._link, self.output.ends, steps=[], port=port))
        except OSError as error:
            self.refuse(error)
        self.output.started()

    def refuse(self, error: Exception) -> None:
        if not self.pid:
            self._end(f"could not be started: {error}", 127)

    def _on_start(self, pid: int) -> None:
        self.pid = pid
        self._children.on_exit(pid, self._on_exit)

    def _on_message(self, message: Message | None) -> None:
        if message is None:
            if self._parent and not self.pid:
                self._end("could not be started, because the process that had imported its libraries is gone", 1, True)
        elif "pid" in message:
            self._on_start(message["pid"])
            self._link.send(go=True)
        elif "thread" in message:
            self._probe = message
        elif "answer" in message:
            self._on_answer(message)
        elif "raised" in message:
            self._traceback = message["raised"]
            self._tell(self._event("raised an exception", 1, has_exited=False))
        elif self._parent and self._late and "late" in message:
            self._has_imported_late = True
            self._late.on_import(self.command, self.local_rank)
        elif self._parent and self._late and "variable" in message:  # noqa: SIM102
            if self._late.on_variable(self._parent, message["variable"], message["value"], self._has_imported_late):
                self.condemn(f"has set {message['variable']}, which torch had read for it already", is_ours=True)

    # Its end.

    def _event(self, what: str, status: int, has_exited: bool = True, is_ours: bool = False) -> RankEvent:
        event = RankEvent(self.rank, self.local_rank, socket.gethostname(), self.pid, what, status, has_exited, is_ours)
        if status:
            event.traceback, event.log = self._traceback, self.output.log
            event.last_lines = self.output.last_lines(self._traceback)
            event.error_file = self._error_file(event) if has_exited else ""
        return event

    def _error_file(self, event: RankEvent) -> str:
        """Return what torch's `@record` has written. Without that decorator, write it here."""
        with contextlib.suppress(OSError):
            path = Path(self.command.env["TORCHELASTIC_ERROR_FILE"])
            if self._traceback and not path.exists():
                path.write_text(event.record())
            return path.read_text(errors="replace")
        return ""

    def _end(self, what: str, status: int, is_ours: bool = False) -> None:
        if not self.exited.is_set():
            self.exited.set()
            self._tell(self._event(what, status, is_ours=is_ours))

    def _on_exit(self, code: int) -> None:
        self._link.catch_up()
        what = system.describe_exit(code)
        if code == -signal.SIGKILL and system.oom_kills() > self._oom_kills:
            what += ": out of memory"
        self._end(self._verdict or what, code if code >= 0 else 128 - code)

    def condemn(self, why: str, number: int = signal.SIGKILL, is_ours: bool = False) -> None:
        """Fail the rank. The news goes ahead of that of its peers' broken connections."""
        if self.is_running and not self._verdict:
            self._verdict = why
            self._tell(self._event(why, 128 + number, has_exited=False, is_ours=is_ours))
            self.signal(number)

    def signal(self, number: int, whole_group: bool = False) -> None:
        if self.is_running:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                (os.killpg if whole_group else os.kill)(self.pid, number)

    def abandon(self) -> None:
        """Do not start, if it has not yet."""
        self._link.catch_up()
        if not self.pid:
            self._end("was not started, because the run was ending", 128 + signal.SIGTERM)
            self._link.close()

    def close(self) -> None:
        self._link.close()
        self._link.theirs.close()
        self.output.close()

    # Looking at it.

    def is_stopped(self) -> bool:
        return self.is_running and children.status_field(self.pid, "State") == "T"

    def has_printed_as_wrapper(self) -> bool:
        """Say whether it has printed since the last call, with no Python of its own: its children do the work."""
        before, self._printed = self._printed, self.output.printed
        return self._printed > before and not (self._probe and self._link.is_open)

    def tick(self, seconds: float) -> None:
        """Time is counted, not measured, so that a suspension of the whole job does not count."""
        self._stopped_for = self._stopped_for + seconds if self.is_stopped() else 0
        if self._stopped_for > (limit := config.seconds("host_timeout")):
            self.condemn(f"was frozen by SIGSTOP for over {limit:g} s, and killed")

    def _on_answer(self, message: Message) -> None:
        self._sample.threads = [
            Thread(printable(name), [(printable(file), line, function) for file, line, function in frames])
            for name, frames in message["threads"]
        ]
        self._sample.collectives = {name: count for name, _, count in message["groups"]}
        self.is_spinning = any("ccl" in backend for _, backend, _ in message["groups"])
        self._sample.failure = None
        if (handled := message["handles"]) and not message["groups"]:
            self._sample.failure = replace(self._event("raised an exception", 1, has_exited=False), traceback=handled)
        if message["answer"] == self._asked:
            self._answered.set()

    async def sample(self, insist: bool = False, patience: float = _PATIENCE) -> RankSample:
        """Ask where it is. One that does not answer counts as being where it was, unless the caller insists."""
        trouble = ""
        if not (self._probe and self._link.is_open):
            trouble = "it has no Python that answers" if self.pid else "its libraries are loading"
        elif not self._asked or self._answered.is_set():
            self._asked += 1
            self._answered.clear()
            self._link.send(ask=self._asked, in_full=insist)
        if not trouble:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._answered.wait(), patience)
        sample, state = replace(self._sample, pid=self.pid, trouble=trouble), children.status_field(self.pid, "State")
        if not (trouble or self._answered.is_set()):
            is_stopped = state in ("T", "t")
            threads = await self._dump() if insist and not is_stopped else []
            is_old = bool(sample.threads) and not threads
            sample.trouble = ("stopped" if is_stopped else "holds the GIL") + ", and was last seen here" * is_old
            sample.threads = threads or sample.threads
        in_pdb = any(system.frames.is_reported_bdb(frame[0]) for thread in sample.threads for frame in thread.frames)
        sample.is_paused = state == "t" or in_pdb
        return sample

    async def _dump(self) -> list[Thread]:
        """Have `faulthandler` write the stacks. The signal goes to the probe's thread, and so cuts no call short."""
        with contextlib.suppress(OSError), open(f"/proc/{self.pid}/fd/{self._probe['dump']}", "rb") as file:
            file.seek(0, os.SEEK_END)
            if self._link.is_open and children.catches(self.pid, system.STACKS_SIGNAL):
                os.kill(self._probe["thread"], system.STACKS_SIGNAL)
                await asyncio.sleep(_DUMP_TIME)
                return parse_dump(file.read().decode(errors="replace"))[-1:]  # The main thread comes last.
        return []
