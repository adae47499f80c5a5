"""Ends the tasks that take more time or memory than they have asked for."""

from __future__ import annotations

import contextlib
import glob
import time
from pathlib import Path

import psutil

from monarch_hpc.pool.node.slate import Header, Slate

PERIOD = 0.03
_LISTS_CHILDREN = "/proc/thread-self/children"


def processes_of(header: Header) -> list[psutil.Process]:
    """Return a task's processes. The worker is not one of them if it only waits for a command."""
    with contextlib.suppress(psutil.Error):
        found = [psutil.Process(header.pid)]
        if not Path(_LISTS_CHILDREN).exists():
            found += found[0].children(recursive=True)  # That reads the record of every process on the host.
        else:
            for process in found:
                for path in glob.glob(f"/proc/{process.pid}/task/*/children"):
                    with contextlib.suppress(psutil.Error, OSError):
                        found += [psutil.Process(int(pid)) for pid in Path(path).read_text().split()]
        return found[header.is_command :]
    return []


def send_signal(header: Header, number: int) -> None:
    """Signal the function's own process, or the command's."""
    for process in processes_of(header)[:1]:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _megabytes(processes: list[psutil.Process], is_exact: bool) -> int:
    """The exact figure counts a shared page once, and takes far longer to get."""
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss if is_exact else process.memory_info().rss
    return total >> 20


def _offence(header: Header) -> str:
    if header.seconds and time.monotonic() - header.since > header.seconds:
        return f"was killed at its time limit of {header.seconds:g} s"
    processes = processes_of(header) if header.mem else []
    if _megabytes(processes, False) > header.mem and (used := _megabytes(processes, True)) > header.mem:
        return f"was killed for using {used} MiB, which is over its memory limit of {header.mem} MiB"
    return ""


def enforce(slate: Slate) -> None:
    header = slate.header()
    if header.since and (why := _offence(header)) and slate.header() == header:
        slate.condemn(header, why)
        for process in processes_of(header):
            with contextlib.suppress(psutil.Error):
                process.kill()
