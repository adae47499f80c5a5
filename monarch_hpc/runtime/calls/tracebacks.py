"""Exceptions as text that can travel: the user's frames only, with their source."""

from __future__ import annotations

import contextlib
import functools
import linecache
import re
import socket
import sys
import traceback
from types import TracebackType
from typing import Any

from monarch_hpc.runtime.base import frames
from monarch_hpc.runtime.messaging import codec
from monarch_hpc.runtime.pickling import exceptions, namespaces
from monarch_hpc.runtime.pickling.exceptions import stand_in, summary
from monarch_hpc.runtime.protocol import wire
from monarch_hpc.runtime.protocol.stats import printable

_BARE_FRAME = re.compile(r'^([ |]*)File "(.+)", line (\d+), in .*\n(?!\1  )', re.MULTILINE)
_NEED_MORE = (NameError, AttributeError, ImportError, exceptions.GROUP)  # For suggestions, or for their members.


class _Stack(tuple[Any, ...]):
    """A traceback, as a key that is equal for all that went the same way."""

    head: TracebackType | None

    def __new__(cls, head: TracebackType | None) -> _Stack:
        places, entry = [], head
        while entry:
            if not frames.is_runtime((code := entry.tb_frame.f_code).co_filename):
                places.append((code, code.co_filename, entry.tb_lasti))
            entry = entry.tb_next
        made = super().__new__(cls, places)
        made.head = head
        return made


@functools.lru_cache(256)
def _format_stack(stack: _Stack) -> str:
    """Finding the source and the place in it takes longer than a whole call."""
    head, stack.head = stack.head, None  # The cache must not keep the frames.
    whole = traceback.TracebackException(BaseException, BaseException(), head)
    return "".join(list(_without_runtime(whole).format())[:-1])


def _without_runtime(whole: traceback.TracebackException) -> traceback.TracebackException:
    parts = [whole]
    for part in parts:
        part.stack[:] = [frame for frame in part.stack if not frames.is_runtime(frame.filename)]
        parts += filter(None, (part.__cause__, part.__context__, *(getattr(part, "exceptions", None) or ())))
    return whole


def format_exception(error: BaseException) -> str:
    """Return an exception's traceback without the runtime's frames."""
    if error.__cause__ is None and error.__context__ is None and not isinstance(error, _NEED_MORE):
        text = (_format_stack(_Stack(error.__traceback__)) + "".join(exceptions.last_lines(error))).rstrip()
    else:
        text = "".join(_without_runtime(traceback.TracebackException.from_exception(error)).format()).rstrip()
    if isinstance(error, ModuleNotFoundError):
        text += (
            f"\n{socket.gethostname()} looked for {error.name!r} in {sys.path}. Install it there, put it on a shared "
            "file system, or send it with cloudpickle.register_pickle_by_value."
        )
    if isinstance(error, NameError) and namespaces.process.script:
        text += (
            "\nA proc gets a global of the script with the code that uses it, so define it before the spawn or call."
        )
    return printable(text)


def with_source(text: str) -> str:
    """Add the source lines that only this process has, such as those of a notebook's cells."""

    def add(frame: re.Match[str]) -> str:
        line = linecache.getline(frame[2], int(frame[3])).strip()
        return f"{frame[0]}{frame[1]}  {line}\n" if line else frame[0]

    return _BARE_FRAME.sub(add, text)


def capture(error: BaseException, call: str) -> wire.Raised:
    pickled = b""
    with contextlib.suppress(Exception):
        pickled = codec.dumps_in_band(error)
    return wire.Raised(call, pickled, summary(error), format_exception(error), socket.gethostname())


def restore(raised: wire.Raised) -> BaseException:
    """Return the exception itself, or a stand-in if it could not be pickled or loaded."""
    try:
        return codec.loads(raised.exception)
    except Exception:
        return stand_in(raised.summary)
