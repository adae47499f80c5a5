"""Exceptions as text that can travel: the user's frames only, with their source."""

from __future__ import annotations

import contextlib
import linecache
import re
import socket
import sys
import traceback

from monarch_hpc.runtime.base import frames
from monarch_hpc.runtime.messaging import codec
from monarch_hpc.runtime.pickling import namespaces
from monarch_hpc.runtime.pickling.exceptions import stand_in, summary
from monarch_hpc.runtime.protocol import wire
from monarch_hpc.runtime.protocol.stats import printable

_BARE_FRAME = re.compile(r'^([ |]*)File "(.+)", line (\d+), in .*\n(?!\1  )', re.MULTILINE)


def format_exception(error: BaseException) -> str:
    """Return an exception's traceback without the runtime's frames."""
    whole = traceback.TracebackException.from_exception(error)
    parts = [whole]
    for part in parts:
        part.stack[:] = [frame for frame in part.stack if not frames.is_runtime(frame.filename)]
        parts += filter(None, (part.__cause__, part.__context__, *(getattr(part, "exceptions", None) or ())))
    text = "".join(whole.format()).rstrip()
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
