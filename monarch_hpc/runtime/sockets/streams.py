"""Plain connections for bulk bytes, which CURVE is too slow for.

One end opens a listener for a single connection, and sends its dial token over the authenticated link. Only the bytes
of buffers travel this way, never a pickle. Like gloo's and NCCL's, they are not encrypted.
"""

from __future__ import annotations

import contextlib
import hmac
import select
import socket
import struct
import time

from monarch_hpc.runtime.protocol import wire
from monarch_hpc.runtime.sockets import dial_tokens

_HALF_SECRET = dial_tokens.SECRET_BYTES // 2
_STRANGERS = 64
CONNECT_TIMEOUT = 3


class OneShotListener:
    """Listens as `host`, which is this one, until a peer shows the first half of the secret."""

    def __init__(self, host: str) -> None:
        self._listener, self.dial_token = dial_tokens.listen_as(host)

    def accept(self, timeout: float) -> socket.socket:
        """Return that peer's connection, and close the listener."""
        deadline, poll = time.monotonic() + timeout, select.poll()
        callers: dict[int, socket.socket] = {}
        try:
            poll.register(self._listener, select.POLLIN)
            while ready := poll.poll(max(deadline - time.monotonic(), 0) * 1000):
                fd = ready[-1][0]
                if fd in callers:
                    poll.unregister(fd)
                    if self._knows_secret(caller := callers.pop(fd)):
                        return caller
                    caller.close()
                    continue
                caller = self._listener.accept()[0]
                callers[caller.fileno()] = caller
                poll.register(caller, select.POLLIN)
                if len(callers) > _STRANGERS:
                    poll.unregister(oldest := next(iter(callers)))
                    callers.pop(oldest).close()
            raise TimeoutError("Nobody connected.")
        finally:
            for caller in (*callers.values(), self._listener):
                caller.close()

    def _knows_secret(self, caller: socket.socket) -> bool:
        with contextlib.suppress(OSError):
            if hmac.compare_digest(caller.recv(_HALF_SECRET), self.dial_token.secret[:_HALF_SECRET]):
                caller.sendall(self.dial_token.secret[_HALF_SECRET:])
                return True
        return False

    def close(self) -> None:
        """Make `accept` raise, from any thread."""
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)


def dial(dial_token: wire.DialToken) -> socket.socket:
    """Connect to a listener. It must know the other half of the secret, or a stranger has taken over its port."""
    connection = socket.create_connection((dial_token.place, dial_token.port), CONNECT_TIMEOUT)
    try:
        connection.sendall(dial_token.secret[:_HALF_SECRET])
        if not hmac.compare_digest(connection.recv(_HALF_SECRET), dial_token.secret[_HALF_SECRET:]):
            raise ConnectionError("The other end does not know the token.")
    except BaseException:
        connection.close()
        raise
    connection.settimeout(None)
    return connection


def limit_silence(connection: socket.socket, seconds: float) -> None:
    """Let a blocking call fail after so long. Python's own timeout would take the GIL back for each packet."""
    limit = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6) + 1)
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        connection.setsockopt(socket.SOL_SOCKET, option, limit)


def receive_into(connection: socket.socket, memory: memoryview) -> None:
    """Fill `memory` from a connection, or raise `ConnectionError`."""
    while memory:
        size = connection.recv_into(memory, 0, socket.MSG_WAITALL)
        if not size:
            raise ConnectionError("The connection closed in the middle of a transfer.")
        memory = memory[size:]
