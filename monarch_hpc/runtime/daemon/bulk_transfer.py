"""A daemon's handling of messages with bulk data: to the nodes of its host, and to and from other daemons.

Between hosts the frame goes over the link, and the file over a plain connection, on a thread. A controller's daemon
always dials, since nothing may be able to reach it. If the connection fails, as behind a firewall, the receiver fetches
the file over the link in pieces.
"""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from monarch_hpc.runtime.protocol import wire
from monarch_hpc.runtime.sockets import bulk, streams
from monarch_hpc.runtime.sockets.loop import Loop
from monarch_hpc.runtime.sockets.transport import datagram_socket, socket_files

_PIECE, _BUFFER = 4 << 20, 1 << 20
_PATIENCE = 30
_RETRY = 0.005
_SHUN = 60  # How long to use only the link after a plain connection has failed.


@dataclass
class _Shipment:
    peer: str
    offer: wire.Offer
    file: bulk.File
    door: streams.Door | None = None
    in_pieces: bool = False
    then: list[Callable[[], None]] = field(default_factory=list)  # For when it is over.


class Shipping:
    """Calls `arrived` with the name, frame and file of each message that has come from another host."""

    def __init__(
        self,
        loop: Loop,
        folder: str,
        post: Callable[[str, wire.Message], None],
        arrived: Callable[[str, bytes, bulk.File], None],
    ) -> None:
        self._loop, self._folder, self._post, self._arrived = loop, folder, post, arrived
        self.may_listen = True
        self._sender, self._pool = datagram_socket(), bulk.Pool(loop.later)
        self._waiting: dict[str, deque[tuple[bytes, bulk.File]]] = {}
        self._shipments: dict[tuple[bytes, bool], _Shipment] = {}  # By id, and whether it leaves.
        self._shunned: dict[str, float] = {}
        self.handlers: dict[type, Callable[[Any], None]] = {
            wire.Offer: self._on_offer,
            wire.Invite: self._on_invite,
            wire.Fetch: self._on_fetch,
            wire.Piece: self._on_piece,
        }

    def to_node(self, name: str, frame: bytes, file: bulk.File) -> None:
        queue = self._waiting.setdefault(name, deque())
        queue.append((frame, file))
        if len(queue) == 1:
            self._hand_over(name)

    def _hand_over(self, name: str) -> None:
        queue = self._waiting.get(name)
        try:
            while queue:
                bulk.send(self._sender, socket_files(self._folder, name)[2], "", *queue[0])
                queue.popleft()
        except OSError:  # It has not started, or is behind.
            self._loop.later(_RETRY, partial(self._hand_over, name))

    def holds_for(self, name: str) -> bool:
        return bool(self._waiting.get(name))

    def when_handed_over(self, name: str, action: Callable[[], None]) -> None:
        self._loop.later(_RETRY, lambda: self.when_handed_over(name, action) if self.holds_for(name) else action())

    def when_sent(self, action: Callable[[], None], keys: list[tuple[bytes, bool]] | None = None) -> None:
        """Run an action once the files that are now leaving have arrived, or are lost."""
        keys = [key for key in (self._shipments if keys is None else keys) if key[1] and key in self._shipments]
        if keys:
            self._shipments[keys[0]].then.append(partial(self.when_sent, action, keys))
        else:
            action()

    def forget_node(self, name: str) -> None:
        self._waiting.pop(name, None)

    def forget_host(self, host: str) -> None:
        for key in [key for key, shipment in self._shipments.items() if shipment.peer == host]:
            self._forget(key)

    def close(self) -> None:
        self._sender.close()
        for key in list(self._shipments):
            self._forget(key)

    def _forget(self, key: tuple[bytes, bool]) -> None:
        if shipment := self._shipments.pop(key, None):
            if shipment.door:
                shipment.door.close()
            for action in shipment.then:
                self._loop.later(0, action)

    # Sending.

    def to_host(self, here: str, host: str, name: str, frame: bytes, file: bulk.File) -> None:
        shipment = _Shipment(host, wire.Offer(os.urandom(8), here, host, name, frame, file.size()), file)
        self._shipments[shipment.offer.id, True] = shipment
        shipment.offer.ticket = self._open_door(shipment, here, _send_file, lambda _: None)
        self._post(wire.address(host), shipment.offer)

    def _on_invite(self, invite: wire.Invite) -> None:
        if shipment := self._shipments.get((invite.id, True)):

            def then(worked: bool) -> None:
                if not worked:
                    self._on_fetch(wire.Fetch(invite.id, 0))

            self._stream(shipment, partial(streams.knock, invite.ticket), _send_file, then)

    def _on_fetch(self, fetch: wire.Fetch) -> None:
        if shipment := self._shipments.get((fetch.id, True)):
            if fetch.offset >= shipment.offer.size:
                return self._forget((fetch.id, True))
            piece = wire.Piece(fetch.id, fetch.offset, os.pread(shipment.file.fd, _PIECE, fetch.offset))
            self._post(wire.address(shipment.peer), piece)

    # Receiving.

    def _on_offer(self, offer: wire.Offer) -> None:
        shipment = self._shipments[offer.id, False] = _Shipment(offer.sender, offer, self._pool.take(offer.size))

        def then(worked: bool) -> None:
            if not shipment.in_pieces and (offer.id, False) in self._shipments:
                self._continue_from(shipment, offer.size if worked else 0)

        if offer.ticket and not self._shuns(offer.sender):
            self._stream(shipment, partial(streams.knock, offer.ticket), _receive_file, then)
        elif ticket := self._open_door(shipment, offer.receiver, _receive_file, then):
            self._post(wire.address(offer.sender), wire.Invite(offer.id, ticket))
        else:
            then(False)

    def _on_piece(self, piece: wire.Piece) -> None:
        if shipment := self._shipments.get((piece.id, False)):
            if not shipment.in_pieces:
                shipment.in_pieces, shipment.file = True, bulk.File()  # A thread may still write to the old one.
                self._shunned[shipment.peer] = time.monotonic() + _SHUN
            if piece.offset == shipment.file.size():  # Both ends may have begun the fetching.
                bulk.write_all(shipment.file.fd, memoryview(piece.data), piece.offset)
                self._continue_from(shipment, piece.offset + len(piece.data))

    def _continue_from(self, shipment: _Shipment, offset: int) -> None:
        offer = shipment.offer
        self._post(wire.address(shipment.peer), wire.Fetch(offer.id, offset))
        if offset >= offer.size:
            self._forget((offer.id, False))
            self._arrived(offer.name, offer.frame, shipment.file)

    # Plain connections.

    def _shuns(self, host: str) -> bool:
        return self._shunned.get(host, 0) > time.monotonic()

    def _open_door(self, shipment: _Shipment, here: str, move: Mover, then: Then) -> wire.Ticket | None:
        if self.may_listen and not self._shuns(shipment.peer):
            with contextlib.suppress(OSError):
                shipment.door = door = streams.Door(here)
                self._stream(shipment, partial(door.accept, _PATIENCE), move, then)
                return door.ticket
        return None

    def _stream(self, shipment: _Shipment, connect: Callable[[], socket.socket], move: Mover, then: Then) -> None:
        def work(file: bulk.File) -> None:
            worked = False
            with contextlib.suppress(OSError), connect() as connection:
                streams.limit_silence(connection, _PATIENCE)
                move(connection, file, shipment.offer.size)
                worked = True
            self._loop.soon(partial(then, worked))

        threading.Thread(target=work, args=(shipment.file,), name="monarch-bulk", daemon=True).start()


Mover = Callable[[socket.socket, bulk.File, int], None]
Then = Callable[[bool], None]


def _send_file(connection: socket.socket, file: bulk.File, size: int) -> None:
    offset = 0
    while offset < size:
        offset += os.sendfile(connection.fileno(), file.fd, offset, size - offset)


def _receive_file(connection: socket.socket, file: bulk.File, size: int) -> None:
    if file.window:
        return streams.receive_into(connection, file.window)
    # Writing from a buffer that stays in cache is faster than receiving into new pages, which must be cleared.
    buffer = memoryview(bytearray(_BUFFER))
    for offset in range(0, size, _BUFFER):
        streams.receive_into(connection, buffer[: size - offset])
        bulk.write_all(file.fd, buffer[: size - offset], offset)
