"""A host's spool: a pipe in which its processes leave small frames for the daemon.

A write is whole or nothing, wakes nobody unless the daemon is watching, and outlives its writer.
"""

from __future__ import annotations

import fcntl
import os
import select
from collections.abc import Iterator

_HEAD = 2
FRAME_BYTES = select.PIPE_BUF - _HEAD


class Spool:
    """Either end. Each opens both ways, so that a writer gets no SIGPIPE and the reader no end of file."""

    def __init__(self, folder: str, create: bool = False) -> None:
        path = f"{folder}/spool"
        if create:
            os.mkfifo(path, 0o600)
        self.fd = os.open(path, os.O_RDWR | os.O_NONBLOCK)

    def write(self, frame: bytes) -> bool:
        """Say whether there was room."""
        try:
            return len(frame) <= FRAME_BYTES and os.write(self.fd, len(frame).to_bytes(_HEAD, "big") + frame) > 0
        except BlockingIOError:
            return False

    def read(self) -> Iterator[bytes]:
        try:
            data, end = os.read(self.fd, fcntl.fcntl(self.fd, fcntl.F_GETPIPE_SZ)), 0
        except BlockingIOError:
            return
        while (start := end + _HEAD) <= len(data):
            end = start + int.from_bytes(data[end:start], "big")
            yield data[start:end]

    def close(self) -> None:
        os.close(self.fd)
