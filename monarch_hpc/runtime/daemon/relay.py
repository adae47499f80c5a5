"""A daemon's part in casts: serve this host, pass the cast down the tree, and merge the answers on the way up."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from monarch_hpc.runtime.protocol import ordering, tree, wire

_FLUSH_AFTER = 0.05
_FORGET_AFTER = 600


@dataclass
class _OpenMerge:
    merge: tree.Merge
    parent: str
    parent_index: int
    age: float = 0
    flush_due: bool = False


@dataclass
class _UnconfirmedCast:
    """A cast that some branch has not confirmed."""

    cast: wire.Cast
    group: wire.Group
    branches: dict[int, list[int]] = field(default_factory=dict)


class Relay:
    """Has no socket or clock of its own.

    Args:
        post: Sends a message to an address.
        spawn: Starts the procs of one host of a group.
        expect: Asks that an address be told if a host is lost.
        later: Runs an action after a delay.
    """

    def __init__(
        self,
        post: Callable[[str, wire.Message], None],
        spawn: Callable[[wire.Spawn, int], None],
        expect: Callable[[str, str], None],
        later: Callable[[float, Callable[[], None]], None],
    ) -> None:
        self._post, self._spawn, self._expect, self._later = post, spawn, expect, later
        self._merges: dict[tuple[str, int, int], _OpenMerge] = {}
        self._receipts: dict[int, _UnconfirmedCast] = {}
        self._numbers = itertools.count(1)

    def on_cast(self, cast: wire.Cast, group: wire.Group) -> None:
        call = cast.message
        if isinstance(call, wire.Call) and cast.merge:
            ranks = tree.ranks_by_host(call.view, group.per_host)
            expected = sum(len(ranks.get(host, ())) for host in (cast.here, *cast.rest))
            open_merge = _OpenMerge(tree.Merge(expected), cast.parent, cast.parent_index)
            self._merges.setdefault((call.sender, call.reply, cast.here), open_merge)
        self._pass_on(_UnconfirmedCast(cast, group), cast.rest)
        if cast.here >= 0:
            self._serve(cast, group)

    def _serve(self, cast: wire.Cast, group: wire.Group) -> None:
        message = cast.message
        if isinstance(message, wire.Spawn):
            return self._spawn(message, cast.here)
        ranks = tree.ranks_by_host(message.view, group.per_host)[cast.here]
        via = cast.here if cast.merge else None
        for rank, offset in zip(ranks, ordering.offsets_of(ranks, cast.offsets), strict=True):
            self._post(group.address(rank), wire.replace(message, rank=rank, seq=message.seq + offset, via=via))

    def _pass_on(self, unconfirmed: _UnconfirmedCast, hosts: list[int]) -> None:
        cast, group = unconfirmed.cast, unconfirmed.group
        sender = cast.message.sender if isinstance(cast.message, wire.Call) else cast.message.owner
        parent = group.hosts[cast.here] if cast.here >= 0 else wire.host_and_name(sender)[0]
        for branch in tree.split(hosts):
            head, rest = branch[0], branch[1:]
            # A relay that dies would leave its branch waiting on a gap for ever, so keep the cast until it confirms.
            receipt = next(self._numbers) if rest else 0
            if receipt:
                self._receipts[receipt] = unconfirmed
                unconfirmed.branches[receipt] = branch
            self._expect(sender, group.hosts[head])
            child = wire.replace(cast, here=head, rest=rest, parent=parent, parent_index=cast.here, receipt=receipt)
            self._post(wire.address(group.hosts[head]), child)
        if cast.receipt and not unconfirmed.branches:
            self._post(wire.address(cast.parent), wire.CastDone(cast.receipt))

    def on_cast_done(self, done: wire.CastDone) -> None:
        if unconfirmed := self._receipts.pop(done.receipt, None):
            del unconfirmed.branches[done.receipt]
            self._pass_on(unconfirmed, [])

    def on_host_lost(self, host: str) -> None:
        for receipt, unconfirmed in list(self._receipts.items()):
            if unconfirmed.group.hosts[unconfirmed.branches[receipt][0]] == host:
                del self._receipts[receipt]
                self._pass_on(unconfirmed, unconfirmed.branches.pop(receipt)[1:])

    def on_merged(self, merged: wire.Merged) -> None:
        key = (merged.to, merged.port, merged.via)
        open_merge = self._merges.get(key)
        if open_merge is None:
            self._post(merged.to, merged)
        elif open_merge.merge.add(merged.parts):
            self._flush(key)
        elif not open_merge.flush_due:
            open_merge.flush_due = True
            self._later(_FLUSH_AFTER, partial(self._flush, key))

    def _flush(self, key: tuple[str, int, int]) -> None:
        open_merge = self._merges.get(key)
        if open_merge is None:
            return
        open_merge.flush_due = False
        if open_merge.merge.expected <= 0:
            del self._merges[key]
        if parts := open_merge.merge.take():
            to = wire.address(open_merge.parent) if open_merge.parent else key[0]
            self._post(to, wire.Merged(key[0], key[1], open_merge.parent_index, parts))

    def grow_older(self, seconds: float) -> None:
        """Give up on merges that dead ranks keep open. Answers that come after all go straight to the caller."""
        for key, open_merge in list(self._merges.items()):
            open_merge.age += seconds
            if open_merge.age > _FORGET_AFTER:
                open_merge.merge.expected = 0
                self._flush(key)
