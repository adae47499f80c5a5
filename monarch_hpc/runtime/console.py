"""Procs' output as the controller shows it. Remote lines are tagged with their rank; local ones are as printed."""

from __future__ import annotations

import codecs
import contextlib
import sys
from typing import TextIO

from monarch_hpc.runtime import wire
from monarch_hpc.runtime.node import NODE, handles

_HOLD = 1.0  # How long an unfinished line waits for its end.
_LONGEST_LINE = 1 << 16

_streams: dict[str, tuple[TextIO, TextIO]] = {}


def remember_streams(group: str) -> None:
    """Have a group's procs write to this process's streams as they are now."""
    _streams[group] = (sys.stdout, sys.stderr)


def forget_streams(group: str) -> None:
    _streams.pop(group, None)


class _Source:
    """One stream of one proc."""

    def __init__(self, output: wire.Output) -> None:
        self._group, self._index = output.group, output.stream - 1
        self._tag = "" if output.host == NODE.host else f"[{output.name} {output.rank}] "
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._held = ""
        self._flush_due = False

    def take(self, data: bytes) -> None:
        text = self._decode(data, final=not data)
        if not self._tag:
            return self._write(text)
        *lines, self._held = (self._held + text).split("\n")
        self._show(lines)
        if not data or len(self._held) > _LONGEST_LINE:
            self._flush()
        elif self._held and not self._flush_due:
            self._flush_due = True
            NODE.timers.later(_HOLD, self._flush)

    def _flush(self) -> None:
        held, self._held, self._flush_due = self._held, "", False
        self._show([held] if held else [])

    def _show(self, lines: list[str]) -> None:
        # Of a progress bar's redraws, only the latest is worth a line.
        self._write("".join(self._tag + line.rstrip("\r").rpartition("\r")[2] + "\n" for line in lines))

    def _write(self, text: str) -> None:
        now = (sys.stdout, sys.stderr)
        stream = _streams.get(self._group, now)[self._index]
        if getattr(stream, "closed", False):
            stream = now[self._index]
        encoding = getattr(stream, "encoding", None) or "utf-8"
        with contextlib.suppress(OSError, ValueError):
            stream.write(text.encode(encoding, "replace").decode(encoding))
            stream.flush()


_sources: dict[tuple[str, int, int], _Source] = {}


@handles(wire.Output)
def _on_output(output: wire.Output) -> None:
    key = (output.group, output.rank, output.stream)
    source = _sources.pop(key, None) or _Source(output)
    source.take(output.data)
    if output.data:
        _sources[key] = source
        NODE.post(wire.address(output.host), wire.Printed(NODE.address, len(output.data)))
