"""The order of messages to channels, and back pressure on their senders.

A sender has a window of bytes on their way to each node, for which credit comes back as they arrive. A channel whose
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
from monarch_hpc.runtime.calls import future
from monarch_hpc.runtime.calls.exiting import Exit, counts
from monarch_hpc.runtime.calls.future import Future, Promise
from monarch_hpc.runtime.calls.messenger import NODE, handles, on_reply
from monarch_hpc.runtime.calls.senders import MESSAGE_COST, credit_window, in_turn, is_worth_credit
from monarch_hpc.runtime.protocol import wire
from monarch_hpc.runtime.protocol.ordering import Reorder, despite_interrupts

_STALLED, _WARN_AFTER = 5, 30  # Seconds without a read.


class _Way:
    """The way to the channels of one node."""

    def __init__(self) -> None:
        self.seq = self.uncredited = self.owed = 0
        self.paused: set[int] = set()
        self.is_watched = self.is_gone = False
        self.changed: Future[None] = Promise("room in a channel, whose unread messages are over mailbox_bytes.")

    def is_full(self, port: int) -> bool:
        is_short = self.owed and self.owed >= credit_window()
        return bool(is_short or port in self.paused) and not self.is_gone

    def wake(self) -> None:
        changed, self.changed = self.changed, Promise(self.changed._describe())
        changed._set(None)

    def end(self, *_: Any) -> None:
        self.is_gone = True
        self.wake()


_ways: defaultdict[str, _Way] = defaultdict(_Way)
_received: defaultdict[str, Reorder[wire.Post]] = defaultdict(Reorder)


def post(address: str, reply: wire.Reply) -> None:
    """Send to a channel. Large and small messages take different routes, so all are numbered."""
    if Exit.origin and counts(Exit.origin()):
        Exit.sent += 1
    with NODE.lock:
        in_turn(_post, address, reply)


def _post(address: str, reply: wire.Reply) -> None:
    way = _ways[address]
    size = way.uncredited + len(reply.body) + MESSAGE_COST
    credit = size if is_worth_credit(size) else 0
    message, owed = wire.Post(NODE.address, way.seq, reply, credit), way.owed + credit

    def send() -> None:
        way.seq, way.uncredited, way.owed = message.seq + 1, size - credit, owed
        NODE.post(address, message)

    despite_interrupts(send)


def wait_for_room(address: str, port: int, actor: Any) -> None:
    """Wait until a channel takes more, or its sender is being stopped."""
    way = _ways[address]
    # In one process, the sender may be the reader. And a signal handler that has interrupted the runtime cannot wait.
    if not way.is_full(port) or address == NODE.address or future.is_in_runtime():
        return
    if not way.is_watched:
        way.is_watched = True
        NODE.watch([address], lambda _: way.end)
    while (changed := way.changed) and way.is_full(port) and not getattr(actor, "ending", None):
        with contextlib.suppress(CallTimeout):
            changed._result(0.5)


@handles(wire.Room)
def _on_room(room: wire.Room) -> None:
    with NODE.lock:
        way = _ways[room.receiver]
        way.owed -= room.credit
        if room.port:
            (way.paused.add if room.is_full else way.paused.discard)(room.port)
    way.wake()


@handles(wire.Post)
def _on_post(message: wire.Post) -> None:
    for ready in _received[message.sender].accept(message.seq, message):
        on_reply(ready.message)
        valve = getattr(NODE.ports.get(ready.message.port), "valve", None)
        if valve and valve.is_over_limit() and ready.sender != NODE.address:
            valve.pause(ready.sender)
        if ready.credit:
            NODE.post(ready.sender, wire.Room(NODE.address, ready.credit))


class Valve:
    """A channel's count of unread bytes, and the senders that it has paused. Those belong to the I/O thread."""

    def __init__(self, port: int, is_the_scripts: bool) -> None:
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
        return bool(Exit.origin) and self._is_the_scripts and self.is_over_limit()

    def on_read(self, size: int) -> None:
        self.unread -= size
        self._reads += 1
        if self._paused and not self.is_over_limit():
            NODE.soon(self.resume)

    def pause(self, sender: str) -> None:
        if sender not in self._paused and self._open_at != self._reads and not self.drops:
            self._paused.add(sender)
            NODE.post(sender, wire.Room(NODE.address, 0, self._port, True))
            if not self._is_watching:
                self._is_watching = True
                self._watch(self._reads, 0)

    def resume(self) -> None:
        while self._paused:
            NODE.post(self._paused.pop(), wire.Room(NODE.address, 0, self._port, False))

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
            NODE.timers.later(1, partial(self._watch, self._reads, seconds + 1))

    def _may_wait_for_senders(self) -> bool:
        """Say whether this process waits for a call to a paused sender, or for another channel."""
        calls = [sink for sink in list(NODE.ports.values()) if isinstance(sink, Future) and sink._is_awaited()]
        needed = {need[0] for call in calls for need in call._needs()}
        return bool(needed & self._paused) or any(wait._is_receipt for wait in list(future.blocked.values()))
