"""What an `InspectRequest` brings back from a host. It is plain data, so the client unpickles nothing.

Stacks are also saved as JSON in users' logs, so the fields' keys must stay.
"""

from __future__ import annotations

import re

import msgspec

STACKS, LOAD, SPANS = "stacks", "load", "spans"
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)

Frame = tuple[str, int, str]  # File, line and function.
# Kind, name, thread key, and Unix times. No end means that it still runs.
Span = tuple[str, str, int, float, float | None]


class Thread(msgspec.Struct):
    name: str
    frames: list[Frame]  # The outermost first.


class ActorLoad(msgspec.Struct):
    name: str
    queued: int
    calls: int
    running: list[tuple[str, float]]  # Each endpoint with its age, the oldest first.


class Inside(msgspec.Struct):
    """What only the process itself knows."""

    threads: list[Thread] = []
    actors: list[ActorLoad] = []
    gpu_bytes: int | None = None
    thread_names: list[str] = msgspec.field(default_factory=list, name="lanes")
    spans: bytes = b""  # An encoded list of `Span`, which the daemon need not open.
    stands_for: list[ProcStats] = []  # The processes whose stacks are shown in place of its own.


class ProcStats(msgspec.Struct):
    name: str
    mesh: str  # Empty for a controller.
    rank: int
    pid: int
    cpu_seconds: float = 0
    memory_bytes: int = 0
    inside: Inside = msgspec.field(default_factory=Inside)
    trouble: str = ""  # Why it has not answered.


class HostStats(msgspec.Struct):
    """One daemon's answer."""

    hostname: str
    time: float
    procs: list[ProcStats]
    neighbours: list[str]  # A worker's controllers, or a controller's workers.


def parse_dump(text: str) -> list[Thread]:
    """Read what `faulthandler` writes for all threads."""
    parts = re.split(r"^(?:Current thread|Thread) 0x.*$", text, flags=re.MULTILINE)[1:]
    return [
        Thread("", [(file, int(line), name) for file, line, name in _DUMPED_FRAME.findall(part)][::-1])
        for part in parts
    ]


def printable(text: str) -> str:
    """File names, and so any text, may hold surrogates, which cannot be encoded."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
