"""An actor's queue: calls in each sender's order, and credit for senders while there is room."""

from __future__ import annotations

import contextlib
from collections import defaultdict, deque

from monarch_hpc import config
from monarch_hpc.runtime.calls.senders import MESSAGE_COST
from monarch_hpc.runtime.messaging.messenger import Messenger
from monarch_hpc.runtime.protocol import wire
from monarch_hpc.runtime.protocol.ordering import Reorder


class Mailbox:
    """The I/O thread puts and the actor's thread takes. Each counter has one writer, so there is no lock."""

    def __init__(self, messenger: Messenger) -> None:
        self._messenger = messenger
        self.order: defaultdict[str, Reorder[wire.Call]] = defaultdict(Reorder)
        self.queue: deque[wire.Call] = deque()
        self._put = self._taken = 0
        self._held: deque[tuple[str, wire.Credit]] = deque()

    def put(self, call: wire.Call) -> None:
        self._put += len(call.body) + MESSAGE_COST
        self.queue.append(call)
        if call.credit:
            self._held.append((call.sender, wire.Credit(call.mesh, call.rank, call.credit)))
            self._give_credit()

    def take(self) -> wire.Call | None:
        try:
            call = self.queue.popleft()
        except IndexError:
            return None
        self._taken += len(call.body) + MESSAGE_COST
        if self._held:
            self._give_credit()
        return call

    def _give_credit(self) -> None:
        with contextlib.suppress(IndexError):
            while not self.queue or self._put - self._taken <= config.current["mailbox_bytes"]:
                self._messenger.post(*self._held.popleft())

    def holds(self, sender: str, port: int) -> bool:
        """Say whether a call is queued. For port 0, say whether credit is held back from the sender."""
        if not port:
            return any(held == sender for held, _ in self._held.copy())
        return any(call.reply == port and call.sender == sender for call in self.queue.copy())
