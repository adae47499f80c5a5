"""The deadlines that scripts set for themselves with torch's `FileTimerClient`."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import time
from collections.abc import Callable


class FileTimers:
    """Reads requests from a named pipe. `on_expiry` gets the pid, the timer's name and the signal that it asks for."""

    def __init__(self, path: str, on_expiry: Callable[[int, str, int], None]) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        os.mkfifo(path, 0o600)
        self._fd = os.open(path, os.O_RDWR | os.O_NONBLOCK)  # As a writer too, it never meets the end.
        self._on_expiry, self._unfinished = on_expiry, b""
        self._timers: dict[tuple[int, str], asyncio.TimerHandle] = {}
        asyncio.get_running_loop().add_reader(self._fd, self._read)

    def _read(self) -> None:
        *lines, self._unfinished = (self._unfinished + os.read(self._fd, 1 << 16)).split(b"\n")
        for request in map(json.loads, lines):
            key = request["pid"], request["scope_id"]
            if old := self._timers.pop(key, None):
                old.cancel()
            if request["expiration_time"] >= 0 and request["signal"] > 0:
                left, loop = request["expiration_time"] - time.time(), asyncio.get_running_loop()
                self._timers[key] = loop.call_later(left, self._on_expiry, *key, request["signal"])

    def clear(self) -> None:
        while self._timers:
            self._timers.popitem()[1].cancel()
