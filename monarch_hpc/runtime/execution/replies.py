"""How an answer gets from an actor to its caller."""

from __future__ import annotations

import pickle
from typing import Any

from monarch_hpc.runtime.calls.flow import Channels
from monarch_hpc.runtime.messaging import codec
from monarch_hpc.runtime.protocol import tree, wire

_NUMBERS = frozenset({int, float, bool})


class Replies:
    def __init__(self, channels: Channels) -> None:
        self._messenger, self._channels = channels.messenger, channels
        self.has_printed = False  # This proc has, since it last answered.

    def drain_output(self) -> None:
        """Have the daemon forward what this proc has printed before whatever it sends next."""
        self._messenger.post(self._messenger.daemon, wire.Drain(self._messenger.name))

    def answer(self, call: wire.Call, status: int, body: wire.Body) -> None:
        if call.port:
            address, number = call.port
            self._channels.post(address, wire.Reply(number, tree.point_in(call.view, call.rank).rank, status, body))
            return self.release_sender(call)
        if not call.reply:
            return
        # What the endpoint printed reaches the controller's screen before its answer reaches the caller.
        detour, self.has_printed = self.has_printed, False
        if detour:
            self.drain_output()
        post, daemon = self._messenger.post, self._messenger.daemon
        if not isinstance(body, bytes):
            post(call.sender, wire.Answer(call.reply, call.rank, body, status))
            if call.via is not None:
                post(daemon, wire.Merged(call.sender, call.reply, call.via, [([call.rank], wire.ELSEWHERE, b"")]))
        elif call.via is not None:
            post(daemon, wire.Merged(call.sender, call.reply, call.via, [([call.rank], status, body)]))
        elif detour:
            post(daemon, wire.Routed(call.sender, wire.encode(wire.Reply(call.reply, call.rank, status, body))))
        elif status <= wire.RAISE:
            post(call.sender, wire.Answer(call.reply, call.rank, body, status))
        else:
            post(call.sender, wire.Reply(call.reply, call.rank, status, body))

    def dump_result(self, call: wire.Call, value: Any) -> wire.Body:
        if type(value) in _NUMBERS:
            return pickle.dumps(value, 5)
        address = call.port[0] if call.port else call.sender
        return codec.dumps_for(self._messenger, address, value, lambda: {"The result": value}, self.has_printed)

    def release_sender(self, call: wire.Call) -> None:
        """Say that the channel of a `send` needs no word of this actor's end. It is numbered after the answer."""
        self._channels.post(call.sender, wire.Reply(call.reply, call.rank, wire.OK, b""))

    def give_credit(self, call: wire.Call) -> None:
        """For a call that takes no room in the mailbox."""
        if call.credit:
            self._messenger.post(call.sender, wire.Credit(call.mesh, call.rank, call.credit))
