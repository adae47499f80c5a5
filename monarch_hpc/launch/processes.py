"""Starting processes, holding their signals, and telling whether one still lives or listens."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from monarch_hpc.runtime.base import system

_PASSED_ON = set(system.WARNINGS)


def _start_time(pid: int) -> str | None:
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if state == "Z" else fields[18]


@dataclass
class ProcessId:
    """A pid with its start time, so that a later process with that pid never matches."""

    pid: int
    start_time: str | None

    @classmethod
    def of(cls, pid: int) -> ProcessId:
        return cls(pid, _start_time(pid))

    def alive(self) -> bool:
        return self.start_time is not None and _start_time(self.pid) == self.start_time

    def signal(self, number: int) -> None:
        if self.alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


def wait_for(done: Callable[[], object], seconds: float, first_pause: float = 0.01) -> bool:
    """Poll, ever more slowly, and say whether `done` came true in time."""
    began = time.monotonic()
    while not done():
        waited = time.monotonic() - began
        if waited > seconds:
            return False
        time.sleep(min(1.0, first_pause + waited / 10))
    return True


def ip_and_port(url: str) -> tuple[str, int]:
    ip, _, port = url.removeprefix("tcp://").rpartition(":")
    return ip.strip("[]"), int(port)


def answers(url: str) -> bool:
    """Say whether anything listens at `tcp://IP:PORT`."""
    with contextlib.suppress(OSError), socket.create_connection(ip_and_port(url), timeout=3):
        return True
    return False


def silent(urls: Sequence[str], patience: float = 0) -> list[str]:
    """Return the addresses at which nothing has listened in `patience` seconds of trying."""
    from concurrent.futures import ThreadPoolExecutor  # Every host's start would pay for it.

    left = list(urls)

    def all_answer() -> bool:
        left[:] = [url for url, heard in zip(left, pool.map(answers, left), strict=True) if not heard]
        return not left

    with ThreadPoolExecutor(64) as pool:
        wait_for(all_answer, patience)
    return left


def detach(command: Sequence[str], log: str, env: Mapping[str, str] | None = None) -> subprocess.Popen[bytes]:
    """Start a process that neither Ctrl-C nor the end of this one reaches."""
    with open(log, "ab") as output:
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=env, start_new_session=True
        )


@contextlib.contextmanager
def signals_held(numbers: set[signal.Signals] = _PASSED_ON) -> Iterator[set[int | signal.Signals]]:
    """Put off Ctrl-C and the like until the block ends. Yields the signals that were held before."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield before
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Like `signals_held`, for a block that starts processes, which would inherit the held signals."""
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
    caught: list[int] = []
    before = {number: signal.getsignal(number) for number in numbers if signal.getsignal(number) != signal.SIG_IGN}
    for number in before:
        signal.signal(number, lambda number, frame: caught.append(number))
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        for arrived in caught[:1]:
            signal.raise_signal(arrived)


def outlast_sigterm() -> None:
    """Keep the status of a process that is about to exit. SLURM may end its step because another task has that too."""
    if "SLURM_JOB_ID" in os.environ:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)


def _has_terminal() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty"):
        return True
    return False


def run_script(
    command: Sequence[str],
    env: Mapping[str, str],
    each_second: Callable[[], None] = lambda: None,
    pass_on: Callable[[int], bool] = lambda number: True,
) -> int:
    """Run a child that dies with this process and gets each signal once. Return its status as a shell gives it."""
    awaited, terminal = _PASSED_ON | {signal.SIGCHLD}, _has_terminal()
    with signals_held(awaited) as before:

        def prepare() -> None:
            system.die_with_parent()
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
            if not terminal:
                os.setpgid(0, 0)

        child = subprocess.Popen(command, env=env, preexec_fn=prepare)
        while child.poll() is None:
            each_second()
            got = signal.sigtimedwait(awaited, 1)
            # A terminal's signals have no sender, and have reached the child already.
            if got and got.si_signo != signal.SIGCHLD and (got.si_pid or not terminal) and pass_on(got.si_signo):
                child.send_signal(got.si_signo)
        while signal.sigtimedwait(awaited, 0):
            pass
    return child.returncode if child.returncode >= 0 else 128 - child.returncode
