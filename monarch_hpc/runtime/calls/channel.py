"""Ports, which can travel, and the receivers that they lead to."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

from monarch_hpc.errors import CallCancelled
from monarch_hpc.keywords import aliases
from monarch_hpc.runtime.base.future import Future, Promise
from monarch_hpc.runtime.base.locks import RLock
from monarch_hpc.runtime.calls import context, reports
from monarch_hpc.runtime.calls.flow import Valve
from monarch_hpc.runtime.calls.pending import PendingEach
from monarch_hpc.runtime.calls.senders import MESSAGE_COST, ActorSender, Route
from monarch_hpc.runtime.messaging import codec
from monarch_hpc.runtime.protocol import tree, wire

T = TypeVar("T")


class Port(Generic[T]):
    """The sending end of a channel, or the way to answer a call. It can be sent to any actor."""

    def __init__(self, address: str, number: int, rank: int = 0, once: bool = False) -> None:
        self._address, self._number, self._rank, self._once = address, number, rank, once
        self._used = False

    @aliases(value="obj")
    def send(self, obj: T) -> None:
        """Send a value. This waits only while the channel's unread messages are over `mailbox_bytes`."""
        self._send(wire.OK, obj)

    @aliases(error="e")
    def exception(self, e: BaseException) -> None:
        """Make the reader raise `e`."""
        self._send(wire.RAISE, e)

    def _send(self, status: int, value: object) -> None:
        caller = context.caller()
        body = codec.dumps_for(caller.messenger, self._address, value, None, self._is_routed())
        if self._once and self._used:
            raise RuntimeError("This port takes one message, and has had it. Use Channel.open() for more.")
        if self._number:
            caller.channels.wait_for_room(self._address, self._number, context.current())
        self._used = True
        self._deliver(wire.Reply(self._number, self._rank, status, body))

    def _is_routed(self) -> bool:
        return False

    def _deliver(self, reply: wire.Reply) -> None:
        if self._number:  # A broadcast's port leads nowhere.
            context.caller().channels.post(self._address, reply)

    def __reduce__(self) -> tuple[Any, ...]:
        return Port, (self._address, self._number, self._rank, self._once), {"_used": self._used}


def leads_anywhere(port: Port[Any]) -> bool:
    """Say whether anybody reads a port. That of a broadcast has no reader."""
    return bool(port._number)


class PendingSend(PendingEach):
    """A call whose answers go to a channel. This tells that channel of the ranks that end without answering."""

    __slots__ = ("_channel",)

    def __init__(self, sender: ActorSender, route: Route, view: bytes, method: str, channel: Port[Any]) -> None:
        super().__init__(sender, route, view, method)
        self._channel = channel

    def send(self, body: wire.Body) -> None:
        self.start(body, port=(self._channel._address, self._channel._number))

    def _on_failure(self, rank: int, status: int, body: wire.Body) -> None:
        index, exit_reason = tree.point_in(self._view, rank).rank, self.sender.ended[rank]
        self._channel._deliver(wire.Reply(self._channel._number, index, wire.DEAD, wire.encode(exit_reason)))


class _Receipt(Promise[T]):
    """A `recv()`. While nobody waits for it, after a timeout or cancellation, it gives up its place in the line."""

    __slots__ = ("_receiver", "_withdrawn")
    _is_receipt, _about = True, "a message on a channel."

    def __init__(self, receiver: PortReceiver[T]) -> None:
        self._loaders, self._outcomes, self._callbacks = [], [], []  # Quicker than the two inherited `__init__`s.
        self._receiver, self._withdrawn = receiver, False

    def _when_done(self, callback: Callable[[], Any]) -> None:
        if self._withdrawn:
            self._withdrawn = False
            self._receiver._match(receipt=self)
        super()._when_done(callback)

    def _abandon(self, callback: Callable[[], Any]) -> None:
        super()._abandon(callback)
        receiver = self._receiver
        with receiver._lock:
            if self._callbacks or self._outcomes or self._withdrawn:
                return
            self._withdrawn = True
            if self._loaders:
                receiver._messages.appendleft(message := self._loaders.pop())
                receiver._valve.unread += _size_of(message)
                receiver._match()
            else:
                receiver._receipts.remove(self)

    def cancel(self, *, interrupt: bool = False) -> bool:
        with self._receiver._lock:
            if self.done():
                return False
            if self in self._receiver._receipts:
                self._receiver._receipts.remove(self)
            self._withdrawn = False
            self._fail(CallCancelled("The recv() was cancelled."))
            return True


class PortReceiver(Generic[T]):
    """The receiving end of a channel. It stays in the process that opened it."""

    def __init__(self, ranked: bool, valve: Valve) -> None:
        self._ranked, self._valve = ranked, valve
        self._lock = RLock()
        self._messages: deque[Callable[[], T]] = deque()
        self._receipts: deque[_Receipt[T]] = deque()

    def recv(self) -> Future[T]:
        """Return a future of the next message."""
        receipt = _Receipt(self)
        self._match(receipt=receipt)
        return receipt

    def deliver(self, rank: int, status: int, body: wire.Body) -> None:
        if not self._valve.drops:
            self._match(message=partial(_load, rank if self._ranked else None, status, body))

    def _match(self, message: Callable[[], T] | None = None, receipt: _Receipt[T] | None = None) -> None:
        with self._lock:
            if message:
                self._messages.append(message)
                self._valve.unread += _size_of(message)
            if receipt:
                self._receipts.append(receipt)
            self._hand_out()

    def _hand_out(self) -> None:
        while self._messages and self._receipts:
            self._receipts.popleft().finish(message := self._messages.popleft())
            self._valve.on_read(_size_of(message))
        awaited = self._valve.channels.awaited
        (awaited.add if self._receipts else awaited.discard)(self)

    def __reduce__(self) -> Any:
        raise TypeError("A PortReceiver cannot be sent. Open the channel where it is read, and send its Port.")


class _WeakSink:
    def __init__(self, receiver: PortReceiver[Any], number: int) -> None:
        self.valve = valve = receiver._valve
        messenger = valve.channels.messenger

        def close(_: Any) -> None:
            messenger.ports.pop(number, None)
            messenger.soon(valve.resume)

        self._receiver = weakref.ref(receiver, close)

    def deliver(self, rank: int, status: int, body: wire.Body) -> None:
        if receiver := self._receiver():
            receiver.deliver(rank, status, body)


def _size_of(message: Any) -> int:
    return MESSAGE_COST + (len(message.args[-1]) if isinstance(message, partial) else 0)


def _load(rank: int | None, status: int, body: wire.Body) -> Any:
    if status == wire.ERROR:
        raise reports.actor_error({None: wire.decode_as(body, type=wire.Raised)})
    if status == wire.DEAD:
        exit_reason = wire.decode_as(body, type=wire.ExitReason)
        reports.excuse(context.caller().messenger, [exit_reason])
        raise reports.supervision_error("send", exit_reason, None)
    if status == wire.RAISE:
        raise codec.loads(body)
    return codec.loads(body) if rank is None else (rank, codec.loads(body))


class Channel(Generic[T]):
    """Opens a port and its receiver."""

    @staticmethod
    def open(once: bool = False) -> tuple[Port[Any], PortReceiver[Any]]:
        return _open(once, ranked=False)

    @staticmethod
    def open_ranked(once: bool = False) -> tuple[Port[Any], PortReceiver[Any]]:
        """Open a channel for `send(..., port=)`, on which each reply is `(rank, value)`."""
        return _open(once, ranked=True)


def _open(once: bool, ranked: bool) -> tuple[Port[Any], PortReceiver[Any]]:
    caller = context.caller()
    is_the_scripts = context.current() is caller.owner and caller.messenger.is_controller
    number = caller.messenger.new_port()
    receiver: PortReceiver[Any] = PortReceiver(ranked, Valve(caller.channels, number, is_the_scripts))
    caller.messenger.ports[number] = _WeakSink(receiver, number)
    return Port(caller.messenger.address, number, once=once), receiver


def open_local() -> tuple[Callable[[Any], None], PortReceiver[Any]]:
    """Open a queue within this process, which pickles nothing and never waits. Return its `put` and its receiver."""
    receiver: PortReceiver[Any] = PortReceiver(False, Valve(context.caller().channels, 0, False))
    return lambda value: receiver._match(message=lambda: value), receiver
