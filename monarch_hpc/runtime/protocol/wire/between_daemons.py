"""The messages that only daemons send each other: those of a link, and those that move bulk data."""

from monarch_hpc.runtime.protocol.wire.parts import DialToken, Message, Timeouts


class Hello(Message):
    """Opens a link. This and `Bye` never change, so that daemons of any two versions can tell that they differ."""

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
    """A frame for the process `name`, whose file is still to be moved."""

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
