"""A daemon's capture of what procs print: into a file per rank, and on to their controller."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import BinaryIO

from monarch_hpc.runtime.base.redraws import Redraws
from monarch_hpc.runtime.daemon.disk import Disk
from monarch_hpc.runtime.protocol import wire
from monarch_hpc.runtime.sockets.loop import Loop

_READ = 1 << 16
_REST = 0.002  # Between short reads. Lines gather meanwhile, and their writer has nobody to wake.
_WINDOW = 1 << 18
_TAIL_BYTES, _TAIL_LINES = 8192, 20
_BAR_PERIOD = 10  # Seconds between two draws of a progress bar in the file.


class Forwarder:
    """Sends output to controllers. While one lags, or the disk, pipes are left unread, and `print` waits as usual."""

    def __init__(self, loop: Loop, post: Callable[[str, wire.Message], None]) -> None:
        self.loop, self.disk, self._post = loop, Disk(loop), post
        self._unprinted: Counter[str] = Counter()
        self._paused: dict[str, list[Callable[[], None]]] = {}

    def forward(self, controller: str, output: wire.Output) -> None:
        self._unprinted[controller] += len(output.data)
        self._post(controller, output)

    def lags(self, controller: str, resume: Callable[[], None]) -> bool:
        if self._unprinted[controller] < _WINDOW:
            return self.disk.lags(resume)
        self._paused.setdefault(controller, []).append(resume)
        return True

    def on_printed(self, printed: wire.Printed) -> None:
        self._unprinted -= Counter({printed.controller: printed.size})
        for resume in self._paused.pop(printed.controller, []):
            resume()


class Capture:
    """The two pipes of one proc. `ends` are for the proc to write to."""

    def __init__(self, forwarder: Forwarder, launch: wire.Launch, log_dir: str) -> None:
        spawn = launch.spawn
        self._forwarder, self._controller = forwarder, spawn.controller
        self._output = partial(wire.Output, launch.host, spawn.group.id, spawn.name, launch.rank)
        folder = re.sub(r"[^\w.-]", "_", spawn.name)[:100] + "-" + spawn.group.id
        self.path = os.path.join(log_dir, folder, f"{launch.rank}.log")
        self._file: BinaryIO | None = None
        self._file_failed = False
        self._tail = b""
        self._redraws = {1: Redraws(), 2: Redraws()}
        self._bars_due = self._is_flooding = False
        self._latest, self._read_at = 1, 0.0  # The stream that was last readable, and when.
        self._pipes: dict[int, int] = {}
        self.ends = []
        for stream in (1, 2):
            self._pipes[stream], end = os.pipe()
            self.ends.append(end)
            os.set_blocking(self._pipes[stream], False)
            self._listen(stream)

    def _listen(self, stream: int) -> None:
        if stream in self._pipes:
            self._forwarder.loop.add_reader(self._pipes[stream], lambda: self._on_readable(stream))

    def _on_readable(self, stream: int) -> None:
        loop, listen = self._forwarder.loop, partial(self._listen, stream)
        if self._forwarder.lags(self._controller, listen):
            loop.remove_reader(self._pipes[stream])
            return
        if self._is_flooding and self._latest != stream and self._latest in self._pipes:
            self._read(self._latest)  # It may have rested, with lines that were printed before these.
        now = time.monotonic()
        self._is_flooding, self._latest, self._read_at = now < self._read_at + 2 * _REST, stream, now
        if 0 < self._read(stream) < _READ // 2 and self._is_flooding:
            loop.remove_reader(self._pipes[stream])
            loop.later(_REST, listen)

    def _read(self, stream: int) -> int:
        """Return the number of bytes."""
        try:
            data = os.read(self._pipes[stream], _READ)
        except BlockingIOError:
            return 0
        if not data:
            self._close(stream)
            return 0
        self._tail = (self._tail + data)[-_TAIL_BYTES:]
        self._save(self._redraws[stream].feed(data).replace(b"\n\r", b"\n").removeprefix(b"\r"))
        if self._redraws[stream].held and not self._bars_due:
            self._bars_due = True
            self._forwarder.loop.later(_BAR_PERIOD, self._save_bars)
        self._forwarder.forward(self._controller, self._output(stream, data))
        return len(data)

    def _save_bars(self) -> None:
        self._bars_due = False
        for redraws in self._redraws.values():
            if bar := redraws.release().strip(b"\r"):
                self._save(bar + b"\n")

    def _save(self, data: bytes) -> None:
        self._forwarder.disk.submit(partial(self._write, data), len(data))

    def _write(self, data: bytes) -> None:
        try:
            if self._file is None:
                os.makedirs(os.path.dirname(self.path), mode=0o700, exist_ok=True)
                self._file = open(self.path, "ab", buffering=0)  # noqa: SIM115
            self._file.write(data)
        except OSError as error:
            if not self._file_failed:
                self._file_failed = True
                warning = f"monarch: cannot write {self.path}: {error.strerror}. Output still reaches the controller.\n"
                output = self._output(2, warning.encode(errors="replace"))
                self._forwarder.loop.soon(partial(self._forwarder.forward, self._controller, output))
                with contextlib.suppress(OSError):
                    sys.stderr.write(warning)

    def _close(self, stream: int) -> None:
        self._forwarder.loop.remove_reader(self._pipes[stream])
        os.close(self._pipes.pop(stream))
        if self._tail:
            self._forwarder.forward(self._controller, self._output(stream, b""))

    def drain(self) -> None:
        """Forward all that the pipes hold now."""
        for stream in list(self._pipes):
            self._read(stream)

    def close(self) -> None:
        self.drain()
        for stream in list(self._pipes):
            self._close(stream)
        self._save_bars()
        if self._tail:
            self._forwarder.disk.submit(lambda: self._file and self._file.close())

    def last_lines(self, count: int) -> list[str]:
        """Return the end of the output, and after it all of a crash's stack."""
        text = self._tail.decode(errors="replace")
        lines = [line.rstrip("\r").rpartition("\r")[2] for line in text.strip("\n").split("\n") if line]
        crash = [i for i, line in enumerate(lines) if line.startswith("Fatal Python error")]
        end = crash[-1] if crash else len(lines)
        return lines[max(end - (count or _TAIL_LINES), 0) :]
