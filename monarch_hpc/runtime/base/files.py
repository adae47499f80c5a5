"""A process's open files: a reserve of descriptors for the runtime, and flushing what the program has written."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import gc
import io
import os
import socket
import stat
import sys
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_RESERVED = 8
_WRITERS = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


class _Reserve:
    def __init__(self) -> None:
        self.fds: list[int] = []
        self.has_warned = False


_reserve = _Reserve()


def fill_reserve() -> None:
    with contextlib.suppress(OSError):
        while len(_reserve.fds) < _RESERVED:
            _reserve.fds.append(os.open("/", os.O_PATH))


def grow_table() -> None:
    """Call this before any thread starts. Later, the kernel stalls for tens of milliseconds to double the table."""
    with contextlib.suppress(OSError), open(os.devnull, "rb", buffering=0) as file:
        os.close(fcntl.fcntl(file, fcntl.F_DUPFD, 511))


def draw_on_reserve() -> None:
    """Free some descriptors, or else wait a moment for the program to."""
    if not _reserve.fds:
        if not _reserve.has_warned:
            _reserve.has_warned = True
            where = f"process {os.getpid()} on {socket.gethostname()}"
            print(f"monarch: {where} has too many open files, so its messages wait. Close some.", file=sys.stderr)
        time.sleep(0.02)
    with contextlib.suppress(IndexError):
        for _ in range(_RESERVED // 2):
            os.close(_reserve.fds.pop())


def despite_shortage(action: Callable[[], T]) -> T:
    """Do what must not fail for lack of descriptors: a numbered message that is not sent holds up all later ones."""
    while True:
        try:
            return action()
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE):
                raise
        draw_on_reserve()


def need_descriptors(count: int) -> None:
    """Raise OSError unless so many are free."""
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.callback(os.close, os.open("/", os.O_PATH))


def flush_all() -> None:
    """Python itself loses the buffer of a file that is in a cycle, or that a running thread holds."""
    kinds = {kind for writer in _WRITERS for kind in (writer, *writer.__subclasses__())}
    for file in [one for one in gc.get_objects() if type(one) in kinds]:
        with contextlib.suppress(Exception):
            if stat.S_ISREG(os.fstat(file.fileno()).st_mode):  # A pipe may be full.
                file.flush()
