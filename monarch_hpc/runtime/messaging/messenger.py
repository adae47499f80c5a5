"""This process's end of the network: its address, its sockets, and its watch on other processes.

Any thread sends, with no hop. Everything else belongs to the I/O thread, or to a waiter in its place (see `inbox`):
handlers and timers run there, must never block, and other threads reach them through `soon`.
"""

from __future__ import annotations

import itertools
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from monarch_hpc import config
from monarch_hpc.runtime.base import files, future
from monarch_hpc.runtime.base.locks import RLock
from monarch_hpc.runtime.messaging.inbox import Handlers, Inbox
from monarch_hpc.runtime.messaging.shortcuts import Shortcuts
from monarch_hpc.runtime.protocol import wire
from monarch_hpc.runtime.sockets import bulk
from monarch_hpc.runtime.sockets.file_pool import FilePool
from monarch_hpc.runtime.sockets.loop import Action, Timers
from monarch_hpc.runtime.sockets.memory import File
from monarch_hpc.runtime.sockets.transport import PeerSocket, Transport, socket_files

OnEnd = Callable[[wire.ExitReason, bool], None]  # Also told whether the whole host is gone.

_EXITING = "This process is exiting, and its meshes have been stopped."


class Sink(Protocol):
    """What a port number stands for: a pending call or a channel."""

    def deliver(self, rank: int, status: int, body: wire.Body) -> None: ...


def timeouts(connect: str = "message_delivery_timeout") -> wire.Timeouts:
    return wire.Timeouts(*map(config.seconds, ("host_timeout", "mesh_orphan_timeout", connect, "outage_timeout")))


class Messenger:
    """Does nothing until `start`."""

    def __init__(self) -> None:
        self.address = self.host = self.name = self.daemon = self.controller = self.folder = ""
        self.lock = RLock()  # Held to use a peer socket, and to number a message.
        self.ports: dict[int, Sink] = {}
        self.new_port = itertools.count(1).__next__
        self.timers = Timers()
        self.pool = FilePool(self.later)
        self._is_numbering = False
        self._cut_in: deque[tuple[Any, ...]] = deque()
        self._peer_sockets: dict[str, PeerSocket] = {}
        self._watching: dict[str, dict[str, list[OnEnd]]] = {}
        self._closed = ""
        self.is_daemon_alive: Callable[[], bool] = lambda: True  # A proc dies with its daemon.
        self._orphaned: wire.ExitReason | None = None

    def start(self, folder: str, host: str, name: str, controller: str, handlers: Handlers) -> None:
        """Make the sockets, and start the I/O thread. `handlers` says what it does with each kind of message."""
        self.folder, self._transport = folder, Transport()
        self.host, self.name, self.controller = host, name, controller
        self.address, self.daemon = wire.address(host, name), wire.address(host)
        self.inbox = Inbox(self._transport, folder, name, handlers, self.timers)
        self._shortcuts = Shortcuts(self, self._transport)
        handlers.update(self._shortcuts.handlers)
        self._connect(self.daemon)
        future.waits.runtime_locks += [self.lock, self.inbox.dispatch_lock]
        self.inbox.thread.start()
        self.post(self.daemon, wire.Arrived(self.name))
        os.register_at_fork(after_in_child=self._disown)

    def post(self, address: str, message: wire.Message) -> None:
        try:
            frame = wire.encode(message)
        except TypeError:  # Its body is no bytes.
            frame, body = bulk.detach(message)
            if body.needs_file():
                return self._post_file(address, frame, body.file)
        may_overtake = type(message) in wire.OVERTAKING
        with self.lock:
            peer_socket = self._peer_sockets.get(address)
            if peer_socket is None:
                if self._closed:
                    raise self._refusal()
                if address.startswith(self.daemon):
                    peer_socket = self._connect(address)
                    self.watch([address], lambda _: lambda *_: self._disconnect(address))
                elif may_overtake and self._shortcuts.send(address, frame):
                    return None
                else:
                    peer_socket, frame = self._peer_sockets[self.daemon], wire.encode(wire.Routed(address, frame))
                    address = self.daemon
            try:
                peer_socket.send(frame, may_overtake)
            except OSError:  # It has no descriptors for a new connection.
                self._post_by_daemon(address, frame)

    def in_order(self, send: Callable[..., None], *args: Any) -> None:
        """Run a function that numbers a message and sends it. Hold `lock`.

        A finalizer or signal handler may cut in on the thread that is doing so. Its message then goes right after.
        """
        if self._is_numbering:
            return self._cut_in.append((send, *args))
        try:
            self._is_numbering = True
            send(*args)
        finally:
            self._is_numbering = False
            while self._cut_in:
                self.in_order(*self._cut_in.popleft())

    def _refusal(self) -> BaseException:
        """At exit a daemon thread ends without a word, as Python is about to make it."""
        is_exiting = self._closed == _EXITING and threading.current_thread().daemon
        return (SystemExit if is_exiting else RuntimeError)(self._closed)

    def _post_by_daemon(self, address: str, frame: bytes) -> None:
        frame = frame if address == self.daemon else wire.encode(wire.Routed(address, frame))
        files.despite_shortage(lambda: self._peer_sockets[self.daemon].send(frame, False))

    def _post_file(self, address: str, frame: bytes, file: File) -> None:
        if self._closed:
            raise self._refusal()

        def send() -> None:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                bulk.send(sender, socket_files(self.folder, "")[2], address, frame, file)

        while self.is_daemon_alive():
            try:
                files.despite_shortage(send)
                return files.fill_reserve()
            except (FileNotFoundError, ConnectionError):  # The daemon is starting, or puts its socket back.
                time.sleep(0.005)

    @property
    def is_controller(self) -> bool:
        return self.name == wire.CONTROLLER

    def may_be_dialled(self, address: str) -> bool:
        """A controller's host is often a login node, which admits no connections."""
        host, name = wire.host_and_name(address)
        return name != wire.CONTROLLER and host != wire.host_and_name(self.controller)[0]

    def soon(self, action: Action) -> None:
        """Run an action on the I/O thread. This takes no lock, so finalizers may call it."""
        self.inbox.soon(action)

    def later(self, delay: float, action: Action) -> None:
        self.soon(lambda: self.timers.later(delay, action))

    def watch(
        self, addresses: Iterable[str], on_end: Callable[[str], OnEnd], limits: wire.Timeouts | None = None
    ) -> None:
        """Call `on_end(address)(...)` once on the I/O thread when a process or daemon is gone, or if it is already."""
        callbacks = {address: on_end(address) for address in addresses if address != self.address}
        limits = limits or timeouts()

        def subscribe() -> None:
            new: dict[str, list[str]] = {}
            for address, callback in callbacks.items():
                host, name = wire.host_and_name(address)
                self._watching.setdefault(host, {}).setdefault(name, []).append(callback)
                new.setdefault(host, []).append(name)
            if self._orphaned:
                self.lose_daemon(self._orphaned)
            elif new:
                self.post(self.daemon, wire.Watch(self.address, new, limits))

        self.soon(subscribe)

    def on_reply(self, reply: wire.Reply) -> None:
        if sink := self.ports.get(reply.port):
            sink.deliver(reply.rank, reply.status, reply.body)

    def on_answer(self, answer: wire.Answer) -> None:
        if sink := self.ports.get(answer.port):
            sink.deliver(answer.rank, answer.status, answer.body)

    def on_merged(self, merged: wire.Merged) -> None:
        if sink := self.ports.get(merged.port):
            for ranks, status, body in merged.parts:
                for rank in ranks if status != wire.ELSEWHERE else ():
                    sink.deliver(rank, status, body)

    def on_died(self, died: wire.Died) -> None:
        host, name = wire.host_and_name(died.address)
        for callback in self._watching.get(host, {}).pop(name, ()):
            callback(died.exit_reason, False)

    def on_host_lost(self, lost: wire.HostLost) -> None:
        for callbacks in self._watching.pop(lost.host, {}).values():
            for callback in callbacks:
                callback(lost.exit_reason, True)

    def lose_daemon(self, exit_reason: wire.ExitReason) -> None:
        """Without its own daemon a process can reach nobody, now or later."""
        self._orphaned = exit_reason
        for host in list(self._watching):
            self.on_host_lost(wire.HostLost(host, exit_reason))

    def _connect(self, address: str) -> PeerSocket:
        self._peer_sockets[address] = self._transport.peer_socket(self.folder, wire.host_and_name(address)[1])
        return self._peer_sockets[address]

    def _disconnect(self, address: str) -> None:
        with self.lock:
            self._peer_sockets.pop(address).close()

    def close(self) -> None:
        """Send what is queued, and stop."""
        if self._closed:
            return
        is_shut = self.inbox.close()
        self.post(self.daemon, wire.Leaving(self.name))
        with self.lock:
            self._closed = _EXITING
            peer_sockets, self._peer_sockets = self._peer_sockets, {}
            self._shortcuts.close()
            for address, peer_socket in peer_sockets.items():
                peer_socket.close(flush=not self.is_controller and address != self.address)
        if is_shut:
            self._transport.close()

    def _disown(self) -> None:
        self.lock = RLock()
        self._inherited, self._peer_sockets = self._peer_sockets, {}
        self._closed = "A forked child cannot use its parent's meshes. Start it with multiprocessing's `spawn` method."
