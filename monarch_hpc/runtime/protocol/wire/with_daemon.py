"""The messages between a daemon and the processes that it serves, on its own host or another."""

from typing import Any

from monarch_hpc.runtime.protocol.wire.between_processes import Call
from monarch_hpc.runtime.protocol.wire.parts import ExitReason, Group, Message, MessagePart, Timeouts


class Copies(Message):
    """From the spool: the frames that a process has also sent by a shortcut."""

    sender: str
    frames: list[tuple[int, bytes]]  # With their numbers.


class Routed(Message):
    to: str
    frame: bytes


class Script(MessagePart):
    """The controller's `__main__`, without its contents."""

    home: str  # The id of the process that runs it.
    address: str
    file: bytes
    source: bytes
    argv: list[bytes]
    module: str  # If it was run with `python -m`.
    doc: str | None
    snapshot: bytes = b""  # A batch job's archive of its project.


class ProcCommand(MessagePart):
    program: str  # Empty for the daemon's interpreter.
    arg0: str | None
    args: list[str]
    env: dict[str, str | None]
    inherit_env: bool


class Spawn(Message):
    group: Group
    name: str
    owner: str
    controller: str
    python: str
    cwd: bytes
    path: list[bytes]
    env: dict[bytes, bytes] | None  # None for the daemon's, with the next two laid over it.
    shell: dict[bytes, bytes]
    env_changes: dict[bytes, bytes | None]
    script: Script
    torch: dict[str, Any]
    commands: dict[int, ProcCommand]  # By rank; -1 for all.
    bind: list[dict[str, str]]
    gpus: list[int]  # For each proc of a host, its turn at the GPUs.
    preload: list[str]
    bootstrap: bytes
    settings: dict[str, Any]
    timeouts: Timeouts


class Cast(Message):
    """A message for many hosts. The daemon that gets it serves `here` and passes it on to `rest`."""

    group: str
    here: int  # -1 at the sender's own daemon.
    rest: list[int]
    message: Call | Spawn
    # Runs of ranks (first, end, offset) whose numbers differ from `seq`.
    offsets: list[tuple[int, int, int]] = []  # noqa: RUF012
    merge: bool = False
    parent: str = ""
    parent_index: int = -1
    receipt: int = 0


class CastDone(Message):
    receipt: int


class Define(Message):
    """Gives a process's own daemon a group that the process casts to. With no group, it takes that back."""

    process: str
    id: str
    group: Group | None


class Watch(Message):
    """To a process's own daemon: report the end of these, by host and name."""

    watcher: str
    names: dict[str, list[str]]
    timeouts: Timeouts


class Guard(Message):
    """To a controller's own daemon, before it dials: a scheduler runs the hosts that have this key."""

    sender: str
    key_file: str
    beside: str  # The one on the controller's machine, if there is one.


class Outage(Message):
    """To the sender of a `Guard`: all of those hosts have fallen silent ("began"), and are "back" or "lost"."""

    key_file: str
    state: str


class GiveUp(Message):
    """The scheduler says that the silent hosts are gone."""

    key_file: str
    reason: str


class Subscribe(Message):
    """Passes a `Watch` on to the daemon of the host that it names."""

    watcher: str
    host: str
    names: list[str]
    timeouts: Timeouts | None = None  # For the link to the watcher, which may be older than the settings.


class Died(Message):
    address: str
    exit_reason: ExitReason


class HostLost(Message):
    host: str
    exit_reason: ExitReason


class Kill(Message):
    """To a daemon, which passes it on to the procs and ends them after `deadline` seconds."""

    names: list[str]
    reason: str
    deadline: float
    patience: float  # How long a running endpoint may hold the exit up.
    is_hasty: bool = True  # Or else a proc that is still busy at the deadline says so.


class Control(Message):
    """Asks a daemon for something. The answer is a reply whose body is `HostFacts`."""

    verb: str
    sender: str
    port: int


class HostFacts(MessagePart):
    hostname: str
    python: str
    version: str
    cpus: int
    gpus: int
    controllers: int
    procs: int


class Notice(Message):
    host: str
    kind: str
    detail: str


class Output(Message):
    host: str
    group: str
    name: str
    rank: int
    stream: int
    data: bytes  # Empty at the end of the stream.


class Printed(Message):
    controller: str
    size: int


class Drain(Message):
    """Forward what this proc has printed before whatever it sends next."""

    name: str


class Arrived(Message):
    """A process has its inbox. The daemon connects at once, since ZeroMQ aborts if it has no descriptor to accept."""

    name: str


class Leaving(Message):
    """A process has closed its inbox, which the daemon would otherwise dial again and again until it has ended."""

    name: str


class InspectRequest(Message):
    """Asks a daemon, which asks its processes, for one kind of `stats`. With no sender, it saves the answer."""

    what: str
    sender: str = ""
    port: int = 0
    via: str = ""  # The host that can reach the sender, if this one cannot.


class InspectReply(Message):
    port: int
    name: str
    body: bytes


# Between a daemon and its fork servers.


class Launch(MessagePart):
    """What a new proc is told."""

    folder: str
    host: str
    index: int
    rank: int
    spawn: Spawn
    env: dict[bytes, bytes | None] = {}  # Where its environment differs from its fork server's.  # noqa: RUF012


class VariablesRead(Message):
    """From a fork server: the environment variables that its imports have looked up so far."""

    names: list[bytes]


class ProcState(Message):
    name: str
    pid: int
    status: int | None  # As from `waitpid`; None when just started.
