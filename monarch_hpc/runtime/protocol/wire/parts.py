"""What messages are made of: addresses, codes and the records that several files need.

A *host* is a daemon's URL with the path of its key. A *process* here is one that holds actors: a controller or a proc.
Its *address* is its host with a name, and the empty name is the daemon's own. An address is thus all that is needed
to reach a process. A `body` is a pickle, which only the process that it is meant for ever opens.
"""

from typing import Any

import msgspec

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

Body = Any  # Bytes, or a `bulk.SharedBody`, which is written as its `Manifest`, in an extension type.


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


class Manifest(MessagePart):
    """What a file of bulk data holds."""

    pickle: bytes  # If this is empty, it is the last buffer.
    sizes: list[int]  # Of the buffers.
    is_copied: list[bool]  # For each: loading the pickle makes a copy of it.
    segment: bytes = b""  # The id of a file that its reader keeps mapped.
    capacity: int = 0  # How much of that to map.
    number: int = 0  # Of this message in it.


class DialToken(MessagePart):
    """Where to dial a `streams.OneShotListener` or a shortcut, and the secret that it asks for."""

    place: str
    port: int
    secret: bytes


class Timeouts(MessagePart):
    silence: float = 10
    orphan: float = 60
    connect: float = 30
    outage: float = 600
