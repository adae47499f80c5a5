"""The ranks' output and our own messages on the controller's standard output and error."""

from __future__ import annotations

import asyncio
import contextlib
import os
import queue
import select
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future

from monarch_hpc.torchrun.messages import ConsoleFacts, OutputChunk

_PIECE = 1 << 16
_PATIENCE = 2  # The seconds for which a run that a signal has ended waits for a reader that takes nothing.


def facts() -> ConsoleFacts:
    sizes = tuple((*os.get_terminal_size(fd),) if os.isatty(fd) else None for fd in (1, 2))
    return ConsoleFacts(sizes, os.path.sameopenfile(1, 2), os.isatty(0))


class RankConsole:
    """A thread writes, so that a slow reader holds up only the output. Unlike an executor's, it holds up no exit."""

    def __init__(self, on_broken_pipe: Callable[[], None], is_ending: Callable[[], object]) -> None:
        self._on_broken_pipe, self._is_ending, self._loop = on_broken_pipe, is_ending, asyncio.get_running_loop()
        self._is_merged = facts().is_merged
        self._unfinished: dict[int, OutputChunk] = {}  # The line that is open in each destination.
        self._written, self._stuck_at = 0, -1
        self._queue = queue.SimpleQueue[tuple[Iterable[OutputChunk], Future[None]]]()
        threading.Thread(target=self._serve, name="monarch-console", daemon=True).start()

    async def show(self, chunks: Iterable[OutputChunk]) -> None:
        """Return once these are written, and all before them."""
        self._queue.put((chunks, done := Future[None]()))
        shown = asyncio.wrap_future(done)
        while not shown.done() and (before := self._written) != self._stuck_at:
            await asyncio.wait([shown], timeout=_PATIENCE)
            if not shown.done() and self._is_ending():
                self._stuck_at = before

    def say(self, text: str) -> None:
        self._queue.put(([OutputChunk(-1, 2, f"monarch: {text}\n".encode(errors="backslashreplace"))], Future()))

    def _serve(self) -> None:
        while True:
            chunks, done = self._queue.get()
            for chunk in chunks:
                try:
                    self._write(chunk.stream, self._separator(chunk) + chunk.data)
                except BrokenPipeError:
                    with contextlib.suppress(RuntimeError):  # The run is over.
                        self._loop.call_soon_threadsafe(self._on_broken_pipe)
                except OSError:  # A full disk, or a terminal that has hung up, must not end the training.
                    continue
            done.set_result(None)

    def _separator(self, new: OutputChunk) -> bytes:
        """End another's open line. Progress bars draw over each other, as with torchrun, and do not fill the screen."""
        place = 1 if self._is_merged else new.stream
        old = self._unfinished.pop(place, None)
        if line := new.data.rpartition(b"\n")[2]:
            self._unfinished[place] = new._replace(data=line)
        if not old or old[:2] == new[:2]:
            return b""
        are_bars = b"\r" in old.data and b"\r" in new.data.partition(b"\n")[0]
        return b"" if are_bars and (old.data.endswith(b"\r") or new.data.startswith(b"\r")) else b"\n"

    def _write(self, fd: int, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(fd, rest[:_PIECE]) :]
                self._written += 1
            except BlockingIOError:
                select.select([], [fd], [])
