"""Where the ranks' output goes: into their logs, and in whole lines to the controller."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import string
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import BinaryIO

from monarch_hpc.extension.encoding import Redraws
from monarch_hpc.torchrun.agent.pipes import OutputPipe
from monarch_hpc.torchrun.messages import AttemptOrder, OutputChunk, RunSetup

_BACKLOG = 1 << 20  # With more on its way to the console or to the disk, `print` waits.
_LONGEST_LINE = 1 << 22
_TAIL_BYTES, _TAIL_LINES = 1 << 15, 10
# How long an unfinished line waits for its end. It may be a prompt or a progress bar, or else the echo of a key.
_HOLD, _HOLD_IF_WATCHED, _HOLD_IF_BEGUN = 10, 0.25, 0.02
_LONGEST_QUOTE = 1000
_DECORATION = re.compile(r"^\[rank\d+\]:|\x1b\[[0-9;]*m")  # What torch and Python add to a traceback as they print it.
_DISK_PATIENCE = 10
_NAMES = {1: "stdout", 2: "stderr"}


class AttemptOutput:
    """That of one node's ranks. Only a thread of its own touches files, since a shared file system may stall."""

    def __init__(self, setup: RunSetup, order: AttemptOrder, log_dir: str, private: str) -> None:
        self.setup, self.order, self._loop = setup, order, asyncio.get_running_loop()
        self.folder = log_dir and os.path.join(log_dir, f"attempt_{order.number}")  # Torchrun's.
        self.logs = setup.logs and os.path.join(setup.logs, f"attempt{order.number}-{setup.token}")  # The store's.
        self._private = private
        self.pipes: list[OutputPipe] = []
        self._chunks: list[OutputChunk] = []
        self._has_news, self._is_over = asyncio.Event(), False
        self._unsent = self._unwritten = 0
        self.is_paused = False
        self._disk = ThreadPoolExecutor(1)
        self._files: dict[str, BinaryIO | None] = {}  # None for those that cannot be written.

    def error_file(self, local_rank: int) -> str:
        if self.setup.launcher.options.log_dir == os.devnull:
            return ""
        folder = self.folder or os.path.join(self._private, f"attempt_{self.order.number}")
        return os.path.join(folder, str(local_rank), "error.json")

    def file(self, local_rank: int, stream: int) -> str:
        """Return where `--redirects` or `--tee` sends a stream, if either does."""
        options = self.setup.launcher.options
        is_filed = self.folder and (options.tee.has(local_rank, stream) or options.redirects.has(local_rank, stream))
        return os.path.join(self.folder, str(local_rank), f"{_NAMES[stream]}.log") if is_filed else ""

    def send(self, chunk: OutputChunk) -> None:
        self._chunks.append(chunk)
        self._unsent += len(chunk.data)
        self._has_news.set()
        self._pace()

    async def take(self) -> list[OutputChunk]:
        """Wait for output. There is none once the attempt is over."""
        if not self._is_over:
            await self._has_news.wait()
        self._has_news.clear()
        chunks, self._chunks, self._unsent = self._chunks, [], 0
        self._pace()
        return chunks

    @property
    def waits_for_reader(self) -> bool:
        return self._unsent > _BACKLOG

    def _pace(self) -> None:
        if self.is_paused != (self.waits_for_reader or self._unwritten > _BACKLOG):
            self.is_paused = not self.is_paused
            for pipe in self.pipes:
                pipe.pause() if self.is_paused else pipe.resume()

    def write(self, path: str, data: bytes) -> None:
        self._unwritten += len(data)
        written = self._loop.run_in_executor(self._disk, self._write, path, data)
        written.add_done_callback(lambda _: self._on_written(len(data), written.result()))
        self._pace()

    def _write(self, path: str, data: bytes) -> str:
        try:
            if path not in self._files:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                self._files[path] = open(path, "ab", buffering=0)  # noqa: SIM115
            if file := self._files[path]:
                file.write(data)
        except OSError as error:
            self._files[path] = None
            return f"monarch: cannot write {path}: {error.strerror}. The run goes on without that file.\n"
        return ""

    def _on_written(self, size: int, warning: str) -> None:
        self._unwritten -= size
        if warning:
            self.send(OutputChunk(-1, 2, os.fsencode(warning)))
        self._pace()

    def _close_files(self) -> None:
        for file in filter(None, self._files.values()):
            with contextlib.suppress(OSError):
                file.close()

    async def close(self) -> None:
        await asyncio.wait([self._loop.run_in_executor(self._disk, self._close_files)], timeout=_DISK_PATIENCE)
        self._disk.shutdown(wait=False)
        self._is_over = True
        self._has_news.set()


class RankOutput:
    """The rank writes to `ends`."""

    def __init__(self, output: AttemptOutput, local_rank: int, template: str) -> None:
        self._output, self._tail = output, b""
        rank, role = output.order.ranks.first + local_rank, output.setup.launcher.options.role
        self.log = output.logs and os.path.join(output.logs, f"{rank}.log")
        prefix = string.Template(template or "[${role_name}${local_rank}]:")
        text = os.fsencode(prefix.safe_substitute(role_name=role, rank=rank, local_rank=local_rank))
        stream = partial(_RankStream, output, local_rank, prefix=text, keep=self._keep)
        if output.setup.console.is_merged and not any(output.file(local_rank, number) for number in _NAMES):
            self.streams = [one := stream(1), one]  # Only one pipe keeps the order between the two.
            self.ends = [one.pipe.end, os.dup(one.pipe.end)]
        else:
            self.streams = list(map(stream, _NAMES))
            self.ends = [one.pipe.end for one in self.streams]

    @property
    def printed(self) -> int:
        """Its bytes so far."""
        return sum(stream.printed for stream in set(self.streams))

    def _keep(self, data: bytes) -> None:
        self._tail = (self._tail + data)[-_TAIL_BYTES:]
        if self.log and data:
            self._output.write(self.log, data)

    def started(self) -> None:
        while self.ends:
            os.close(self.ends.pop())

    def last_lines(self, traceback: str) -> list[str]:
        """Return the end of its output but for this traceback, and after it all of a crash's stack."""
        for stream in self.streams:
            stream.pipe.drain()
        known = {"", *map(str.strip, traceback.splitlines())}
        lines = [line.rstrip("\r").rpartition("\r")[2] for line in self._tail.decode(errors="replace").split("\n")]
        lines = [
            line[:_LONGEST_QUOTE]
            for line in lines
            if _DECORATION.sub("", line).strip() not in known and not line.startswith("Extension modules: ")
        ]
        crashes = [index for index, line in enumerate(lines) if line.startswith("Fatal Python error")]
        return lines[max((crashes[-1] if crashes else len(lines)) - _TAIL_LINES, 0) :]

    def close(self) -> None:
        self.started()
        for stream in self.streams:
            stream.close()


class _RankStream:
    def __init__(
        self, output: AttemptOutput, local_rank: int, stream: int, prefix: bytes, keep: Callable[[bytes], None]
    ) -> None:
        options, self._output, self._keep = output.setup.launcher.options, output, keep
        self._file = output.file(local_rank, stream)
        is_teed = bool(self._file) and options.tee.has(local_rank, stream)
        is_filtered = bool(options.local_ranks_filter) and local_rank not in options.local_ranks_filter
        self._is_shown = (is_teed or not self._file) and not is_filtered
        self._prefix = prefix if is_teed else b""
        self._filters = [os.fsencode(text) for text in options.duplicate_filters[stream - 1] if is_teed]
        self._filtered = os.path.join(output.folder, f"filtered_{_NAMES[stream]}.log")
        self._chunk = partial(OutputChunk, output.order.ranks.first + local_rank, stream)
        size = output.setup.console.sizes[stream - 1]
        self._is_watched = bool(size) or output.setup.console.is_attended
        self._held, self._is_at_start, self._redraws = bytearray(), True, Redraws()
        self._timer: asyncio.TimerHandle | None = None
        self.printed = 0
        self.pipe = OutputPipe(self.feed, size if self._is_shown and not self._file else None)
        output.pipes.append(self.pipe)
        if self._file:
            output.write(self._file, b"")
        if self._filters and self._is_shown:
            output.write(self._filtered, b"")

    def feed(self, data: bytes) -> None:
        self.printed += len(data)
        self._keep(self._redraws.feed(data))
        if self._file:
            self._output.write(self._file, data)
        if self._is_shown:
            end = data.rfind(b"\n") + 1
            self._held += data[:end]
            if end or len(self._held) > _LONGEST_LINE:
                self._release()
            self._held += data[end:]
            if self._held and not self._timer:
                self._wait_for_end()

    def _wait_for_end(self) -> None:
        is_urgent = self._is_watched or b"\r" in self._held
        hold = _HOLD if not is_urgent else _HOLD_IF_WATCHED if self._is_at_start else _HOLD_IF_BEGUN
        self._timer = asyncio.get_running_loop().call_later(hold, self._on_timer)

    def _on_timer(self) -> None:
        if self._output.is_paused:  # The rest of the line may be in the pipe.
            return self._wait_for_end()
        timer = self._timer
        self.pipe.drain()
        if self._timer is timer:
            self._release()

    def _release(self) -> None:
        if self._timer:
            self._timer.cancel()
        data, self._held, self._timer = bytes(self._held), bytearray(), None
        if data and self._prefix:
            first, *others = re.findall(b"[^\n]*\n|[^\n]+", data)
            lines = [self._prefix * self._is_at_start + first, *(self._prefix + line for line in others)]
            if found := [
                line for line in lines if any(text in line.removeprefix(self._prefix) for text in self._filters)
            ]:
                self._output.write(self._filtered, b"".join(found))
            data = b"".join(lines)
        if data:
            self._is_at_start = data.endswith(b"\n")
            self._output.send(self._chunk(data))

    def close(self) -> None:
        self.pipe.drain()
        self.pipe.close()
        self._keep(self._redraws.release())
        self._release()
