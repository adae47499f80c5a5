"""What a pool and its hosts tell each other. Tasks and outcomes are plain tuples, which are the quickest to pickle."""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

from monarch_hpc.extension.dealing import Size

FAILURES_IN_A_ROW = 3  # After so many, a host may be to blame. So a batch ends there.
LARGE = 1 << 16  # From this many bytes on, a part of a value is a blob: it goes to each host once.
MAPPED = 4 << 20  # From this many on, workers map a buffer copy-on-write, and do not copy it.

# A value on its way to a worker: its prelude, its pickle in pieces, its buffers, and the bytes and strings that it
# refers to. A number stands for a blob. A prelude has the same form, with no prelude of its own.
Wire = tuple[Any, tuple[bytes | int, ...], tuple[int, ...], tuple[tuple[int, bool], ...]]
# A task: its function; its arguments, which are a list if they are all atoms; and the results that it has waited for.
Order = tuple[Wire, Wire | list[Any], tuple[Wire, ...]]


class Kind(enum.IntEnum):
    """An outcome is an atom, which is the result itself, or else a tuple that begins with one of these."""

    VALUE = 0  # Its pickle follows. The buffers of a batch's last outcome travel beside the reply.
    ERROR = 1  # Its pickle follows, its summary, and its traceback.
    EXIT = 2  # What has become of the task follows, in words.


class AgentFacts(NamedTuple):
    hostname: str
    size: Size
    agent_pid: int
    agent_address: str


class WorkerShape(NamedTuple):
    """What a worker has been set up for, and cannot change."""

    threads: int
    gpus: tuple[int, ...]
    share: float = 0  # How much of those its tasks have. Others' memory must be gone before a task gets more.
    mem: int = 0  # Their limit. What a task with a higher one has left behind must not count.


def reference(index: int) -> Any:
    """In a pickle, stands for what travels beside it: a constant from 0 up, or a future's result from -1 down."""
    raise AssertionError("Only a worker loads a task.")
