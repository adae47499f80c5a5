"""The ranks' output and our own messages on the controller's standard output and error."""

from __future__ import annotations

import asyncio
import contextlib
import os
import select
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from monarch_hpc.torchrun.messages import OutputChunk


def terminals() -> tuple[tuple[int, int] | None, ...]:
    return tuple((*os.get_terminal_size(fd),) if os.isatty(fd) else None for fd in (1, 2))


def _destination(fd: int) -> object:
    with contextlib.suppress(OSError):
        return os.fstat(fd)[1:3]
    return fd


class RankConsole:
    """A thread writes, so that a slow reader holds up only the output."""

    def __init__(self, on_broken_pipe: Callable[[], None]) -> None:
        self._on_broken_pipe, self._writer = on_broken_pipe, ThreadPoolExecutor(1)
        self._destinations = {fd: _destination(fd) for fd in (1, 2)}
        self._unfinished: dict[object, tuple[int, int]] = {}  # Whose line is open in each destination.

    def show(self, chunks: Iterable[OutputChunk]) -> asyncio.Future[None]:
        loop = asyncio.get_running_loop()
        return loop.run_in_executor(self._writer, self._write_all, chunks, loop)

    def say(self, text: str) -> None:
        self.show([OutputChunk(-1, 2, f"monarch: {text}\n".encode(errors="backslashreplace"))])

    def _write_all(self, chunks: Iterable[OutputChunk], loop: asyncio.AbstractEventLoop) -> None:
        for rank, fd, data in chunks:
            place = self._destinations[fd]
            is_cut_in = self._unfinished.pop(place, (rank, fd)) != (rank, fd)
            if not data.endswith(b"\n"):
                self._unfinished[place] = rank, fd
            try:
                _write(fd, b"\n" * is_cut_in + data)
            except BrokenPipeError:
                loop.call_soon_threadsafe(self._on_broken_pipe)
            except OSError:  # A full disk, or a terminal that has hung up, must not end the training.
                continue


def _write(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:
            select.select([], [fd], [])
