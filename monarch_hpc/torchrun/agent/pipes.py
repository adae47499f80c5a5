"""What a process writes to its standard output or error, read without blocking."""

from __future__ import annotations

import asyncio
import fcntl
import os
import struct
import termios
from collections.abc import Callable

_CHUNK = 1 << 16


class OutputPipe:
    """The process writes to `end`. With a size, that is a terminal of so many columns and lines."""

    def __init__(self, on_data: Callable[[bytes], object], size: tuple[int, int] | None = None) -> None:
        self._on_data, self._loop, self.is_open = on_data, asyncio.get_running_loop(), True
        self._fd, self.end = os.openpty() if size else os.pipe()
        if size:
            fcntl.ioctl(self.end, termios.TIOCSWINSZ, struct.pack("4H", size[1], size[0], 0, 0))
            modes = termios.tcgetattr(self.end)
            modes[1] &= ~termios.OPOST  # The real terminal adds the carriage returns.
            termios.tcsetattr(self.end, termios.TCSANOW, modes)
        os.set_blocking(self._fd, False)
        self.resume()

    def resume(self) -> None:
        if self.is_open:
            self._loop.add_reader(self._fd, self._read)

    def pause(self) -> None:
        if self.is_open:
            self._loop.remove_reader(self._fd)

    def _read(self) -> bool:
        try:
            data = os.read(self._fd, _CHUNK)
        except BlockingIOError:
            return False
        except OSError:  # That is how a terminal ends.
            data = b""
        if data:
            self._on_data(data)
        else:
            self.close()
        return bool(data)

    def drain(self) -> None:
        """Read what is there now, even if a process goes on writing."""
        for _ in range(64):
            if not (self.is_open and self._read()):
                return

    def close(self) -> None:
        if self.is_open:
            self.pause()
            self.is_open = False
            os.close(self._fd)
