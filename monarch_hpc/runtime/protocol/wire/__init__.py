"""Every message, and how it becomes bytes. The files say who talks to whom, and all other code uses `wire.Name`.

A frame is an array: the name of the message's class, and then its fields in order. Raise `VERSION` if either changes.
No file here postpones its annotations, since the decoder would have to compile each one in every process.
"""
# ruff: noqa: F401

from typing import Union

import msgspec

from monarch_hpc.runtime.protocol.wire.between_daemons import Beat, Bye, Data, FetchPiece, Hello, Invite, Offer, Piece
from monarch_hpc.runtime.protocol.wire.between_processes import (
    ActorEnded,
    Answer,
    Call,
    Credit,
    FailureSeen,
    Lookup,
    Merged,
    Post,
    Probe,
    ProcReady,
    Reply,
    Room,
    Settle,
    ShortcutAsked,
    ShortcutFrame,
    ShortcutGranted,
    ShortcutRefused,
    StatusQuery,
    Undeliverable,
    Unsettled,
    Work,
)
from monarch_hpc.runtime.protocol.wire.parts import (
    CANCEL,
    CANCELLED,
    CONTROLLER,
    DAEMON,
    DEAD,
    DRAINING,
    ELSEWHERE,
    ENDING_LOOPS,
    ERROR,
    FLUSH,
    INTERRUPT,
    LOOP,
    OK,
    RAISE,
    READY,
    SPAWN,
    STOP,
    STOPPING,
    UNBLOCKING,
    WAIT,
    WORK,
    ActorSpec,
    Body,
    DialToken,
    ExitReason,
    Group,
    Manifest,
    Message,
    MessagePart,
    ProcCommand,
    Raised,
    Script,
    Timeouts,
    address,
    host_and_name,
    host_at,
    owner_of,
    url_and_key,
)
from monarch_hpc.runtime.protocol.wire.with_daemon import (
    Arrived,
    Cast,
    CastDone,
    Control,
    Copies,
    Define,
    Died,
    Drain,
    GiveUp,
    Guard,
    HostFacts,
    HostLost,
    InspectReply,
    InspectRequest,
    Kill,
    Launch,
    Leaving,
    Notice,
    Outage,
    Output,
    Printed,
    ProcState,
    Routed,
    Spawn,
    Subscribe,
    Watch,
)

VERSION = 2

Malformed = (msgspec.DecodeError, UnicodeError, RecursionError)
encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(Union[tuple(Message.__subclasses__())]).decode  # noqa: UP007
decode_as = msgspec.msgpack.decode
replace = msgspec.structs.replace

OVERTAKING = frozenset({Call, Post, Answer, Settle})  # These have a number that puts them in order, or need no order.
_OVERTAKING_TAGS = tuple(kind.__name__.encode() for kind in OVERTAKING)


def may_overtake(frame: bytes) -> bool:
    """This compares only a prefix, so no other message's name may start with that of one in `OVERTAKING`."""
    return frame.startswith(_OVERTAKING_TAGS, 2)  # The tag follows two length bytes.
