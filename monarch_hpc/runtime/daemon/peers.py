"""A daemon's links to other daemons: dialling, accepting, and telling when a host is lost.

Slow is not dead. A silent peer is waited for, up to `outage_timeout`, in two cases. Its process may still answer a
probe, so that only its loop is held up, as by a stalled file system. Or all the hosts of a job may be silent at once,
which points to the way there; the controller then asks the scheduler.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable

from monarch_hpc.errors import UsageError
from monarch_hpc.runtime.base import keys
from monarch_hpc.runtime.protocol import wire
from monarch_hpc.runtime.protocol.link import Link
from monarch_hpc.runtime.sockets.loop import Loop
from monarch_hpc.runtime.sockets.transport import Dialled, Socket, Transport

TICK = 0.25
_REDIAL_TICKS = 12
_WATCHED = 16  # Watching a connection takes descriptors, and more hosts than this do not all die at once.
_OTHER_VERSION = "runs another version of monarch-hpc"  # This is all that a daemon of version 1 says.
_OTHER_VERSION_WITH_ADVICE = (
    f"{_OTHER_VERSION}. Start the workers again from the controller's environment. "
    "If they are a server's, end it with `monarch kill` and create a new one."
)


class _Peer:
    """One link. The end that dialled has a socket of its own; the other end answers through the listener."""

    def __init__(self, peers: Peers, hosts: list[str], timeouts: wire.Timeouts, id: bytes | None = None) -> None:
        self.hosts, self.timeouts = hosts, timeouts
        self.accepted = self.open = id is not None
        self.id = id or b"L" + os.urandom(12)
        self.key_file = wire.url_and_key(hosts[0])[1] if hosts else ""
        self.key: bytes | None = None
        self.socket: Dialled | None = None
        self.probe: Dialled | None = None
        self.beside: str | None = None  # Of a controller, as in `wire.Guard`.
        self.is_controller = self.suspended = self.has_hung_up = False
        self.silent = self.quiet = 0  # Ticks since a frame came, and since a beat left.
        self.missed = 0  # Those of the silence that nothing explains.
        self.link = Link(lambda frame: peers.transmit(self, frame) if self.open else None, peers.deliver)

    def patience(self) -> float:
        if not self.open:
            return self.timeouts.connect
        if not self.is_controller or self.has_hung_up:
            return self.timeouts.silence
        # A stalled login node must not cost a job its procs as readily as a stalled node fails a call.
        return max(self.timeouts.orphan, self.timeouts.silence, self.timeouts.outage * (self.beside == ""))

    def note_hang_up(self) -> None:
        """A process that dies closes its connections. Long into a silence, so may TCP itself."""
        self.has_hung_up |= self.silent * TICK <= self.timeouts.silence

    def end_probe(self) -> None:
        if self.probe:
            self.probe.close()
            self.probe = None


def _place(peer: _Peer) -> str:
    return wire.url_and_key(peer.hosts[0])[0] if peer.hosts else "its address"


class Peers:
    """Carries frames to named processes on other hosts: once and in order, or `lost` is called for the host."""

    def __init__(
        self,
        loop: Loop,
        transport: Transport,
        urls: Iterable[str],
        key_file: str,
        deliver: Callable[[str, bytes], None],
        lost: Callable[[str, wire.ExitReason], None],
    ) -> None:
        self._loop, self._transport, self.deliver, self._lost = loop, transport, deliver, lost
        self._key_file, self._key = os.path.abspath(key_file), keys.read_key(key_file)
        self._listener, self.url = self._listen(urls)
        self.aliases: set[str] = set()  # What processes call this host.
        self.is_controller = False
        self.timeouts = wire.Timeouts()
        self._by_host: dict[str, _Peer] = {}
        self._by_id: dict[bytes, _Peer] = {}
        self._guards: dict[str, tuple[wire.Guard, Callable[[wire.Outage], None]]] = {}  # By key file, as is the next.
        self._outages: set[str] = set()
        loop.add_socket(self._listener, self._on_listener)
        loop.every(TICK, self._tick)

    def _listen(self, urls: Iterable[str]) -> tuple[Socket, str]:
        failure = OSError("There is no address to listen on.")
        for url in urls:
            try:
                return self._transport.listen(url, self._key)
            except OSError as error:
                failure = error
        raise failure

    def send(self, host: str, name: str, frame: bytes) -> None:
        (self._by_host.get(host) or self._add(host)).link.send(name, frame)

    def set_timeouts(self, hosts: Iterable[str], timeouts: wire.Timeouts) -> None:
        self.timeouts = timeouts
        for host in hosts:
            if peer := self._by_host.get(host):
                peer.timeouts = timeouts

    def guard(self, guard: wire.Guard, tell: Callable[[wire.Outage], None]) -> None:
        self._guards[guard.key_file] = guard, tell

    def give_up(self, message: wire.GiveUp) -> None:
        for peer in list(self._by_id.values()) if message.key_file in self._outages else ():
            if peer.key_file == message.key_file:
                self._lose(peer, f"has not answered at {_place(peer)}, and {message.reason}.")

    def announce_suspension(self) -> None:
        """Tell peers not to count the silence that follows."""
        for peer in self._by_id.values():
            peer.link.beat(suspended=True)

    def close(self, reason: str, orderly: bool) -> None:
        for peer in list(self._by_id.values()):
            self._remove(peer, wire.Bye(reason, orderly))
        self._listener.close(flush=True)

    def transmit(self, peer: _Peer, message: wire.Message) -> None:
        if peer.accepted:
            if not self._listener.send_to(peer.id, wire.encode(message)):
                peer.note_hang_up()
            self._loop.touched.add(self._listener)
        elif peer.socket:
            self._loop.touched.add(peer.socket)
            if not peer.socket.try_send(wire.encode(message)):
                self._hang_up(peer)  # A later tick dials again.

    def _add(self, host: str) -> _Peer:
        peer = self._by_host[host] = _Peer(self, [host], self.timeouts)
        self._by_id[peer.id] = peer
        self._dial(peer)
        return peer

    def _connect(self, peer: _Peer, host: str, identity: bytes | None) -> Dialled:
        """A key is read once, since its file system may have stalled by the time that it is needed again."""
        url, key_file = wire.url_and_key(host)
        peer.key = peer.key or (self._key if key_file == self._key_file else keys.read_key(key_file or keys.user_key()))
        return self._transport.dial(url, peer.key, identity)

    def _dial(self, peer: _Peer) -> None:
        self._hang_up(peer)
        try:
            peer.socket = socket = self._connect(peer, peer.hosts[0], peer.id)
        except FileNotFoundError:
            return  # The key of a controller's daemon never leaves its machine. That daemon will dial us.
        except (OSError, UsageError) as error:
            text = f"cannot be dialled at {_place(peer)}: {error}"
            self._loop.later(0, lambda: self._lose(peer, text))
            return
        if peer.key_file in self._guards and len(self._by_id) <= _WATCHED:
            socket.watch()
        self._loop.add_socket(socket, lambda: self._on_frame(peer, wire.decode(socket.recv())))
        self._greet(peer)

    def _greet(self, peer: _Peer) -> None:
        peer.quiet = 0
        if peer.open:
            peer.link.beat()
        else:
            beside = self._guards[peer.key_file][0].beside if peer.key_file in self._guards else None
            hello = wire.Hello(wire.VERSION, sorted(self.aliases), self.is_controller, peer.timeouts, beside)
            self.transmit(peer, hello)

    def _hang_up(self, peer: _Peer, flush: bool = False) -> None:
        if peer.socket:
            self._loop.remove_socket(peer.socket)
            peer.socket.close(flush)
            peer.socket = None

    def _on_listener(self) -> None:
        id, frame = self._listener.recv_from()
        try:
            message = wire.decode(frame)
        except wire.Malformed:
            message = None
        if peer := self._by_id.get(id):
            self._on_frame(peer, message)
        elif isinstance(message, wire.Hello) and message.version == wire.VERSION:
            self._accept(id, message)
        elif not isinstance(message, wire.Bye):
            known = isinstance(message, wire.Data | wire.Beat)
            why = "has restarted, or gave this link up" if known else _OTHER_VERSION_WITH_ADVICE
            self._listener.send_to(id, wire.encode(wire.Bye(why, False)))

    def _accept(self, id: bytes, hello: wire.Hello) -> None:
        peer = self._by_id[id] = _Peer(self, hello.hosts, hello.timeouts, id)
        peer.is_controller, peer.beside = hello.is_controller, hello.beside
        peer.link.beat()
        for host in hello.hosts:
            waiting = self._by_host.setdefault(host, peer)
            if not waiting.open:
                self._by_host[host] = peer
                peer.link.adopt(waiting.link)
                if not waiting.socket:  # Or both ends have dialled at once, and the other may have accepted this too.
                    self._remove(waiting)

    def _on_frame(self, peer: _Peer, message: wire.Message | None) -> None:
        peer.silent = peer.missed = 0
        peer.has_hung_up = False
        if type(message) is wire.Data or type(message) is wire.Beat:
            peer.suspended = type(message) is wire.Beat and message.suspended
            if not peer.open:
                peer.open = True
                peer.link.resend()
            peer.link.receive(message)
        elif isinstance(message, wire.Bye):
            reason = _OTHER_VERSION_WITH_ADVICE if message.reason == _OTHER_VERSION else message.reason
            self._lose(peer, reason, message.orderly)

    def _tick(self) -> None:
        peers = list(self._by_id.values())
        heard = {peer.key_file for peer in peers if peer.silent * TICK <= peer.timeouts.silence / 2}
        cut_off = {key_file for key_file, (guard, _) in self._guards.items() if not guard.beside} - heard
        outages = set()
        for peer in peers:
            peer.silent += 1
            peer.quiet += 1
            if peer.socket and peer.socket.was_closed():
                peer.note_hang_up()
            if peer.suspended or peer.id not in self._by_id:
                continue
            waits = peer.open and peer.key_file in cut_off and not peer.has_hung_up
            peer.missed = 0 if waits else peer.missed + 1
            if waits and peer.silent * TICK > peer.timeouts.silence:
                outages.add(peer.key_file)
            self._check(peer)
        for key_file in outages ^ self._outages:
            ended = "back" if key_file in heard else "lost"
            self._guards[key_file][1](wire.Outage(key_file, "began" if key_file in outages else ended))
        self._outages = outages

    def _check(self, peer: _Peer) -> None:
        limit = peer.patience()
        if peer.missed * TICK <= limit:
            limit = max(limit, peer.timeouts.outage)
        if peer.silent * TICK > limit:
            if not peer.open and self._by_host.get(peer.hosts[0]) is not peer:  # The host has dialled us instead.
                return self._remove(peer)
            advice = "" if peer.open else " Check that a worker runs there, that no firewall hides it, and its key."
            return self._lose(peer, f"has not answered at {_place(peer)} for {limit:g} s.{advice}")
        if not (peer.accepted or peer.socket) and peer.silent % _REDIAL_TICKS == 0:
            self._dial(peer)
        elif peer.quiet * TICK >= min(1, peer.timeouts.silence / 4):
            self._greet(peer)
        if peer.open:
            self._probe(peer)

    def _probe(self, peer: _Peer) -> None:
        """Find out whether a silent peer's process lives. For a controller in a job, that of its node stands in."""
        period = max(2, min(_REDIAL_TICKS, int(peer.timeouts.silence / TICK / 3)))
        if peer.silent < period:
            peer.end_probe()
        elif peer.probe and peer.probe.is_answered():
            peer.end_probe()
            if not (peer.accepted and peer.has_hung_up):  # Or the answer is from another process than the peer.
                peer.missed = 0
            if not peer.accepted and peer.silent >= _REDIAL_TICKS:
                self._dial(peer)  # After a cut, a new connection is up long before TCP retries the old one.
        elif peer.silent % period == 0 and peer.hosts and peer.beside != "":
            peer.end_probe()
            with contextlib.suppress(OSError, UsageError):
                peer.probe = self._connect(peer, peer.beside or peer.hosts[0], None)

    def _remove(self, peer: _Peer, bye: wire.Bye | None = None) -> None:
        if bye:
            self.transmit(peer, bye)
        self._hang_up(peer, flush=peer.open and peer.silent < _REDIAL_TICKS)
        peer.end_probe()
        self._by_id.pop(peer.id, None)
        for host in peer.hosts:
            if self._by_host.get(host) is peer:
                del self._by_host[host]

    def _lose(self, peer: _Peer, text: str, orderly: bool = False) -> None:
        if peer.id not in self._by_id:
            return
        # Frames in both directions may be gone, so neither end may go on as if nothing had happened.
        for other in list(self._by_id.values()):
            if other is peer or not set(peer.hosts).isdisjoint(other.hosts):
                self._remove(other, wire.Bye("gave this link up", False))
        for host in peer.hosts:
            self._lost(host, wire.ExitReason(peer.id.hex(), text, orderly=orderly))
