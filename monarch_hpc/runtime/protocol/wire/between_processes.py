"""The messages that controllers and procs send each other."""

from monarch_hpc.runtime.protocol.wire.parts import OK, WORK, Body, DialToken, ExitReason, Group, Message, MessagePart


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


class Raised(MessagePart):
    """The body of an ERROR reply."""

    call: str
    exception: bytes
    summary: str
    traceback: str
    hostname: str


class Answer(Message):
    """The result or the exception of a call, with nothing sent earlier that it must follow."""

    port: int
    rank: int
    body: Body
    status: int = OK


class Post(Message):
    """A reply to a channel, numbered among all that its sender has sent to channels of that process."""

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
