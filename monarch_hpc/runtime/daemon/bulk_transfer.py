"""A daemon's handling of messages with bulk data: to the processes of its host, and to and from other daemons.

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

from monarch_hpc.runtime.protocol import wire
from monarch_hpc.runtime.sockets import bulk, streams
from monarch_hpc.runtime.sockets.file_pool import FilePool
from monarch_hpc.runtime.sockets.loop import Loop
from monarch_hpc.runtime.sockets.memory import File, write_all
from monarch_hpc.runtime.sockets.transport import datagram_socket, socket_files

_PIECE, _BUFFER = 4 << 20, 1 << 20
_PATIENCE = 30
_RETRY = 0.005
_LINK_ONLY = 60  # How long to use only the link after a plain connection has failed.


@dataclass
class _FileTransfer:
    peer: str
    offer: wire.Offer
    file: File
    listener: streams.OneShotListener | None = None
    in_pieces: bool = False
    then: list[Callable[[], None]] = field(default_factory=list)  # For when it is over.


class BulkTransfer:
    """Calls `arrived` with the name, frame and file of each message that has come from another host."""

    def __init__(
        self,
        loop: Loop,
        folder: str,
        post: Callable[[str, wire.Message], None],
        arrived: Callable[[str, bytes, File], None],
    ) -> None:
        self._loop, self._folder, self._post, self._arrived = loop, folder, post, arrived
        self.may_listen = True
        self._sender, self._pool = datagram_socket(), FilePool(loop.later)
        self._waiting: dict[str, deque[tuple[bytes, File]]] = {}
        self._transfers: dict[tuple[bytes, bool], _FileTransfer] = {}  # By id, and whether it leaves.
        self._link_only_until: dict[str, float] = {}

    def to_process(self, name: str, frame: bytes, file: File) -> None:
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
        keys = [key for key in (self._transfers if keys is None else keys) if key[1] and key in self._transfers]
        if keys:
            self._transfers[keys[0]].then.append(partial(self.when_sent, action, keys))
        else:
            action()

    def forget_process(self, name: str) -> None:
        self._waiting.pop(name, None)

    def forget_host(self, host: str) -> None:
        for key in [key for key, transfer in self._transfers.items() if transfer.peer == host]:
            self._forget(key)

    def close(self) -> None:
        self._sender.close()
        for key in list(self._transfers):
            self._forget(key)

    def _forget(self, key: tuple[bytes, bool]) -> None:
        if transfer := self._transfers.pop(key, None):
            if transfer.listener:
                transfer.listener.close()
            for action in transfer.then:
                self._loop.later(0, action)

    # Sending.

    def to_host(self, here: str, host: str, name: str, frame: bytes, file: File) -> None:
        transfer = _FileTransfer(host, wire.Offer(os.urandom(8), here, host, name, frame, file.used), file)
        self._transfers[transfer.offer.id, True] = transfer
        transfer.offer.dial_token = self._listen(transfer, here, _send_file, lambda _: None)
        self._post(wire.address(host), transfer.offer)

    def on_invite(self, invite: wire.Invite) -> None:
        if transfer := self._transfers.get((invite.id, True)):

            def then(worked: bool) -> None:
                if not worked:
                    self.on_fetch_piece(wire.FetchPiece(invite.id, 0))

            self._stream(transfer, partial(streams.dial, invite.dial_token), _send_file, then)

    def on_fetch_piece(self, fetch: wire.FetchPiece) -> None:
        if transfer := self._transfers.get((fetch.id, True)):
            if fetch.offset >= transfer.offer.size:
                return self._forget((fetch.id, True))
            size = min(_PIECE, transfer.offer.size - fetch.offset)
            piece = wire.Piece(fetch.id, fetch.offset, os.pread(transfer.file.fd, size, fetch.offset))
            self._post(wire.address(transfer.peer), piece)

    # Receiving.

    def on_offer(self, offer: wire.Offer) -> None:
        lease = self._pool.take(offer.size)
        transfer = self._transfers[offer.id, False] = _FileTransfer(offer.sender, offer, lease.file)
        receive = partial(_receive_file, lease.window)

        def then(worked: bool) -> None:
            if not transfer.in_pieces and (offer.id, False) in self._transfers:
                self._continue_from(transfer, offer.size if worked else 0)

        if offer.dial_token and not self._is_link_only(offer.sender):
            self._stream(transfer, partial(streams.dial, offer.dial_token), receive, then)
        elif dial_token := self._listen(transfer, offer.receiver, receive, then):
            self._post(wire.address(offer.sender), wire.Invite(offer.id, dial_token))
        else:
            then(False)

    def on_piece(self, piece: wire.Piece) -> None:
        if transfer := self._transfers.get((piece.id, False)):
            if not transfer.in_pieces:
                transfer.in_pieces, transfer.file = (
                    True,
                    File(used=transfer.offer.size),
                )  # A thread may still write to the old one.
                self._link_only_until[transfer.peer] = time.monotonic() + _LINK_ONLY
            if piece.offset == transfer.file.size():  # Both ends may have begun the fetching.
                write_all(transfer.file.fd, memoryview(piece.data), piece.offset)
                self._continue_from(transfer, piece.offset + len(piece.data))

    def _continue_from(self, transfer: _FileTransfer, offset: int) -> None:
        offer = transfer.offer
        self._post(wire.address(transfer.peer), wire.FetchPiece(offer.id, offset))
        if offset >= offer.size:
            self._forget((offer.id, False))
            self._arrived(offer.name, offer.frame, transfer.file)

    # Plain connections.

    def _is_link_only(self, host: str) -> bool:
        return self._link_only_until.get(host, 0) > time.monotonic()

    def _listen(self, transfer: _FileTransfer, here: str, move: Mover, then: Then) -> wire.DialToken | None:
        if self.may_listen and not self._is_link_only(transfer.peer):
            with contextlib.suppress(OSError):
                transfer.listener = listener = streams.OneShotListener(here)
                self._stream(transfer, partial(listener.accept, _PATIENCE), move, then)
                return listener.dial_token
        return None

    def _stream(self, transfer: _FileTransfer, connect: Callable[[], socket.socket], move: Mover, then: Then) -> None:
        def work(file: File) -> None:
            worked = False
            with contextlib.suppress(OSError), connect() as connection:
                streams.limit_silence(connection, _PATIENCE)
                move(connection, file, transfer.offer.size)
                worked = True
            self._loop.soon(partial(then, worked))

        threading.Thread(target=work, args=(transfer.file,), name="monarch-bulk", daemon=True).start()


Mover = Callable[[socket.socket, File, int], None]
Then = Callable[[bool], None]


def _send_file(connection: socket.socket, file: File, size: int) -> None:
    offset = 0
    while offset < size:
        offset += os.sendfile(connection.fileno(), file.fd, offset, size - offset)


def _receive_file(window: memoryview, connection: socket.socket, file: File, size: int) -> None:
    streams.receive_into(connection, window)
    # Writing from a buffer that stays in cache is faster than receiving into new pages, which must be cleared.
    buffer = memoryview(bytearray(min(_BUFFER, size - len(window))))
    for offset in range(len(window), size, _BUFFER):
        streams.receive_into(connection, buffer[: size - offset])
        write_all(file.fd, buffer[: size - offset], offset)
