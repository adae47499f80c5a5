"""Runs one command of `monarch map`, in a worker."""

from __future__ import annotations

import os
import select
import signal
import time

_RESTORED = (signal.SIGPIPE, signal.SIGXFSZ)  # Python ignores them, and a program would inherit that.
_CHECK_MS = 100
MOST_OUTPUT = 256 << 20  # Of each stream.

# The exit status or minus the signal, the seconds, the peak memory in KiB, stdout and stderr.
Ended = tuple[int, float, int, bytes, bytes]


class _Captured:
    """Beyond the limit, the middle is left out."""

    def __init__(self) -> None:
        self._data, self._dropped = bytearray(), 0

    def add(self, data: bytes) -> None:
        self._data += data
        if len(self._data) > MOST_OUTPUT:
            del self._data[MOST_OUTPUT // 2 : MOST_OUTPUT * 3 // 4]
            self._dropped += MOST_OUTPUT // 4

    def whole(self) -> bytes:
        if self._dropped:
            note = f"\nmonarch: {self._dropped:,} bytes are left out here. Have the command write to a file.\n"
            self._data[MOST_OUTPUT // 2 : MOST_OUTPUT // 2] = note.encode()
        return bytes(self._data)


class CommandRunner:
    """Make it once the worker's environment is final."""

    def __init__(self) -> None:
        self._env = dict(os.environb)

    def run(self, words: list[str]) -> Ended:
        began, (out, their_out), (err, their_err) = time.monotonic(), os.pipe(), os.pipe()
        streams = [(os.POSIX_SPAWN_DUP2, their_out, 1), (os.POSIX_SPAWN_DUP2, their_err, 2)]
        try:
            try:
                pid = os.posix_spawnp(words[0], words, self._env, file_actions=streams, setsigdef=_RESTORED)
            except OSError as error:
                hint = " A script needs a first line such as #!/bin/bash." * (error.errno == 8)
                said = os.fsencode(f"monarch: cannot run {words[0]}: {error.strerror}.{hint}\n")
                return 127 if isinstance(error, FileNotFoundError) else 126, 0, 0, b"", said
            finally:
                os.close(their_out)
                os.close(their_err)
            outputs = {out: _Captured(), err: _Captured()}
            status, peak = _follow(pid, outputs)
        finally:
            os.close(out)
            os.close(err)
        return status, time.monotonic() - began, peak, outputs[out].whole(), outputs[err].whole()


def _follow(pid: int, outputs: dict[int, _Captured]) -> tuple[int, int]:
    """Read until the command has ended, though a child of its may still hold the pipes."""
    poll, left, ended, due = select.poll(), len(outputs), None, time.monotonic() + _CHECK_MS / 1000
    for fd in outputs:
        poll.register(fd, select.POLLIN)
    while left:
        for fd, events in poll.poll(0 if ended else _CHECK_MS):
            if events & select.POLLIN:
                outputs[fd].add(os.read(fd, 1 << 20))
            else:
                poll.unregister(fd)
                left -= 1
        if ended:
            break
        if time.monotonic() > due and (found := os.wait4(pid, os.WNOHANG))[0]:
            ended = found
    _, status, usage = ended or os.wait4(pid, 0)
    return os.waitstatus_to_exitcode(status), usage.ru_maxrss
