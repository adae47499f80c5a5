"""Values to message bodies and back. Only bytes from a peer that holds the key get here.

A `reader` says where a body goes: to one address on this host, to several ("") or perhaps to another host (None).
"""

from __future__ import annotations

import pickle
from types import CodeType
from typing import Any

from monarch_hpc import config
from monarch_hpc.runtime.base.future import loads_outcome
from monarch_hpc.runtime.messaging.messenger import Messenger
from monarch_hpc.runtime.pickling import pickler, tensors
from monarch_hpc.runtime.pickling.pickler import ANYONE, CONTROLLER, IN_BAND, Audience, Buffers, Pickler, Roots
from monarch_hpc.runtime.pickling.tensors import check_size
from monarch_hpc.runtime.sockets.bulk import SharedBody
from monarch_hpc.runtime.sockets.file_pool import FilePool
from monarch_hpc.runtime.sockets.received import ReceivedBody

Body = bytes | SharedBody
NONE = pickle.dumps(None, 5)
ATOMS = frozenset({int, float, str, bytes, bool, type(None)})
QUICK = ATOMS - {bytes}  # The plain pickler would make a copy too many of large bytes.

_raw = pickle.PickleBuffer.raw
_LONGEST_PICKLE = (4 << 30) - (1 << 20)
_IN_DATAGRAM = 24 << 10  # Past this, a segment is faster than a socket.


class _MessagePickler(Pickler):
    """What it makes is never stored or compared, so it may take shorter ways for tensors and arrays."""

    def reducer_override(self, value: Any) -> Any:
        kind: Any = type(value)
        if (reducer := tensors.short_way(kind)) and (reduced := reducer(value)):
            return reduced
        if value is tensors.tensor_of or value is tensors.array_on:
            return NotImplemented
        return Pickler.reducer_override(self, value)


class _SegmentBuffers(Buffers):
    def __init__(self, pool: FilePool, reader: str) -> None:
        self.found, self._total, self._pool, self._reader = [], 0, pool, reader

    def __call__(self, buffer: pickle.PickleBuffer) -> bool:
        if not self.found:
            self._total += buffer.raw().nbytes
            if self._total <= _IN_DATAGRAM or (self._total <= IN_BAND and not self._pool.has_room(self._reader)):
                return True
        self.found.append(buffer)
        return False


def dumps(
    messenger: Messenger, value: Any, audience: Audience = ANYONE, roots: Roots | None = None, reader: str | None = None
) -> Body:
    """Take a snapshot of a value, for a message's body. `roots` names its parts for an error."""
    buffers = _SegmentBuffers(messenger.pool, reader) if reader else Buffers()
    pieces = (packer := _MessagePickler(audience, buffers)).dump_pieces(value, roots)
    return _body(messenger, pieces, list(map(_raw, packer.buffers)), reader)


def dumps_for(
    messenger: Messenger, address: str, value: Any, roots: Roots | None = None, is_routed: bool = False
) -> Body:
    """Like `dumps`, for one process. A body that `is_routed` should keep its place among the daemon's messages."""
    reader = address if address.startswith(messenger.daemon) and not is_routed else None
    if type(value) in QUICK:
        return dumps_plain(messenger, value, reader)
    return dumps(messenger, value, CONTROLLER if address == messenger.controller else ANYONE, roots, reader)


def dumps_plain(messenger: Messenger, value: Any, reader: str | None) -> Body:
    """Like `dumps`, for a value that is made of `ATOMS`."""
    data = pickle.dumps(value, 5)
    if len(data) <= _IN_DATAGRAM and len(data) <= config.current["codec_max_frame_length"]:
        return data
    return _body(messenger, [data], [], reader)


def dumps_in_band(value: Any, audience: Audience = ANYONE, roots: Roots | None = None) -> bytes:
    """Like `dumps`, for a value that is a part of a header."""
    _check(len(data := Pickler(audience).dumps(value, roots)), 0)
    return data


def _body(messenger: Messenger, pieces: list[Any], buffers: list[memoryview], reader: str | None) -> Body:
    _check(size := sum(map(len, pieces)), sum(map(len, buffers)))
    is_large = size > IN_BAND or (size > _IN_DATAGRAM and reader and messenger.pool.has_room(reader))
    if buffers or (is_large and reader is not None):
        return SharedBody.pack(pieces, buffers, messenger.pool, reader)
    return b"".join(pieces)


def _check(pickled: int, beside: int) -> None:
    if pickled > _LONGEST_PICKLE:
        raise ValueError("A message can hold 4 GiB outside its tensors and arrays. Send it as those, or in parts.")
    check_size(pickled + beside)


def loads(body: bytes | ReceivedBody) -> Any:
    return pickler.loads(body) if isinstance(body, bytes) else pickler.loads(*body.open())


def is_codec(code: CodeType) -> bool:
    """Say whether a stack with this code on it is pickling or unpickling a message."""
    return loads_outcome(code) or any(code is one.__code__ for one in (dumps, dumps_plain, dumps_in_band, loads))
