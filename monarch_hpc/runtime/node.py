"""This process as a node: its address, its sockets, and the I/O thread that reads its inbox.

Any thread sends, with no hop. Everything else belongs to the I/O thread: handlers and timers run there, must never
block, and other threads reach them through `soon`.
"""

from __future__ import annotations

import itertools
import os
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeVar

from monarch_hpc import config
from monarch_hpc.runtime import wire
from monarch_hpc.runtime.loop import Action, Timers, guarded
from monarch_hpc.runtime.transport import Again, Socket, Transport, inbox_url

Handler = TypeVar("Handler", bound=Callable[[Any], None])
OnEnd = Callable[[wire.Ending, bool], None]  # Also told whether the whole host is gone.

_WAKE = wire.encode(wire.Wake())
_handlers: dict[type, Callable[[Any], None]] = {wire.Wake: lambda _: None}


class Sink(Protocol):
    """What a port number stands for: a pending call or a channel."""

    def deliver(self, rank: int, status: int, body: bytes) -> None: ...


def handles(kind: type[wire.Message]) -> Callable[[Handler], Handler]:
    """Have the I/O thread call the decorated function for each message of a kind."""

    def register(handler: Handler) -> Handler:
        _handlers[kind] = handler
        return handler

    return register


def timeouts(connect: str = "message_delivery_timeout") -> wire.Timeouts:
    return wire.Timeouts(*map(config.seconds, ("host_timeout", "mesh_orphan_timeout", connect)))


class Node:
    """Does nothing until `start`."""

    def __init__(self) -> None:
        self.address = self.host = self.name = self.daemon = self.controller = ""
        self.lock = threading.RLock()  # Held to use an outlet, and to number a message.
        self.ports: dict[int, Sink] = {}
        self.new_port = itertools.count(1).__next__
        self.timers = Timers()
        self._outlets: dict[str, Socket] = {}
        self._posted: deque[Action] = deque()
        self._watching: dict[str, dict[str, list[OnEnd]]] = {}
        self._closed = ""
        self._orphaned: wire.Ending | None = None

    def start(self, folder: str, host: str, name: str, controller: str) -> None:
        self._folder, self._transport = folder, Transport()
        self.host, self.name, self.controller = host, name, controller
        self.address, self.daemon = wire.address(host, name), wire.address(host)
        self._inbox = self._transport.inbox(inbox_url(folder, name))
        for address in (self.address, self.daemon):
            self._connect(address)
        self._thread = threading.Thread(target=self._serve, name="monarch-io", daemon=True)
        self._thread.start()
        os.register_at_fork(after_in_child=self._disown)

    def post(self, address: str, message: wire.Message) -> None:
        frame = wire.encode(message)
        with self.lock:
            outlet = self._outlets.get(address)
            if outlet is None:
                if self._closed:
                    raise RuntimeError(self._closed)
                if address.startswith(self.daemon):
                    outlet = self._connect(address)
                    self.watch([address], lambda _: lambda *_: self._disconnect(address))
                else:
                    outlet, frame = self._outlets[self.daemon], wire.encode(wire.Routed(address, frame))
            outlet.send(frame)

    def soon(self, action: Action) -> None:
        """Run an action on the I/O thread."""
        self._posted.append(action)
        with self.lock:
            if not self._closed:
                self._outlets[self.address].send(_WAKE)

    def at_leisure(self, action: Action) -> None:
        """Like `soon`, within a second or so. It takes no lock, so finalizers may call it."""
        self._posted.append(action)

    def later(self, delay: float, action: Action) -> None:
        self.soon(lambda: self.timers.later(delay, action))

    def watch(
        self, addresses: Iterable[str], on_end: Callable[[str], OnEnd], limits: wire.Timeouts | None = None
    ) -> None:
        """Call `on_end(address)(...)` once on the I/O thread when a node or daemon is gone, or if it is already."""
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

    def on_died(self, died: wire.Died) -> None:
        host, name = wire.host_and_name(died.address)
        for callback in self._watching.get(host, {}).pop(name, ()):
            callback(died.ending, False)

    def on_host_lost(self, lost: wire.HostLost) -> None:
        for callbacks in self._watching.pop(lost.host, {}).values():
            for callback in callbacks:
                callback(lost.ending, True)

    def lose_daemon(self, ending: wire.Ending) -> None:
        """Without its own daemon a node can reach nobody, now or later."""
        self._orphaned = ending
        for host in list(self._watching):
            self.on_host_lost(wire.HostLost(host, ending))

    def _connect(self, address: str) -> Socket:
        url = inbox_url(self._folder, wire.host_and_name(address)[1])
        outlet = self._outlets[address] = self._transport.outlet(url)
        return outlet

    def _disconnect(self, address: str) -> None:
        with self.lock:
            self._outlets.pop(address).close()

    def _serve(self) -> None:
        receive, decode, posted, due = self._inbox.recv, wire.decode, self._posted, self.timers.heap
        recheck, timeout = 0.0, 0
        while not self._closed:
            while posted:
                guarded(posted.popleft())
            now = time.monotonic()
            if now >= recheck or (due and due[0][0] < recheck):
                wait = min(self.timers.run_due(), 1)
                recheck = now + wait
                if timeout != (timeout := int(wait * 1000) + 1):
                    self._inbox.set_timeout(timeout)
            try:
                message = decode(receive())
                _handlers[type(message)](message)
                del message
            except Again:
                pass
            except Exception:
                if not self._closed:
                    traceback.print_exc()

    def close(self) -> None:
        """Send what is queued, and stop."""
        if self._closed:
            return
        with self.lock:
            self._closed = "This process is exiting, and its meshes have been stopped."
            self._outlets[self.address].send(_WAKE)
        self._thread.join(2)
        with self.lock:
            outlets, self._outlets = self._outlets, {}
            for address, outlet in outlets.items():
                outlet.close(flush=self.name != wire.CONTROLLER and address != self.address)
        if not self._thread.is_alive():
            self._inbox.close()
            self._transport.close()

    def _disown(self) -> None:
        self.lock = threading.RLock()
        self._inherited, self._outlets = self._outlets, {}
        self._closed = "A forked child cannot use its parent's meshes. Start it with multiprocessing's `spawn` method."


NODE = Node()
handles(wire.Died)(NODE.on_died)
handles(wire.HostLost)(NODE.on_host_lost)


@handles(wire.Reply)
def on_reply(reply: wire.Reply) -> None:
    if sink := NODE.ports.get(reply.port):
        sink.deliver(reply.rank, reply.status, reply.body)


@handles(wire.Merged)
def _on_merged(merged: wire.Merged) -> None:
    if sink := NODE.ports.get(merged.port):
        for ranks, status, body in merged.parts:
            for rank in ranks:
                sink.deliver(rank, status, body)
