"""Thins out progress bars, which draw one line again and again."""

from __future__ import annotations

_UP_AND_DOWN = b"\x1b[A\n"  # Between two draws of an inner bar.
_LONGEST = 1 << 16


def _latest(line: bytes) -> bytes:
    return line[max(line.rstrip(b"\r").rfind(b"\r"), 0) :]


class Redraws:
    """Passes lines on as a terminal would show them. An unfinished one that was redrawn waits for `release`."""

    def __init__(self) -> None:
        self.held = b""

    def feed(self, data: bytes) -> bytes:
        if not self.held and b"\r" not in data:
            return data
        text = self.held + data
        while _UP_AND_DOWN in text:
            text = text.replace(_UP_AND_DOWN, b"")
        *lines, last = map(_latest, text.split(b"\n"))
        self.held = last if b"\r" in last and len(last) < _LONGEST else b""
        return b"\n".join([*lines, b"" if self.held else last])

    def release(self) -> bytes:
        held, self.held = self.held, b""
        return held
