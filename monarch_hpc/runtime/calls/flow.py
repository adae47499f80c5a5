"""The order of messages to channels, and back pressure on their senders.

A sender has a window of bytes on their way to each process, for which credit comes back as they arrive. A channel whose
unread messages pass `mailbox_bytes` tells its senders to pause.
"""

from __future__ import annotations

import contextlib
import logging
from collections import defaultdict
from functools import partial
from typing import Any

from monarch_hpc import config
from monarch_hpc.errors import CallTimeout
from monarch_hpc.runtime.base import future
from monarch_hpc.runtime.base.future import Future, Promise, wait
from monarch_hpc.runtime.calls.exiting import ExitState
from monarch_hpc.runtime.calls.senders import MESSAGE_COST, credit_window, is_worth_credit
from monarch_hpc.runtime.messaging.messenger import Messenger
from monarch_hpc.runtime.protocol import wire
from monarch_hpc.runtime.protocol.ordering import Reorder, despite_interrupts

_ROOM = "room in a channel, whose unread messages are over mailbox_bytes."
_STALLED, _WARN_AFTER = 5, 30  # Seconds without a read.


class _Way:
    """The way to the channels of one process."""

    def __init__(self) -> None:
        self.seq = self.uncredited = self.owed = 0
        self.paused: set[int] = set()
        self.is_watched = self.is_gone = False
        self.changed: Promise[None] = Promise(_ROOM)

    def is_full(self, port: int) -> bool:
        is_short = self.owed and self.owed >= credit_window()
        return bool(is_short or port in self.paused) and not self.is_gone

    def wake(self) -> None:
        changed, self.changed = self.changed, Promise(_ROOM)
        changed.set(None)

    def end(self, *_: Any) -> None:
        self.is_gone = True
        self.wake()


class Channels:
    """What this process has sent to channels, and received for its own."""

    def __init__(self, messenger: Messenger, exit: ExitState) -> None:
        self.messenger, self.exit = messenger, exit
        self.awaited: set[object] = set()  # A wait keeps a receiver open even if only the waiting task holds it.
        self._ways: defaultdict[str, _Way] = defaultdict(_Way)
        self._received: defaultdict[str, Reorder[wire.Post]] = defaultdict(Reorder)

    def post(self, address: str, reply: wire.Reply) -> None:
        """Send to a channel. Large and small messages take different routes, so all are numbered."""
        if self.exit.origin and self.exit.counts(self.exit.origin()):
            self.exit.sent += 1
        with self.messenger.lock:
            self.messenger.in_order(self._post, address, reply)

    def _post(self, address: str, reply: wire.Reply) -> None:
        way = self._ways[address]
        size = way.uncredited + len(reply.body) + MESSAGE_COST
        credit = size if is_worth_credit(size) else 0
        message, owed = wire.Post(self.messenger.address, way.seq, reply, credit), way.owed + credit

        def send() -> None:
            way.seq, way.uncredited, way.owed = message.seq + 1, size - credit, owed
            self.messenger.post(address, message)

        despite_interrupts(send)

    def wait_for_room(self, address: str, port: int, actor: Any) -> None:
        """Wait until a channel takes more, or its sender is being stopped."""
        way = self._ways[address]
        # In one process, the sender may be the reader. And a signal handler inside the runtime cannot wait.
        if not way.is_full(port) or address == self.messenger.address or future.is_in_runtime():
            return
        if not way.is_watched:
            way.is_watched = True
            self.messenger.watch([address], lambda _: way.end)
        while (changed := way.changed) and way.is_full(port) and not getattr(actor, "exit_reason", None):
            with contextlib.suppress(CallTimeout):
                wait(changed, 0.5)

    def on_room(self, room: wire.Room) -> None:
        with self.messenger.lock:
            way = self._ways[room.receiver]
            way.owed -= room.credit
            if room.port:
                (way.paused.add if room.is_full else way.paused.discard)(room.port)
        way.wake()

    def on_post(self, message: wire.Post) -> None:
        for ready in self._received[message.sender].accept(message.seq, message):
            self.messenger.on_reply(ready.message)
            valve = getattr(self.messenger.ports.get(ready.message.port), "valve", None)
            if valve and valve.is_over_limit() and ready.sender != self.messenger.address:
                valve.pause(ready.sender)
            if ready.credit:
                self.messenger.post(ready.sender, wire.Room(self.messenger.address, ready.credit))


class Valve:
    """A channel's count of unread bytes, and the senders that it has paused. Those belong to the I/O thread."""

    def __init__(self, channels: Channels, port: int, is_the_scripts: bool) -> None:
        self.channels, self._messenger = channels, channels.messenger
        self._port, self._is_the_scripts = port, is_the_scripts
        self.unread = self._reads = 0
        self._paused: set[str] = set()
        self._open_at = -1  # While there is no further read, nobody is paused.
        self._is_watching = False

    def is_over_limit(self) -> bool:
        return self.unread > config.current["mailbox_bytes"]

    @property
    def drops(self) -> bool:
        """The script has ended, so nothing will make room."""
        return bool(self.channels.exit.origin) and self._is_the_scripts and self.is_over_limit()

    def on_read(self, size: int) -> None:
        self.unread -= size
        self._reads += 1
        if self._paused and not self.is_over_limit():
            self._messenger.soon(self.resume)

    def pause(self, sender: str) -> None:
        if sender not in self._paused and self._open_at != self._reads and not self.drops:
            self._paused.add(sender)
            self._messenger.post(sender, wire.Room(self._messenger.address, 0, self._port, True))
            if not self._is_watching:
                self._is_watching = True
                self._watch(self._reads, 0)

    def resume(self) -> None:
        while self._paused:
            self._messenger.post(self._paused.pop(), wire.Room(self._messenger.address, 0, self._port, False))

    def _watch(self, reads: int, seconds: int) -> None:
        """A reader that waits for its sender would never read. Then memory is the lesser harm."""
        seconds = seconds if reads == self._reads else 0
        if self.drops or not self.is_over_limit() or (seconds >= _STALLED and self._may_wait_for_senders()):
            self._open_at = self._reads
            self.resume()
        if seconds == _WARN_AFTER and self._paused:
            logging.getLogger("monarch_hpc").warning(
                "A channel holds %d MiB that nobody reads, so its senders wait. Read it, or raise mailbox_bytes.",
                self.unread >> 20,
            )
        self._is_watching = bool(self._paused)
        if self._is_watching:
            self._messenger.timers.later(1, partial(self._watch, self._reads, seconds + 1))

    def _may_wait_for_senders(self) -> bool:
        """Say whether this process waits for a call to a paused sender, or for another channel."""
        sinks = list(self._messenger.ports.values())
        calls = [sink for sink in sinks if isinstance(sink, Future) and sink._is_awaited()]
        needed = {need[0] for call in calls for need in call._needs()}
        return bool(needed & self._paused) or any(one._is_receipt for one in list(future.waits.blocked.values()))
