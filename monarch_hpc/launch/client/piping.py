"""The two ends of a remote command's standard input."""

from __future__ import annotations

import asyncio
import concurrent.futures
import errno
import os
import select
import signal
import threading
from typing import BinaryIO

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
