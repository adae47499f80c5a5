"""The process of a controller's own daemon. It can start early, and do its imports while the controller does its own.

Until it is told its arguments it opens no socket and writes no file, and if they do not come soon it exits.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import subprocess
import sys
import time
from pathlib import Path

from monarch_hpc.runtime.base import system

_PATIENCE = 10
_INHERITED = (b"Umask", b"Uid", b"Gid", b"Cpus_allowed:")


def _heritage() -> object:
    """Return what a child inherits, and passes on to procs."""
    status = [line for line in Path("/proc/self/status").read_bytes().splitlines() if line.startswith(_INHERITED)]
    variables = {name: value for name, value in os.environb.items() if name != b"MONARCH_LOG_DIR"}
    return variables, status, Path("/proc/self/limits").read_bytes(), os.nice(0), os.getpid(), os.fstat(2).st_ino


class DaemonProcess:
    """It ends when this process lets go of it, however that happens."""

    def __init__(self) -> None:
        theirs, self._lifeline = os.pipe()
        # In a session of its own, it outlives Ctrl-C and Ctrl-Z, and so can end the procs or keep them alive.
        self.process = subprocess.Popen(
            [sys.executable, *system.python_args("runtime.daemon_main")],
            stdin=theirs,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        os.close(theirs)
        self.is_let_go = False
        os.register_at_fork(after_in_child=self.let_go)

    def tell(self, *arguments: str | None) -> None:
        with contextlib.suppress(BrokenPipeError):  # Its death is reported like a later one.
            os.write(self._lifeline, json.dumps(arguments).encode() + b"\n")

    def let_go(self) -> None:
        if not self.is_let_go:
            self.is_let_go = True
            os.close(self._lifeline)


def hear_arguments() -> list[str]:
    """In the daemon, return what it is told; nothing if it is not needed after all."""
    line = sys.stdin.readline() if select.select([sys.stdin], [], [], _PATIENCE)[0] else ""
    return json.loads(line or "[]")


class _HeadStart:
    def __init__(self) -> None:
        self._early: tuple[DaemonProcess, float, object] | None = None
        self._is_too_late = False

    def begin(self) -> None:
        """For a program that is about to become a controller."""
        is_child = system.PROC_VARIABLE in os.environ or "--multiprocessing-fork" in sys.orig_argv
        if not (self._early or self._is_too_late or is_child):
            with contextlib.suppress(OSError):
                heritage = _heritage()
                self._early = DaemonProcess(), time.monotonic(), heritage

    def take(self) -> DaemonProcess:
        """Return the process that has started early, if it is as a new one would be, or else a new one."""
        early, self._early, self._is_too_late = self._early, None, True
        if early:
            daemon, began, heritage = early
            if time.monotonic() < began + _PATIENCE / 2 and daemon.process.poll() is None and heritage == _heritage():
                return daemon
            daemon.let_go()
        return DaemonProcess()


head_start = _HeadStart()
