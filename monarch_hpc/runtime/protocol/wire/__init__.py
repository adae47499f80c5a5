"""Every message, and how it becomes bytes. The files say who talks to whom, and all other code uses `wire.Name`.

A frame is an array: the name of the message's class, and then its fields in order. Raise `VERSION` if either changes.
No file here postpones its annotations, since the decoder would have to compile each one in every process.
"""
# ruff: noqa: F403, F405

from collections.abc import Callable
from typing import Any, Union

import msgspec

from monarch_hpc.runtime.protocol.wire.between_daemons import *
from monarch_hpc.runtime.protocol.wire.between_processes import *
from monarch_hpc.runtime.protocol.wire.parts import *
from monarch_hpc.runtime.protocol.wire.with_daemon import *

VERSION = 4

Malformed = (msgspec.DecodeError, UnicodeError, RecursionError)
_ANY_MESSAGE: Any = Union[tuple(Message.__subclasses__())]  # noqa: UP007


def decoder(ext_hook: Callable[[int, memoryview], Any] | None = None) -> Callable[[bytes], Any]:
    return msgspec.msgpack.Decoder(_ANY_MESSAGE, ext_hook=ext_hook).decode


encode = msgspec.msgpack.Encoder().encode
decode = decoder()
decode_as = msgspec.msgpack.decode
replace = msgspec.structs.replace

OVERTAKING = frozenset({Call, Post, Answer, Settle})  # These have a number that puts them in order, or need no order.
_OVERTAKING_TAGS = tuple(kind.__name__.encode() for kind in OVERTAKING)


def may_overtake(frame: bytes) -> bool:
    """This compares only a prefix, so no other message's name may start with that of one in `OVERTAKING`."""
    return frame.startswith(_OVERTAKING_TAGS, 2)  # The tag follows two length bytes.
