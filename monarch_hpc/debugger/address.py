"""What a debug server and its clients agree on: the settings, and the first and last bytes."""

from __future__ import annotations

import os

from monarch_hpc.errors import UsageError

DEFAULT_PORT = 27000
TOKEN_PROMPT, REFUSAL = b"token: ", b"Wrong token. `monarch debug --token` prints the right one.\n"

# Not every netcat passes the end of a stream on, so each side says it too: the client with a line of its own.
END_OF_INPUT, GOODBYE = "\x04", b"\x04"


def setting(name: str) -> str:
    return os.environ.get(f"MONARCH_DEBUG_SERVER_{name}", "").strip()


def chosen_port() -> int | None:
    if (protocol := setting("PROTOCOL").lower()) not in ("", "tcp"):
        raise UsageError(f"MONARCH_DEBUG_SERVER_PROTOCOL is {protocol!r}, but the only protocol is tcp. Unset it.")
    if not (text := setting("PORT")):
        return None
    if not (text.isdecimal() and len(text) < 6 and int(text) < 65536):
        raise UsageError(f"MONARCH_DEBUG_SERVER_PORT is {text!r}. Give a port from 1 to 65535, or 0 for a free one.")
    return int(text)
