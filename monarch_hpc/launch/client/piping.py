"""The two ends of a remote command's standard input, and of its output."""

from __future__ import annotations

import asyncio
import concurrent.futures
import errno
import os
import select
import signal
import sys
import threading
from typing import Any, BinaryIO, NamedTuple

from monarch_hpc.actor import Channel, Port

_CHUNK = 1 << 20


def _read(descriptor: int) -> bytes:
    # A background job that reads its terminal is stopped. With that signal held, the read fails instead.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTTIN})
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    chunk = bytearray()
    try:
        while len(chunk) < _CHUNK and poller.poll(0 if chunk else None) and (more := os.read(descriptor, _CHUNK)):
            chunk += more
            if os.isatty(descriptor):  # A terminal gives its end only once.
                break
    except OSError as error:
        if error.errno != errno.EBADF and not os.isatty(descriptor):  # `nohup` leaves one that is only for writing.
            raise OSError(f"Cannot read the standard input: {error.strerror}.") from None
    return bytes(chunk)


async def read(descriptor: int) -> bytes:
    """Return the next bytes, or none at the end. Unlike a pool's thread, this wait holds up no exit."""
    result: concurrent.futures.Future[bytes] = concurrent.futures.Future()
    result.set_running_or_notify_cancel()

    def work() -> None:
        try:
            result.set_result(_read(descriptor))
        except OSError as error:
            result.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return await asyncio.wrap_future(result)


async def pipe() -> tuple[BinaryIO, asyncio.StreamWriter]:
    """Return a pipe's end for a child, and a writer to it."""
    loop, (source, sink) = asyncio.get_running_loop(), os.pipe()
    transport, protocol = await loop.connect_write_pipe(
        lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader()), os.fdopen(sink, "wb", 0)
    )
    return os.fdopen(source, "rb", 0), asyncio.StreamWriter(transport, protocol, None, loop)


class OutputPort(NamedTuple):
    """Where the commands on one mesh send their output."""

    port: Port[Any]
    mesh: str


class Outputs:
    """A command's two outputs, which are passed on as they come, or else kept."""

    def __init__(self, sink: OutputPort | None, rank: int) -> None:
        self._sink, self._rank, self._kept = sink, rank, (bytearray(), bytearray())

    def take(self, stream: int, data: bytes) -> None:
        if self._sink:
            self._sink.port.send((f"{self._sink.mesh} {self._rank}", stream, data))
        else:
            self._kept[stream].extend(data)

    async def drain(self, stream: int, reader: asyncio.StreamReader | None) -> None:
        while reader and (data := await reader.read(_CHUNK)):
            self.take(stream, data)

    def close(self) -> tuple[str, str]:
        """Return what was kept."""
        self.take(0, b"")
        return self._kept[0].decode(errors="replace"), self._kept[1].decode(errors="replace")


class Printer:
    """Prints commands' output. That of one goes out byte for byte, and that of several in whole lines."""

    def __init__(self, with_tags: bool) -> None:
        self._with_tags, (self._port, self._receiver) = with_tags, Channel.open()
        self._unfinished: dict[tuple[str, int], bytes] = {}

    def sink(self, mesh: str) -> OutputPort:
        return OutputPort(self._port, mesh)

    async def print_all(self, commands: int) -> None:
        left = commands
        while left:
            source, stream, data = await self._receiver.recv()
            if not data:
                left -= 1
                for stream in (0, 1):
                    self._print_lines(source, stream, b"\n" * bool(self._unfinished.get((source, stream))))
            elif commands == 1:
                _write(stream, data)
            else:
                self._print_lines(source, stream, data)

    def _print_lines(self, source: str, stream: int, data: bytes) -> None:
        *lines, rest = (self._unfinished.pop((source, stream), b"") + data).split(b"\n")
        if len(rest) > _CHUNK:
            lines.append(rest)
        else:
            self._unfinished[source, stream] = rest
        tag = f"[{source}] ".encode() * self._with_tags
        _write(stream, b"".join(tag + line + b"\n" for line in lines))


def _write(stream: int, data: bytes) -> None:
    file = (sys.stdout, sys.stderr)[stream]
    file.flush()
    file.buffer.write(data)
    file.buffer.flush()
