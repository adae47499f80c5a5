"""Values to message bodies and back. Only bytes from a peer that holds the key get here."""

from __future__ import annotations

import pickle
from types import CodeType
from typing import Any

from monarch_hpc import config
from monarch_hpc.runtime.base.future import loads_outcome
from monarch_hpc.runtime.messaging.messenger import Messenger
from monarch_hpc.runtime.pickling import pickler
from monarch_hpc.runtime.pickling.pickler import ANYONE, CONTROLLER, Audience, Pickler, Roots
from monarch_hpc.runtime.pickling.tensors import check_size
from monarch_hpc.runtime.sockets import bulk

Body = bytes | bulk.SharedBody
NONE = pickle.dumps(None, 5)
ATOMS = frozenset({int, float, str, bytes, bool, type(None)})

_LONGEST_PICKLE = (4 << 30) - (1 << 20)


def dumps(messenger: Messenger, value: Any, audience: Audience = ANYONE, roots: Roots | None = None) -> Body:
    """Take a snapshot of a value, for a message's body. `roots` names its parts for an error."""
    if type(value) in ATOMS:
        return dumps_plain(value)
    packer = Pickler(audience, True)
    body = _checked(packer.dumps(value, roots))
    if not (buffers := packer.buffers):
        return body
    check_size(len(body) + sum(buffer.raw().nbytes for buffer in buffers))
    return bulk.SharedBody.pack(body, buffers, messenger.pool)


def dumps_for(messenger: Messenger, address: str, value: Any, roots: Roots | None = None) -> Body:
    """Like `dumps`, for one process. The controller needs none of the script's definitions."""
    return dumps(messenger, value, CONTROLLER if address == messenger.controller else ANYONE, roots)


def dumps_plain(value: Any) -> bytes:
    """Like `dumps`, for a value that is made of `ATOMS`."""
    return _checked(pickle.dumps(value, 5))


def dumps_in_band(value: Any, audience: Audience = ANYONE, roots: Roots | None = None) -> bytes:
    """Like `dumps`, for a value that is a part of a header."""
    return _checked(Pickler(audience).dumps(value, roots))


def _checked(body: bytes) -> bytes:
    if len(body) > _LONGEST_PICKLE:
        raise ValueError("A message can hold 4 GiB outside its tensors and arrays. Send it as those, or in parts.")
    if len(body) > config.current["codec_max_frame_length"]:
        check_size(len(body))
    return body


def loads(body: Body) -> Any:
    if isinstance(body, bytes):
        return pickler.loads(body)
    return pickler.loads(body.manifest.pickle, body.buffers())


def is_codec(code: CodeType) -> bool:
    """Say whether a stack with this code on it is pickling or unpickling a message."""
    return loads_outcome(code) or any(code is one.__code__ for one in (dumps, dumps_plain, dumps_in_band, loads))
