"""Every message, and how it becomes bytes.

A *host* is a daemon's URL with the path of its key. A *node* is a process that holds actors: a controller or a proc.
Its *address* is its host with a name, and the empty name is the daemon's own. An address is thus all that is needed
to reach a node. A `body` is a pickle, which only the node that it is meant for ever opens.
"""

from __future__ import annotations

from typing import Any, Union

import msgspec

VERSION = 1
CONTROLLER = "root"

# How a reply ends. ELSEWHERE tells a merge that a large answer has gone straight to the caller.
OK, ERROR, RAISE, DEAD, CANCELLED, ELSEWHERE = range(6)

# Calls that the runtime answers itself. They take their turn in the sender's order, like any other.
SPAWN, STOP, CANCEL, INTERRUPT, READY = "<spawn>", "<stop>", "<cancel>", "<interrupt>", "<ready>"
FLUSH = "<flush>"  # Answered once it has arrived, where READY waits for its turn in the mailbox.


# What is running at the script's end: work that must finish, an endless loop, a daemon thread, or a mere wait.
WORK, LOOP, DAEMON, WAIT = range(4)
# The stages of that end: work runs; endless loops are cancelled; so are idle endpoints that others wait for; all stops.
DRAINING, ENDING_LOOPS, UNBLOCKING, STOPPING = range(4)

Body = Any  # Bytes, or a `bulk.SharedBody`, which is written as its `Manifest`.


def host_at(url: str, key_file: str) -> str:
    return f"{url}\n{key_file}"


def url_and_key(host: str) -> tuple[str, str]:
    url, _, key_file = host.partition("\n")
    return url, key_file


def address(host: str, name: str = "") -> str:
    return f"{host}\0{name}"


def host_and_name(address: str) -> tuple[str, str]:
    host, _, name = address.partition("\0")
    return host, name


def owner_of(mesh: str) -> str:
    return mesh.rpartition("\0")[0]


class MessagePart(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """A part of a message."""


class Message(MessagePart, tag=True):
    """What one frame holds."""


class ExitReason(MessagePart):
    """Why an actor, proc or host is gone."""

    cause: str  # The same for all that one event ends.
    text: str
    hostname: str = ""
    orderly: bool = False  # Somebody asked for it.
    path: str = ""  # The actor that failed first.
    in_actor: bool = False  # The proc lives, and only an actor has failed.
    mishap: str = ""  # How a proc that was asked to end died before its threads and exit hooks were done.


class Raised(MessagePart):
    """The body of an ERROR reply."""

    call: str
    exception: bytes
    summary: str
    traceback: str
    hostname: str


class Group(MessagePart):
    """The procs of a proc mesh: `per_host` consecutive ranks on each host."""

    id: str
    hosts: list[str]
    hostnames: list[str]
    per_host: int
    kept: dict[int, str] = {}  # The names of procs that were not started for this group.

    def name(self, rank: int) -> str:
        return self.kept.get(rank) or f"{self.id}.{rank}"

    def address(self, rank: int) -> str:
        return address(self.hosts[rank // self.per_host], self.name(rank))

    def hostname(self, rank: int) -> str:
        return self.hostnames[rank // self.per_host]


class ActorSpec(MessagePart):
    """What is known of an actor mesh without unpickling anything. Actors go by the rank of their proc in its group."""

    id: str  # Its owner's address and a number.
    name: str
    kind: str  # The qualified name of the class.
    view: bytes  # Where it was spawned.
    lineage: list[tuple[str, str, bytes, int]]  # Name, path, view and rank of each creator, the root first.
    is_async: bool
    internal: bool  # A helper of ours, whose end is nobody's fault.
    has_cleanup: bool = False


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


class Manifest(MessagePart):
    pickle: bytes
    sizes: list[int]  # Of the buffers that travel beside it.


class DialToken(MessagePart):
    """The way through a `streams.OneShotListener`, or into a shortcut."""

    place: str
    port: int
    secret: bytes


class Timeouts(MessagePart):
    silence: float = 10
    orphan: float = 60
    connect: float = 30
    outage: float = 600


# Between nodes.


class Call(Message):
    mesh: str
    rank: int
    sender: str
    seq: int
    view: bytes
    method: str
    body: Body
    reply: int  # The sender's port for the answer; 0 for a broadcast.
    actor: str = ""  # Who sent a broadcast.
    credit: int = 0  # Bytes to hand back to the sender once the mailbox has room.
    via: int | None = None  # The answer goes to the daemon's merge for this host index.
    port: tuple[str, int] | None = None  # The answer goes to this channel, and `reply` hears only that it has.
    spawn: tuple[ActorSpec, bytes] | None = None  # With the encoded group.
    origin: int = 0  # After the script's end, what has sent it: WORK, LOOP or DAEMON.


class Reply(Message):
    port: int
    rank: int
    status: int
    body: Body


class Answer(Message):
    """A good reply to a call, with nothing sent earlier that it must follow."""

    port: int
    rank: int
    body: Body


class Post(Message):
    """A reply to a channel, numbered among all that its sender has sent to channels of that node."""

    sender: str
    seq: int
    message: Reply
    credit: int = 0  # Bytes to hand back to the sender once this has arrived.


class Room(Message):
    """To the sender of posts: some have arrived, or a channel has become full or has room again."""

    receiver: str
    credit: int
    port: int = 0
    is_full: bool = False


class Merged(Message):
    """Answers to a cast, on their way up the tree of daemons."""

    to: str
    port: int
    via: int
    parts: list[tuple[list[int], int, bytes]]  # Ranks, status and body.


class Credit(Message):
    mesh: str
    rank: int
    size: int


class ActorEnded(Message):
    """To the actor's owner, and then to all who have called it."""

    mesh: str
    rank: int
    exit_reason: ExitReason


class Undeliverable(Message):
    actor: str
    mesh: str
    rank: int
    call: str
    exit_reason: ExitReason


class Probe(Message):
    """Follows a chain of waits. If it comes back to where it began, that wait can never end."""

    mesh: str
    rank: int
    sender: str
    port: int  # The call that the sender waits for; 0 if it waits for credit.
    origin: tuple[str, int, int]  # The actor that began it, its wait, and how old that was.
    chain: list[str]


class StatusQuery(Message):
    """Asks what an actor is running. The answer is a reply whose body is text."""

    mesh: str
    rank: int
    sender: str
    port: int
    about: int


class Lookup(Message):
    """Asks the controller for a global of its script, or with no module, for a class by its id."""

    module: str
    name: str
    sender: str
    port: int


class Settle(Message):
    """The script has ended. The answer is a reply whose body is `Unsettled`."""

    sender: str
    port: int
    stage: int
    failures: list[ActorEnded]  # Of actors that the receiver owns. Their own notices may be slower than this.


class Work(MessagePart):
    what: str
    rank: int  # -1 if it has none.
    kind: int = WORK


class Unsettled(MessagePart):
    work: list[Work]
    sent: int
    groups: list[tuple[Group, list[int]]]  # The procs that it owns, each with the ranks that it knows to have ended.
    failures: list[ActorEnded]  # Of its actors, since it last answered.


class FailureSeen(Message):
    """To the controller: a failure has failed a call."""

    cause: str
    unread: int  # 1 when that happens, -1 when its future is dropped unread, and 0 when it is read.


class ProcReady(Message):
    group: str
    rank: int
    error: Raised | None = None


class ShortcutAsked(Message):
    sender: str
    dial_token: DialToken | None  # If the receiver is to dial.


class ShortcutGranted(Message):
    receiver: str
    dial_token: DialToken | None  # If the sender is to dial.


class ShortcutRefused(Message):
    """Also ends one that was granted."""

    receiver: str


class ShortcutFrame(Message):
    """A frame on a shortcut, or its copy in the spool."""

    sender: str
    to: str
    number: int
    frame: bytes


# Between a node and a daemon.


class Copies(Message):
    sender: str
    frames: list[tuple[int, bytes]]  # With their numbers.


class Routed(Message):
    to: str
    frame: bytes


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
    offsets: list[tuple[int, int, int]] = []  # Runs of ranks (first, end, offset) whose numbers differ from `seq`.
    merge: bool = False
    parent: str = ""
    parent_index: int = -1
    receipt: int = 0


class CastDone(Message):
    receipt: int


class Define(Message):
    """Gives a node's own daemon the table of a group that the node casts to. No table takes it back."""

    process: str
    id: str
    group: Group | None


class Watch(Message):
    """To a node's own daemon: report the end of these, by host and name."""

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
    """A node has its inbox. It and its daemon connect at once: ZeroMQ aborts if it has no descriptor to accept with."""

    name: str


class Leaving(Message):
    """This node has closed its inbox, which the daemon would dial again and again until the process has ended."""

    name: str


class InspectRequest(Message):
    """Asks a daemon, and that asks its nodes, for one kind of `sights`. With no sender, the daemon saves the answer."""

    what: str
    sender: str = ""
    port: int = 0
    via: str = ""  # The host that can reach the sender, if this one cannot.


class InspectReply(Message):
    port: int
    name: str
    body: bytes


# Between daemons.


class Hello(Message):
    version: int
    hosts: list[str]
    is_controller: bool
    timeouts: Timeouts
    beside: str | None = None  # From a `Guard`.


class Data(Message):
    seq: int
    ack: int
    round: int
    name: str
    body: bytes
    more: bool = False


class Beat(Message):
    sent: int
    ack: int
    round: int
    resend: int = -1  # The round in which a gap was seen.
    suspended: bool = False


class Bye(Message):
    reason: str
    orderly: bool


class Offer(Message):
    """A frame for the node `name`, whose file is still to be moved."""

    id: bytes
    sender: str
    receiver: str
    name: str
    frame: bytes
    size: int
    dial_token: DialToken | None = None


class Invite(Message):
    id: bytes
    dial_token: DialToken


class FetchPiece(Message):
    """Asks for the next piece of a file; at its end, says that all has come."""

    id: bytes
    offset: int


class Piece(Message):
    id: bytes
    offset: int
    data: bytes


# Between a daemon and its fork servers.


class Launch(MessagePart):
    """What a new proc is told."""

    folder: str
    host: str
    index: int
    rank: int
    spawn: Spawn


class ProcState(Message):
    name: str
    pid: int
    status: int | None  # As from `waitpid`; None when just started.


Malformed = (msgspec.DecodeError, UnicodeError, RecursionError)
encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(Union[tuple(Message.__subclasses__())]).decode  # noqa: UP007
decode_as = msgspec.msgpack.decode
replace = msgspec.structs.replace


OVERTAKING = frozenset({Call, Post, Answer, Settle})  # These have a number that puts them in order, or need no order.
_OVERTAKING_TAGS = tuple(kind.__name__.encode() for kind in OVERTAKING)


def may_overtake(frame: bytes) -> bool:
    return frame.startswith(_OVERTAKING_TAGS, 2)  # The tag follows two length bytes.
