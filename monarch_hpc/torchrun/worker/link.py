"""The socket between an agent and a process that it has started. Each packet is a JSON object."""

from __future__ import annotations

import contextlib
import json
import os
import select
import socket
import struct
from collections.abc import Sequence
from typing import Any

Message = dict[str, Any]

VARIABLE = "MONARCH_RANK_LINK"
STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
_LONGEST = 1 << 18


class RankLink:
    def __init__(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self.fd, self._inode = fd, os.fstat(fd).st_ino

    @classmethod
    def pair(cls) -> tuple[RankLink, RankLink]:
        one, other = socket.socketpair(type=socket.SOCK_SEQPACKET)
        return cls(one.detach()), cls(other.detach())

    @classmethod
    def inherited(cls) -> RankLink | None:
        """Return the link that `VARIABLE` names, if a program in between has not closed it."""
        with contextlib.suppress(KeyError, OSError):
            fd, inode = map(int, os.environ.pop(VARIABLE).split())
            return cls(fd) if os.fstat(fd).st_ino == inode else None
        return None

    def variable(self) -> dict[str, str]:
        return {VARIABLE: f"{self.fd} {self._inode}"}

    def _socket(self) -> socket.socket:
        """A script may close descriptors that are not its own, and get their numbers for its files."""
        if os.fstat(self.fd).st_ino != self._inode:
            raise ConnectionError
        borrowed = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, self.fd)
        borrowed.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
        return borrowed

    def send(self, fds: Sequence[int] = (), **message: Any) -> bool:
        """Say whether it has gone. It does not if it is too long, or if the other end is closed."""
        with contextlib.suppress(OSError):
            borrowed, rights = self._socket(), struct.pack(f"{len(fds)}i", *fds)
            try:
                extra = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)] if fds else []
                borrowed.sendmsg([json.dumps(message).encode()], extra, socket.MSG_NOSIGNAL)
            finally:
                borrowed.detach()
            return True
        return False

    def receive(self) -> Message | None:
        """Wait for a message, whose `fds` are the descriptors that came with it. Return None at the end."""
        with contextlib.suppress(OSError):
            borrowed = self._socket()
            try:
                data, fds, _, _ = socket.recv_fds(borrowed, _LONGEST, 3)
            finally:
                borrowed.detach()
            return {**json.loads(data), "fds": fds} if data else None
        return None

    def is_readable(self, timeout: float = 0) -> bool:
        poll = select.poll()
        poll.register(self.fd, select.POLLIN)
        return bool(poll.poll(timeout * 1000))

    def close(self) -> None:
        if self.fd >= 0:
            os.close(self.fd)
            self.fd = -1
