"""What a worker is doing, kept where its agent can see it even if the worker holds the GIL or has died.

A slate has three files, which the agent owns. The *header* says which task runs, and since when. The *log* has the
outcomes of the batch so far. The pipe has one *token* for each task that has not begun. Reading a token is atomic, so
either the worker runs a task or the agent takes it back.
"""

from __future__ import annotations

import contextlib
import io
import mmap
import os
import pickle
import struct
import time
from typing import Any, NamedTuple

from monarch_hpc.extension import system

_HEADER = struct.Struct("qqdq?qd")
_TASK, _TASK_AT = struct.Struct("qd"), _HEADER.size - 16
_VERDICT_AT, _SIZE = _HEADER.size, mmap.PAGESIZE


class Header(NamedTuple):
    pid: int
    batch: int
    seconds: float  # The limits of each task, or 0.
    mem: int
    is_command: bool
    task: int  # Its place in the batch.
    since: float  # 0 while there is no task, or no limit.


class Slate:
    def __init__(self, paths: tuple[str, ...] | None = None) -> None:
        """Make a slate, or open the one that has these `paths`."""
        if paths:
            self._fds = [os.open(path, os.O_RDWR | os.O_APPEND | os.O_NONBLOCK) for path in paths]
        else:
            reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            os.close(writer)
            self._fds = [system.memory_file("slate"), system.memory_file("outcomes"), reader]
            os.ftruncate(self._fds[0], _SIZE)
        header, self._log, self._tokens = self._fds
        self._memory, self._has_logged = mmap.mmap(header, _SIZE), False

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(f"/proc/{os.getpid()}/fd/{fd}" for fd in self._fds)

    def close(self) -> None:
        self._memory.close()
        for fd in self._fds:
            os.close(fd)

    def take_tokens(self, most: int = 1 << 16) -> int:
        try:
            return len(os.read(self._tokens, most))
        except BlockingIOError:
            return 0

    # The worker's side.

    def begin_batch(self, pid: int, batch: int, size: int, seconds: float, mem: int, is_command: bool) -> None:
        """The first task needs no token."""
        if self._has_logged:
            os.ftruncate(self._log, 0)
        self._has_logged = size > 1
        if size > 1:
            os.write(self._tokens, bytes(size - 1))
        self._memory[: _HEADER.size] = _HEADER.pack(pid, batch, seconds, mem, is_command, 0, 0)

    def note_task(self, index: int, is_running: bool) -> None:
        self._memory[_TASK_AT:_VERDICT_AT] = _TASK.pack(index, time.monotonic() * is_running)

    def log(self, outcome: Any) -> None:
        os.write(self._log, pickle.dumps(outcome, 5))

    # The agent's side.

    def header(self) -> Header:
        return Header(*_HEADER.unpack(self._memory[: _HEADER.size]))

    def logged(self) -> bytes:
        return os.pread(self._log, os.fstat(self._log).st_size, 0)

    def condemn(self, header: Header, why: str) -> None:
        text = f"{header.batch} {header.task} {why}\0".encode()
        self._memory[_VERDICT_AT : _VERDICT_AT + len(text)] = text

    def verdict(self) -> tuple[int, int, str] | None:
        """Return the batch and the task that the agent has ended, and why."""
        if not self._memory[_VERDICT_AT]:
            return None
        batch, task, why = self._memory[_VERDICT_AT:].partition(b"\0")[0].decode().split(" ", 2)
        return int(batch), int(task), why


def outcomes_in(log: bytes) -> list[Any]:
    """Return the outcomes of a log. The worker may have been writing the last."""
    file, outcomes = io.BytesIO(log), []
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            outcomes.append(pickle.load(file))
    return outcomes
