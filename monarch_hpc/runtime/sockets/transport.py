"""Sockets.

Within a host, each process reads one ZeroMQ inbox in the daemon's private folder. Any other socket speaks CURVE, with
one secret on both ends, so a stranger's bytes never reach Python. No socket has a high-water mark, since ZeroMQ would
drop messages or block a relay at it; senders bound memory with credit instead.

Beside each inbox are two Unix datagram sockets. The one called the *datagram socket* wakes one thread where ZeroMQ
wakes three, so a small message that may overtake others takes it whenever it has room. The *fd socket* takes the
descriptors of `bulk` data. A `OneWay` socket is either end of a shortcut between hosts.
"""

from __future__ import annotations

import contextlib
import os
import resource
import socket
import time
from collections.abc import Callable
from typing import Any

import zmq
from zmq.utils import z85

from monarch_hpc.runtime.base import files, network
from monarch_hpc.runtime.protocol.link import CHUNK
from monarch_hpc.runtime.protocol.wire import DialToken

DATAGRAM_BYTES = 1 << 15
DONT_WAIT, Empty = int(zmq.DONTWAIT), zmq.Again  # In a flood, asking `readable` for each message doubles the cost.

# The subclass `zmq.Socket` wraps these in Python, which costs as much as the call.
_send: Any = zmq.backend.Socket.send
_recv: Any = zmq.backend.Socket.recv
_get: Any = zmq.backend.Socket.get
_EVENTS, _POLLIN, _POLLOUT, _SNDMORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.POLLOUT), int(zmq.SNDMORE)
_SLOWEST_COPY = 50e6  # Bytes a second.
_CONNECTION_FILES = 2  # A socket's own descriptor, and that of its connection.
_DATAGRAM_REST = 0.005  # After finding a datagram socket full. In a flood ZeroMQ is faster, since it sends in batches.


def socket_files(folder: str, name: str) -> tuple[str, str, str]:
    """Return the paths of a process's inbox, datagram socket and fd socket."""
    inbox = f"{folder}/{name or 'daemon'}"
    return inbox, f"{inbox}-dg", f"{inbox}-fd"


class Socket:
    """A socket for one thread at a time."""

    def __init__(self, raw: zmq.Socket[bytes]) -> None:
        self._raw = raw
        self.send: Callable[[bytes], None] = _send.__get__(raw)
        self.recv: Callable[..., bytes] = _recv.__get__(raw)

    def fileno(self) -> int:
        """A descriptor that signals changes, not levels: after it, or any send, receive until `readable` is false."""
        return self._raw.fileno()

    def readable(self) -> bool:
        return bool(_get(self._raw, _EVENTS) & _POLLIN)

    def try_send(self, frame: bytes) -> bool:
        """On a dialled socket, send and say whether it still works.

        ZeroMQ never reconnects after a peer has broken its protocol, and a plain `send` would then block for ever.
        """
        try:
            _send(self._raw, frame, DONT_WAIT)
        except zmq.Again:
            return False
        return True

    def send_to(self, peer: bytes, frame: bytes) -> bool:
        """On a listener, send to a peer and say whether it is connected."""
        try:
            _send(self._raw, peer, _SNDMORE)
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            return False
        _send(self._raw, frame)
        return True

    def recv_from(self) -> tuple[bytes, bytes]:
        return _recv(self._raw), _recv(self._raw)

    def bind(self, file: str) -> None:
        self._raw.bind(f"ipc://{file}")

    def close(self, flush: bool = False, longer: float = 0) -> None:
        """With `flush`, ZeroMQ goes on sending for a second and `longer`."""
        self._raw.close(linger=int((1 + longer) * 1000) if flush else 0)


class Dialled(Socket):
    """A connection to another daemon."""

    _monitor: zmq.Socket[bytes] | None = None

    def is_answered(self) -> bool:
        """Of a probe: say whether the other process has shaken hands. That takes nothing of its Python threads."""
        return bool(_get(self._raw, _EVENTS) & _POLLOUT)

    def watch(self) -> None:
        self._monitor = self._raw.get_monitor_socket(zmq.EVENT_DISCONNECTED, f"inproc://{os.urandom(8).hex()}")

    def was_closed(self) -> bool:
        """After `watch`: say whether the other end has closed a connection since the last question."""
        closed = False
        while self._monitor and _get(self._monitor, _EVENTS) & _POLLIN:
            closed = bool(self._monitor.recv_multipart())
        return closed

    def close(self, flush: bool = False, longer: float = 0) -> None:
        if self._monitor:
            self._raw.disable_monitor()
            self._monitor.close(linger=0)
        super().close(flush, longer)


class OneWay(Socket):
    """An end of shortcuts. It either serves or dials, and each connection has its dial token's secret for a key."""

    def serve(self, listener: socket.socket, dial_token: DialToken) -> None:
        listener.setblocking(False)
        _set(self._raw, **_curve(dial_token.secret, _url(dial_token), serves=True), use_fd=listener.detach())
        self._raw.bind(_url(dial_token))

    def dial(self, dial_token: DialToken) -> None:
        _set(self._raw, **_curve(dial_token.secret, _url(dial_token), serves=False))
        self._raw.connect(_url(dial_token))

    def hang_up(self, dial_token: DialToken) -> None:
        with contextlib.suppress(zmq.ZMQError):  # ZeroMQ has given the connection up itself.
            self._raw.disconnect(_url(dial_token))


def _url(dial_token: DialToken) -> str:
    return f"tcp://{network.join_port(dial_token.place, dial_token.port)}"


def _set(raw: zmq.Socket[bytes], **options: Any) -> None:
    for option, value in options.items():
        setattr(raw, option, value)


def _curve(key: bytes, url: str, serves: bool) -> dict[str, Any]:
    secret = z85.encode(key)
    public = zmq.curve_public(secret)
    # ZeroMQ lets in whoever knows the listener's public key, so that half is never shown either.
    role = {"curve_server": True} if serves else {"curve_serverkey": public, "curve_publickey": public}
    return {"curve_secretkey": secret, "maxmsgsize": 2 * CHUNK, "ipv6": "[" in url, **role}


class PeerSocket:
    """The way to another process of this host, which need not have started yet. For one thread at a time."""

    def __init__(self, connect: Callable[[], Socket], datagram_file: str) -> None:
        self._connect, self._datagram_file = connect, datagram_file
        self._socket: Socket | None = None
        self._datagrams: socket.socket | None = None
        self._rest_until = self._busy_until = 0.0

    def send(self, frame: bytes, may_overtake: bool) -> None:
        if may_overtake and len(frame) <= DATAGRAM_BYTES and (now := time.monotonic()) > self._rest_until:
            try:
                (self._datagrams or self._open_datagrams()).send(frame)
                return
            except OSError:
                self._rest_until = now + _DATAGRAM_REST
        if self._socket is None:
            self._socket = self._connect()
        if len(frame) > DATAGRAM_BYTES:
            self._busy_until = max(self._busy_until, time.monotonic()) + len(frame) / _SLOWEST_COPY
        self._socket.send(frame)

    def _open_datagrams(self) -> socket.socket:
        with datagram_socket() as datagrams:
            datagrams.connect(self._datagram_file)
            self._datagrams = datagrams.dup()
        return self._datagrams

    def close(self, flush: bool = False) -> None:
        """A later `send` connects again."""
        if self._datagrams:
            self._datagrams.close()
        if self._socket:
            self._socket.close(flush, max(self._busy_until - time.monotonic(), 0))
        self._datagrams = self._socket = None


def datagram_socket() -> socket.socket:
    datagrams = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    datagrams.setblocking(False)
    return datagrams


def restore_inbox(folder: str, name: str, inbox: Socket) -> socket.socket | None:
    """Put back the socket files that have been removed, and return the new fd socket if that was one.

    Senders that find no datagram socket use the inbox.
    """
    inbox_file, _, fd_file = socket_files(folder, name)
    if not os.path.exists(inbox_file):
        inbox.bind(inbox_file)
    if os.path.exists(fd_file):
        return None
    (fd_socket := datagram_socket()).bind(fd_file)
    return fd_socket


class Transport:
    """All the sockets of one process."""

    def __init__(self) -> None:
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        files.grow_table()
        files.fill_reserve()
        self._context = zmq.Context()
        self._context.max_sockets = 16384

    def _open(self, kind: int, **options: Any) -> zmq.Socket[bytes]:
        raw = self._context.socket(kind)
        _set(raw, sndhwm=0, rcvhwm=0, linger=0, backlog=4096, **options)
        return raw

    def _open_secure(self, kind: int, key: bytes, url: str, **options: Any) -> zmq.Socket[bytes]:
        return self._open(kind, **_curve(key, url, serves=kind == zmq.ROUTER), **options)

    def one_way(self, sends: bool) -> OneWay:
        return OneWay(self._open(zmq.PUSH if sends else zmq.PULL))

    def inbox(self, folder: str, name: str) -> tuple[Socket, socket.socket, socket.socket]:
        """Return this process's inbox, datagram socket and fd socket."""
        inbox_file, datagram_file, fd_file = socket_files(folder, name)
        raw, datagrams, fd_socket = self._open(zmq.PULL), datagram_socket(), datagram_socket()
        fd_socket.bind(fd_file)
        raw.bind(f"ipc://{inbox_file}")
        datagrams.bind(datagram_file)
        return Socket(raw), datagrams, fd_socket

    def peer_socket(self, folder: str, name: str) -> PeerSocket:
        inbox_file, datagram_file, _ = socket_files(folder, name)

        def connect() -> Socket:
            files.need_descriptors(_CONNECTION_FILES)  # ZeroMQ would try for ever, and say nothing.
            raw = self._open(zmq.PUSH, reconnect_ivl=2, reconnect_ivl_max=16)
            raw.connect(f"ipc://{inbox_file}")
            return Socket(raw)

        return PeerSocket(connect, datagram_file)

    def listen(self, url: str, key: bytes) -> tuple[Socket, str]:
        """Return a listener for other daemons, and the URL that it has bound."""
        url = _bindable(url)
        raw = self._open_secure(zmq.ROUTER, key, url, router_mandatory=True, router_handover=True)
        try:
            raw.bind(url)
        except zmq.ZMQError as error:
            raw.close()
            raise OSError(error.errno, f"Cannot listen on {url}: {error.strerror}") from None
        return Socket(raw), raw.last_endpoint.decode()  # type: ignore[union-attr]

    def dial(self, url: str, key: bytes, identity: bytes | None) -> Dialled:
        """With no identity, the socket is a probe, which sends nothing."""
        role = {"routing_id": identity} if identity else {"immediate": True}
        # The kernel spaces its own retries ever wider, and would miss the end of a short cut.
        raw = self._open_secure(zmq.DEALER, key, url, connect_timeout=1000, reconnect_ivl=50, **role)
        try:
            raw.connect(url)
        except zmq.ZMQError as error:
            raw.close()
            raise OSError(error.errno, error.strerror) from None
        return Dialled(raw)

    def close(self) -> None:
        """Wait for the sockets that were closed with `flush`. All others must be closed too."""
        self._context.term()


def _bindable(url: str) -> str:
    """ZeroMQ binds no host name, and takes over the socket file of a live listener."""
    scheme, _, place = url.partition("://")
    if scheme == "ipc":
        with socket.socket(socket.AF_UNIX) as probe:
            if not place.startswith("@") and probe.connect_ex(place) == 0:
                raise OSError(f"Cannot listen on {url}: another process does.")
        return url
    host, _, port = place.rpartition(":")
    if host == socket.gethostname().lower():
        return f"tcp://0.0.0.0:{port}"  # Here the name may mean loopback, while peers know it by another address.
    with contextlib.suppress(RuntimeError):
        return f"tcp://{network.get_sockaddr(host, int(port))}"
    return url
