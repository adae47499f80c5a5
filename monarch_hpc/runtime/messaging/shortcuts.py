"""Direct connections between processes on different hosts that exchange many small messages.

A shortcut only makes a frame come sooner. The sender first leaves a copy in its host's spool, and the daemons carry
that like any other message. So a shortcut needs no acknowledgements, and neither a firewall, a broken connection nor
the sender's death loses anything. A receiver that gets only the copies gives the shortcut up.

A shortcut runs one way. Its key is made by the end that listens, and travels through the daemons. Processes on the
controller's host never listen, and nor do those at a site that limits ports.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import time
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from monarch_hpc.runtime.messaging.inbox import Handlers
from monarch_hpc.runtime.protocol import wire
from monarch_hpc.runtime.protocol.dedup import Dedup
from monarch_hpc.runtime.sockets import dial_tokens
from monarch_hpc.runtime.sockets.spool import FRAME_BYTES, Spool
from monarch_hpc.runtime.sockets.transport import OneWay, Transport

if TYPE_CHECKING:
    from monarch_hpc.runtime.messaging.messenger import Messenger

_BUSY = 64  # Messages to one process within a second.
_MOST = 32  # For each process and direction, so that a job's connections never grow with the square of its procs.
_PATIENCE = 0.25  # Seconds for which only copies may come.
_REST = 30  # Seconds before a shortcut is asked for again.


class _Outgoing(NamedTuple):
    socket: OneWay
    spool: Spool


@dataclass
class _Arrivals:
    dedup: Dedup = field(default_factory=Dedup)
    dialled: wire.DialToken | None = None
    deadline: float | None = None  # For the next frame on the shortcut, once a copy has come first.


class Shortcuts:
    """Those from and to one process. `send` and `close` need the messenger's lock; all else runs as its handlers do."""

    def __init__(self, messenger: Messenger, transport: Transport) -> None:
        self._messenger, self._transport, self._shortcut_socket = messenger, transport, messenger.inbox.shortcut_socket
        self._new_number = itertools.count().__next__
        self._counts: Counter[str] = Counter()
        self._count_until = 0.0
        self._asked: set[str] = set()
        self._watched: set[str] = set()
        self._offered: dict[str, OneWay] = {}
        self._outgoing: dict[str, _Outgoing] = {}
        self._arrivals: dict[str, _Arrivals] = {}
        self._dial_token: wire.DialToken | None = None
        self.handlers: Handlers = {
            wire.ShortcutAsked: self._on_asked,
            wire.ShortcutGranted: self._on_granted,
            wire.ShortcutRefused: self._on_refused,
            wire.ShortcutFrame: self._on_frame,
            wire.Copies: self._on_copies,
        }

    def close(self) -> None:
        for address in [*self._offered, *self._outgoing]:
            self._close_outgoing(address)

    def _may_listen(self, address: str) -> bool:
        return self._messenger.may_be_dialled(address) and "MONARCH_PORTS" not in os.environ

    def _watch(self, address: str) -> None:
        def forget(*_: object) -> None:
            self._watched.remove(address)
            self._asked.discard(address)
            self._close_outgoing(address)
            if arrivals := self._arrivals.pop(address, None):
                self._hang_up(arrivals)

        if address not in self._watched:
            self._watched.add(address)
            self._messenger.watch([address], lambda _: forget)

    # Sending.

    def send(self, address: str, frame: bytes) -> bool:
        """Say whether the frame is on its way. It must be one that may overtake others."""
        if len(frame) > FRAME_BYTES:
            return False
        if way := self._outgoing.get(address):
            sent = wire.encode(wire.ShortcutFrame(self._messenger.address, address, self._new_number(), frame))
            if way.spool.write(sent):
                way.socket.try_send(sent)
                return True
        elif address not in self._asked:
            self._count(address)
        return False

    def _count(self, address: str) -> None:
        if (now := time.monotonic()) > self._count_until:
            self._counts.clear()
            self._count_until = now + 1
        self._counts[address] += 1
        if self._counts[address] == _BUSY and len(self._asked) < _MOST:
            self._asked.add(address)
            self._messenger.soon(partial(self._ask, address))

    def _ask(self, address: str) -> None:
        messenger, dial_token = self._messenger, None
        self._watch(address)
        self._close_outgoing(address)
        if not (self._may_listen(address) or self._may_listen(messenger.address)):
            return
        socket = self._offered[address] = self._transport.one_way(sends=True)
        if not self._may_listen(address):
            with contextlib.suppress(OSError):  # The receiver then refuses.
                listener, dial_token = dial_tokens.listen_as(messenger.host)
                socket.serve(listener, dial_token)
        messenger.post(address, wire.ShortcutAsked(messenger.address, dial_token))

    def _on_granted(self, granted: wire.ShortcutGranted) -> None:
        if socket := self._offered.get(granted.receiver):
            with contextlib.suppress(OSError):  # Without the spool, the daemons go on carrying the messages.
                way = _Outgoing(socket, Spool(self._messenger.folder))
                if granted.dial_token:
                    socket.dial(granted.dial_token)
                self._outgoing[granted.receiver] = way
                del self._offered[granted.receiver]

    def _on_refused(self, refused: wire.ShortcutRefused) -> None:
        self._close_outgoing(refused.receiver)
        self._messenger.later(_REST, partial(self._asked.discard, refused.receiver))

    def _close_outgoing(self, address: str) -> None:
        with self._messenger.lock:
            if socket := self._offered.pop(address, None):
                socket.close()
            if way := self._outgoing.pop(address, None):
                way.socket.close()
                way.spool.close()

    # Receiving.

    def _on_asked(self, asked: wire.ShortcutAsked) -> None:
        messenger, sender = self._messenger, asked.sender
        reply: wire.Message = wire.ShortcutRefused(messenger.address)
        has_room = sender in self._arrivals or len(self._arrivals) < _MOST
        if has_room and self._may_listen(messenger.address) != bool(asked.dial_token):
            self._watch(sender)
            arrivals = self._arrivals.setdefault(sender, _Arrivals())
            self._hang_up(arrivals)
            messenger.inbox.open_shortcut_socket(self._is_new)
            with contextlib.suppress(OSError):
                if asked.dial_token:
                    self._shortcut_socket.dial(asked.dial_token)
                elif not self._dial_token:
                    listener, self._dial_token = dial_tokens.listen_as(messenger.host)
                    self._shortcut_socket.serve(listener, self._dial_token)
                arrivals.dialled, arrivals.deadline = asked.dial_token, None
                reply = wire.ShortcutGranted(messenger.address, self._dial_token)
        messenger.post(sender, reply)

    def _hang_up(self, arrivals: _Arrivals) -> None:
        if arrivals.dialled:
            self._shortcut_socket.hang_up(arrivals.dialled)
            arrivals.dialled = None
            self._messenger.soon(int)  # That may have used up the signal for another sender's frame.

    def _is_new(self, sent: wire.ShortcutFrame) -> bool:
        if (arrivals := self._arrivals.get(sent.sender)) is None:
            return False
        arrivals.deadline = None
        return arrivals.dedup.by_shortcut(sent.number)

    def _on_frame(self, sent: wire.ShortcutFrame) -> None:
        if self._is_new(sent):
            self._messenger.inbox.handle(sent.frame)

    def _on_copies(self, copies: wire.Copies) -> None:
        arrivals = self._arrivals.get(copies.sender) or _Arrivals()  # An ended sender's last copies still count.
        new = [frame for number, frame in copies.frames if arrivals.dedup.as_copy(number)]
        for frame in new:
            self._messenger.inbox.handle(frame)
        if new and arrivals.deadline is None:
            arrivals.deadline = time.monotonic() + _PATIENCE
        elif new and arrivals.deadline and time.monotonic() > arrivals.deadline:
            arrivals.deadline = math.inf
            self._hang_up(arrivals)
            self._messenger.post(copies.sender, wire.ShortcutRefused(self._messenger.address))
