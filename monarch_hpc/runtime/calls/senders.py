"""The sending side of an actor mesh: numbering, the choice of a route, and credit."""

from __future__ import annotations

import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from monarch_hpc import config
from monarch_hpc.runtime.base.future import Promise, wait
from monarch_hpc.runtime.calls.exiting import ExitState
from monarch_hpc.runtime.calls.membership import Listener, Membership
from monarch_hpc.runtime.calls.reports import UnreadErrors, actor_path
from monarch_hpc.runtime.messaging.messenger import Messenger
from monarch_hpc.runtime.pickling.pickler import Audience
from monarch_hpc.runtime.protocol import tree, wire
from monarch_hpc.runtime.protocol.ordering import Counters, Runs, despite_interrupts

MESSAGE_COST = 1024  # What a queued message takes beyond its body.
_WINDOW = 8 << 20
ByRank = dict[int, int]
_LAST_REPLIES = 0.5  # The news of an orderly exit can overtake the replies sent before it.


def credit_window() -> int:
    """Return the bytes that a sender may have on their way to one actor, or to the channels of one process."""
    return min(_WINDOW, config.current["mailbox_bytes"])


def is_worth_credit(size: int) -> bool:
    """Credit is asked for a quarter of the window at a time."""
    return size * 4 >= _WINDOW or size * 4 >= config.current["mailbox_bytes"]


class Route:
    """The way to some ranks. Those on this host, or a lone one, get a message each; other hosts get one cast."""

    def __init__(self, sender: ActorSender, ranks: list[int]) -> None:
        group, messenger = sender.membership.group, sender.messenger
        self.ranks = ranks
        self.members = frozenset(ranks)
        self.whole = len(ranks) == sender.size
        self.direct = {
            rank: group.address(rank)
            for rank in ranks
            if len(ranks) == 1 or group.hosts[rank // group.per_host] == messenger.host
        }
        self.far = sorted({rank // group.per_host for rank in ranks if rank not in self.direct})
        self.uncredited = self.latest = 0  # Bytes, and the port for the answer to the latest message.
        is_local = not self.far and all(address.startswith(messenger.daemon) for address in self.direct.values())
        self.reader = (self.direct[ranks[0]] if len(ranks) == 1 else "") if is_local else None  # See `codec`.
        is_controller = set(self.direct.values()) == {messenger.controller} and not self.far
        self.audience = Audience(is_controller=is_controller, has={})
        sender.membership.watch(ranks)
        if self.far:
            sender.membership.define()


class _CreditWait(Promise[None]):
    __slots__ = ("_rank", "_sender")

    def __init__(self, sender: ActorSender, rank: int) -> None:
        super().__init__()
        self._sender, self._rank = sender, rank

    def _needs(self) -> list[tuple[str, str, int, int]]:
        return [(self._sender.membership.group.address(self._rank), self._sender.spec.id, self._rank, 0)]

    def _describe(self) -> str:
        return f"room in the mailbox of {actor_path(self._sender.spec, self._rank)}, which is over mailbox_bytes."


class ActorSender:
    """One per actor mesh in a process, so that all its handles share one order; get it from `Senders.sender_for`.

    It lives while a handle does, and while an actor that it has sent to does, since that expects its next number.
    """

    def __init__(self, senders: Senders, spec: wire.ActorSpec, membership: Membership) -> None:
        self.messenger, self.unread_errors = senders.messenger, senders.unread_errors
        self._exit, self._expected = senders.exit, senders.expected
        self.spec, self.membership = spec, membership
        self.shape = tree.decode_view(spec.view)
        self.size = len(self.shape)
        self.ended: dict[int, wire.ExitReason] = {}
        self.on_end: Listener | None = None  # The owner's, if that is in this process.
        self.asked: defaultdict[int, int] = defaultdict(int)  # Calls per rank, less those that went to all.
        self.answered: defaultdict[int, int] = defaultdict(int)
        self._counters = Counters()
        self._routes: dict[bytes | int, Route] = {}
        self._owed: dict[int, int] = {}
        self._is_short = False  # Whether some rank may owe a whole window.
        self._credit_waits: list[_CreditWait] = []
        self.unflushed: set[Route] = set()  # Those that may have work on its way.

    def route(self, view: bytes) -> Route:
        if view not in self._routes:
            self._routes[view] = Route(self, tree.decode_view(view).ranks())
        return self._routes[view]

    def route_to(self, rank: int) -> Route:
        if rank not in self._routes:
            self._routes[rank] = Route(self, [rank])
        return self._routes[rank]

    def least_busy(self, route: Route) -> int:
        """Pick the live rank with the fewest unanswered calls; of equals, the least used."""
        asked, answered = self.asked, self.answered
        ranks = [rank for rank in route.ranks if rank not in self.ended] or route.ranks
        return min(ranks, key=lambda rank: (asked[rank] - answered[rank], self._counters.offsets.get(rank, 0)))

    def send(self, route: Route, call: wire.Call, merge: bool = False) -> Sequence[int]:
        """Send a call to the ranks that are not known to have ended, and return the others."""
        if self._exit.origin and call.method[0] != "<":
            call.origin = self._exit.origin()
        if self.ended and (gone := [rank for rank in list(self.ended) if rank in route.members]):
            for rank in route.members.difference(gone):
                self._enqueue(self.route_to(rank), wire.replace(call), False)
            return gone
        self._enqueue(route, call, merge)
        return ()

    def _enqueue(self, route: Route, call: wire.Call, merge: bool) -> None:
        if self._is_short and call.method[0] != "<":
            self._wait_for_credit(route)
        with self.messenger.lock:
            self.messenger.in_order(self._number, route, call, merge)

    def _number(self, route: Route, call: wire.Call, merge: bool) -> None:
        counters, owed = self._counters, None
        if route not in self.unflushed:
            self._expected.add(self)
            if self._exit.counts(call.origin) and call.method != wire.FLUSH:
                self.unflushed.add(route)
        route.uncredited = size = route.uncredited + len(call.body) + MESSAGE_COST
        route.latest = call.reply if call.method[0] != "<" else 0
        if is_worth_credit(size):
            call.credit, route.uncredited = size, 0
            owed = {rank: self._owed.get(rank, 0) + size for rank in route.ranks}
        before = counters.offsets if route.whole else counters.of(route.ranks)
        whole, runs = counters.whole, counters.runs() if route.far else []
        try:
            self._post(route, call, merge, whole, before, runs, owed)
        except (KeyboardInterrupt, SystemExit):
            despite_interrupts(partial(self._post, route, call, merge, whole, before, runs, owed))
            raise

    def _post(
        self, route: Route, call: wire.Call, merge: bool, whole: int, before: ByRank, runs: Runs, owed: ByRank | None
    ) -> None:
        """Advance the counts from what they were before, and send. Doing so twice is harmless."""
        if route.whole:
            self._counters.whole = whole + 1
        else:
            self._counters.advance(before)
        if owed:
            self._owed.update(owed)
            self._is_short = True
        if route.far:
            call.seq = whole
            cast = wire.Cast(self.membership.group.id, -1, route.far, call, runs, merge)
            self.messenger.post(self.messenger.daemon, cast)
        for rank, address in route.direct.items():
            call.rank, call.seq = rank, whole + before.get(rank, 0)
            self.messenger.post(address, call)

    def _wait_for_credit(self, route: Route) -> None:
        while True:
            with self.messenger.lock:
                if not (full := self._full_ranks(route)):
                    return
                room = _CreditWait(self, full[0])
                self._credit_waits.append(room)
            wait(room)

    def _full_ranks(self, route: Route) -> list[int]:
        window = credit_window()
        full = [rank for rank, owed in self._owed.items() if owed >= window and rank not in self.ended]
        self._is_short = bool(full)
        return [rank for rank in full if rank in route.members]

    def on_credit(self, rank: int, size: int) -> None:
        with self.messenger.lock:
            if (owed := self._owed.pop(rank, 0) - size) > 0:
                self._owed[rank] = owed
            while self._credit_waits:
                self._credit_waits.pop().set(None)

    def end(self, rank: int, exit_reason: wire.ExitReason) -> None:
        """Record that an actor is gone. Its owner hears of it before any call fails."""
        if rank not in self.ended:
            exit_reason = wire.replace(exit_reason, path=exit_reason.path or actor_path(self.spec, rank))
            if self.on_end:
                self.on_end(rank, exit_reason)
            self.ended[rank] = exit_reason
            self.on_credit(rank, sys.maxsize)
            with self.messenger.lock:
                if self._has_no_live_receiver():
                    self._expected.discard(self)

    def _has_no_live_receiver(self) -> bool:
        sent_to = self._counters.offsets
        if self._counters.whole or len(self.ended) < len(sent_to):
            return len(self.ended) >= self.size
        return sent_to.keys() <= self.ended.keys()

    def forget_classes(self) -> None:
        """Drop the record of which classes the actors have, since those lead to the script's globals."""
        for route in list(self._routes.values()):
            route.audience.has = {}

    def on_proc_ended(self, rank: int, exit_reason: wire.ExitReason) -> None:
        if rank in self.shape.ndslice:
            self.end(rank, exit_reason)
            self.messenger.timers.later(_LAST_REPLIES * exit_reason.orderly, partial(self._fail_pending, rank))

    def _fail_pending(self, rank: int) -> None:
        for sink in list(self.messenger.ports.values()):
            if getattr(sink, "sender", None) is self:
                sink.deliver(rank, wire.DEAD, b"")


def _tell_of_proc(reference: weakref.ref[ActorSender], rank: int, exit_reason: wire.ExitReason) -> None:
    if sender := reference():
        sender.on_proc_ended(rank, exit_reason)


class Senders:
    """This process's one `ActorSender` for each actor mesh, and its one `Membership` for each group of procs."""

    def __init__(self, messenger: Messenger, exit: ExitState) -> None:
        self.messenger, self.exit, self.unread_errors = messenger, exit, UnreadErrors()
        self.expected: set[ActorSender] = set()  # Kept alive, since an actor expects their next number.
        self._by_mesh: weakref.WeakValueDictionary[str, ActorSender] = weakref.WeakValueDictionary()
        self._memberships: weakref.WeakValueDictionary[str, Membership] = weakref.WeakValueDictionary()

    def membership_of(self, group: wire.Group) -> Membership:
        with self.messenger.lock:
            return self._memberships.setdefault(group.id, Membership(self.messenger, group))

    def sender_for(
        self, spec: wire.ActorSpec, group: wire.Group, prepare: Callable[[ActorSender], None] | None = None
    ) -> ActorSender:
        with self.messenger.lock:
            sender = self._by_mesh.get(spec.id)
            if sender is None:
                sender = self._by_mesh[spec.id] = ActorSender(self, spec, self.membership_of(group))
                if prepare:
                    prepare(sender)
                sender.membership.listeners.append(listener := partial(_tell_of_proc, weakref.ref(sender)))
                forget = partial(sender.membership.listeners.remove, listener)
                weakref.finalize(sender, self.messenger.soon, forget).atexit = False
                for rank, exit_reason in list(sender.membership.ended.items()):
                    self.messenger.soon(partial(sender.on_proc_ended, rank, exit_reason))
        return sender

    def take_unflushed(self) -> list[tuple[ActorSender, Route]]:
        """Return the routes that have carried work since they were last returned."""
        with self.messenger.lock:
            found = [(sender, route) for sender in list(self.expected) for route in list(sender.unflushed)]
            for sender, route in found:
                sender.unflushed.discard(route)
        return found

    def close(self) -> None:
        """Call this at exit. Python finalizes the script's globals only if no daemon thread can reach them."""
        self.unread_errors.show()
        for sender in list(self._by_mesh.values()):
            sender.forget_classes()

    def on_credit(self, credit: wire.Credit) -> None:
        if sender := self._by_mesh.get(credit.mesh):
            sender.on_credit(credit.rank, credit.size)

    def on_actor_ended(self, ended: wire.ActorEnded) -> None:
        if sender := self._by_mesh.get(ended.mesh):
            sender.end(ended.rank, ended.exit_reason)
