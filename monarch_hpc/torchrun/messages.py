"""What the controller and the agents tell each other."""

from __future__ import annotations

import contextlib
import json
import os
import re
import socket
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from monarch_hpc.extension.inspection import Inside, ProcStats, Thread, printable
from monarch_hpc.spmd.hosting import RendezvousInfo
from monarch_hpc.spmd.variables import HostRanks
from monarch_hpc.torchrun.options import RunOptions

TASK_VARIABLE = "MONARCH_TORCHRUN_TASK"  # Under srun: the path of this node's own `Launcher`, pickled.


@dataclass(frozen=True)
class Launcher:
    """A `monarch torchrun` process, as its ranks inherit from it."""

    options: RunOptions
    env: dict[str, str] | None  # None for ranks on other nodes, which have the environment of their own.
    cwd: str
    hostname: str
    stdin: tuple[str, int, int, int]  # A path to it on that host; its device and inode; its offset.

    @classmethod
    def here(cls, options: RunOptions, with_env: bool) -> Launcher:
        stdin = [0, 0, 0]
        with contextlib.suppress(OSError):
            stdin[:2] = (facts := os.fstat(0)).st_dev, facts.st_ino
            stdin[2] = os.lseek(0, 0, os.SEEK_CUR)
        env = dict(os.environ) if with_env else None
        return cls(options, env, os.getcwd(), socket.gethostname(), (f"/proc/{os.getpid()}/fd/0", *stdin))  # type: ignore[arg-type]


class ConsoleFacts(NamedTuple):
    """What the controller's standard streams are."""

    sizes: tuple[tuple[int, int] | None, ...]  # Of the output and the error, if they are terminals.
    is_merged: bool  # Both go to one place.
    is_attended: bool  # The input is a terminal.


class RunSetup(NamedTuple):
    """What stays the same through all attempts."""

    launcher: Launcher
    console: ConsoleFacts
    logs: str  # The folder of the ranks' logs. It is empty if the store cannot be written.
    token: str  # It tells this run's folders there from those of others.
    may_restart: bool


class AttemptOrder(NamedTuple):
    number: int
    ranks: HostRanks
    rendezvous: RendezvousInfo


class OutputChunk(NamedTuple):
    rank: int
    stream: int  # 1 or 2.
    data: bytes


@dataclass
class RankEvent:
    """A rank has exited, or will do no more good."""

    rank: int
    local_rank: int
    hostname: str
    pid: int
    what: str  # As in "exited with status 1".
    status: int  # As a shell gives it. Where the rank has not exited yet, the one to expect.
    has_exited: bool = True
    is_ours: bool = False  # The script is not to blame.
    traceback: str = ""
    last_lines: list[str] = field(default_factory=list)
    log: str = ""
    error_file: str = ""  # Its content.

    @property
    def exception(self) -> str:
        """The first line of the last exception's own text."""
        last = self.traceback.rpartition("\nTraceback (most recent call last):")[2]
        return next((line for line in last.splitlines() if re.match(r"(?!Traceback )\w", line)), "")

    def record(self) -> str:
        """Return what torch's `@record` would write."""
        details = {"py_callstack": self.traceback, "timestamp": str(int(time.time()))}
        return json.dumps({"message": {"message": self.exception or self.what, "extraInfo": details}})


@dataclass
class RankSample:
    """Where a rank is."""

    rank: int
    pid: int
    threads: list[Thread] = field(default_factory=list)  # The main one first. None are known of one that is silent.
    collectives: dict[str, int] = field(default_factory=dict)  # How many it has entered, by group.
    trouble: str = ""  # Why it is silent.
    is_paused: bool = False  # A debugger has it, or the console's reader holds it up.
    has_written: bool = False  # Since the last sample, its main thread has printed, or has written or read a file.
    has_computed: bool = False
    failure: RankEvent | None = None  # It has left its process groups, and cleans up after this exception.

    def as_proc(self, script: str) -> ProcStats:
        """Return it as `monarch stacks` shows it, without the frames that only start the script."""
        threads = []
        for thread in self.threads:
            first = next((index for index, frame in enumerate(thread.frames) if frame[2] == "<module>"), 0)
            threads.append(Thread(thread.name, thread.frames[first:]))
        name = printable(os.path.basename(script))
        return ProcStats(f"ranks.{self.rank}", name, self.rank, self.pid, inside=Inside(threads), trouble=self.trouble)


class NodeSample(NamedTuple):
    """What has happened since the last sample, in the ranks and in the processes that they have started."""

    hostname: str
    ranks: list[RankSample]
    has_computed: bool
    has_moved_data: bool
