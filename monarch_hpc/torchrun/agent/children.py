"""The processes below an agent. It adopts their orphans, so that it finds all that an attempt has left behind."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import signal
import subprocess
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from monarch_hpc.extension import system
from monarch_hpc.torchrun.worker.link import STARTUP, Message, RankLink


class RankCommand(NamedTuple):
    """How to start one rank."""

    words: tuple[str, ...]
    env: Mapping[str, str]
    cores: frozenset[int]  # Empty for all.
    is_python: bool


class AgentLink:
    """The agent's end of a link. `on_message` gets None once, when the process has closed its end."""

    def __init__(self, on_message: Callable[[Message | None], object]) -> None:
        self._own, self.theirs = RankLink.pair()
        self.on_message, self.is_open = on_message, True
        asyncio.get_running_loop().add_reader(self._own.fd, self._on_readable)

    def send(self, fds: Sequence[int] = (), **message: object) -> None:
        if self.is_open:
            self._own.send(fds, **message)

    def _on_readable(self) -> None:
        if message := self._own.receive():
            self.on_message(message)
        else:
            self.close()

    def catch_up(self) -> None:
        while self.is_open and self._own.is_readable():
            self._on_readable()

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            asyncio.get_running_loop().remove_reader(self._own.fd)
            self._own.close()
            self.on_message(None)


class Children:
    """Make it on the main thread. They do not ignore the `heeded` signals, even if this process does."""

    def __init__(self, stdin: int, heeded: Collection[int]) -> None:
        self._stdin, self._heeded = stdin, heeded
        self._waiting: dict[int, Callable[[int], object]] = {}
        system.adopt_orphans()
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self.reap)

    def on_exit(self, pid: int, action: Callable[[int], object]) -> None:
        """The action gets the child's exit status, or minus its signal."""
        self._waiting[pid] = action

    def reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                if action := self._waiting.pop(found[0], None):
                    action(os.waitstatus_to_exitcode(found[1]))

    def start(self, command: RankCommand, link: AgentLink, streams: Sequence[int], **order: object) -> int:
        """Start a process that leads a session, and return its pid. A Python gets `order` before its script."""
        env = dict(command.env)
        if command.is_python:
            link.send((), pythonpath=env.get("PYTHONPATH"), **order)
            env.update(
                link.theirs.variable(), PYTHONPATH=os.pathsep.join(filter(None, [STARTUP, env.get("PYTHONPATH")]))
            )

        def prepare() -> None:
            system.die_with_parent()
            for number in self._heeded:
                signal.signal(number, signal.SIG_DFL)
            if command.cores:
                os.sched_setaffinity(0, command.cores)

        try:
            child = subprocess.Popen(
                command.words,
                env=env,
                stdin=self._stdin,
                stdout=streams[0],
                stderr=streams[1],
                pass_fds=[link.theirs.fd] * command.is_python,
                start_new_session=True,
                preexec_fn=prepare,
            )
        finally:
            link.theirs.close()
        child.returncode = 0  # Or `subprocess` would reap it before `reap` does.
        return child.pid


def descendants(but_for: Collection[int] = ()) -> list[psutil.Process]:
    """Return the processes below this one, without these children and all that is below them."""
    below: dict[int, list[psutil.Process]] = {}
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            below.setdefault(process.ppid(), []).append(process)
    found = [child for child in below.get(os.getpid(), []) if child.pid not in but_for]
    for process in found:
        found += below.pop(process.pid, [])
    return found


def status_field(pid: int, name: str) -> str:
    """Return the first word of a line in the kernel's record of a process or a thread; nothing if that is gone."""
    with contextlib.suppress(OSError, IndexError):
        return re.findall(rf"(?m)^{name}:\s*(\w+)", Path(f"/proc/{pid}/status").read_text(errors="replace"))[0]
    return ""


def catches(pid: int, number: int) -> bool:
    return bool(int(status_field(pid, "SigCgt") or "0", 16) >> (number - 1) & 1)
