"""Calls that wait for answers."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, TypeVar

from monarch_hpc.errors import CallCancelled
from monarch_hpc.runtime.base.future import Future, Promise, gather, on_done, wait, wait_all
from monarch_hpc.runtime.calls import reports
from monarch_hpc.runtime.calls.senders import ActorSender, Route
from monarch_hpc.runtime.messaging import codec
from monarch_hpc.runtime.messaging.messenger import Messenger
from monarch_hpc.runtime.protocol import tree, wire

T = TypeVar("T")
_ERROR_GRACE = 0.1  # A death makes its peers raise. Their errors wait this long for the news of it.
_QUERIES, _QUERY_TIME = 16, 0.25


class Question(Promise[bytes]):
    """The one answer to a message that the runtime answers itself, sent with `port`."""

    __slots__ = ("_ports", "port")

    def __init__(self, messenger: Messenger, about: str = "") -> None:
        super().__init__(about)
        self.port, self._ports = messenger.new_port(), messenger.ports
        self._ports[self.port] = self

    def deliver(self, rank: int, status: int, body: wire.Body) -> None:
        self.close()
        self._set(body)

    def close(self) -> None:
        self._ports.pop(self.port, None)


def ask_daemon(messenger: Messenger, host: str, verb: str) -> Question:
    """Send a `Control`. If the host is lost, the question stays open."""
    question = Question(messenger, f"an answer from the worker at {wire.url_and_key(host)[0]}.")
    messenger.post(wire.address(host), wire.Control(verb, messenger.address, question.port))
    return question


def _load(sender: ActorSender, view: bytes, method: str, rank: int, status: int, body: wire.Body) -> Any:
    """Return or raise what one rank answered."""
    if status == wire.OK:
        return codec.loads(body)
    if status == wire.RAISE:
        raise codec.loads(body)
    point, call = tree.point_in(view, rank), f"{sender.spec.name}.{method.strip('<>+')}"
    if status == wire.ERROR:
        raise reports.actor_error({point: wire.decode_as(body, type=wire.Raised)})
    if status == wire.DEAD:
        raise reports.supervision_error(call, sender.ended[rank], point)
    raise CallCancelled(f"The call {call} was cancelled.")


def _read(unread: reports.UnreadFailures, load: Callable[[], T]) -> T:
    unread.read()
    return load()


class Pending(Future[T]):
    """A call to one actor, and the base of those to several. It stays at its port until every rank has answered."""

    __slots__ = ("_left", "_method", "_port", "_route", "_unread", "_view", "sender")
    _merges = False
    _all_or_none = True

    def __init__(self, sender: ActorSender, route: Route, view: bytes, method: str) -> None:
        self._loaders, self._outcomes, self._callbacks = [], [], []
        self.sender, self._route, self._view, self._method = sender, route, view, method
        self._left = set(route.members)
        self._unread: reports.UnreadFailures | None = None
        self._port = sender.messenger.new_port()

    def start(
        self, body: wire.Body, spawn: tuple[wire.ActorSpec, bytes] | None = None, port: tuple[str, int] | None = None
    ) -> Any:
        sender, route, messenger = self.sender, self._route, self.sender.messenger
        call = wire.Call(sender.spec.id, 0, messenger.address, 0, self._view, self._method, body, self._port)
        call.spawn, call.port = spawn, port
        if sender.ended and self._all_or_none and not route.members.isdisjoint(list(sender.ended)):
            # The others might hang in a collective. Only find out whether they have failed too.
            call.method, call.body = wire.READY, b""
        messenger.ports[self._port] = self
        try:
            gone = sender.send(route, call, self._merges)
        except BaseException:
            messenger.ports.pop(self._port, None)
            raise
        if not route.whole:
            for rank in route.ranks:
                sender.asked[rank] += 1
        for rank in gone:
            messenger.soon(partial(self.deliver, rank, wire.DEAD, b""))
        return self

    def _block(self, timeout: float | None) -> bool:
        """Read the answers on this thread, until something else comes."""
        messenger = self.sender.messenger
        inbox = messenger.inbox
        if messenger.lock._is_owned() or inbox.dispatch_lock._is_owned():
            return super()._block(timeout)
        waiter, deadline = inbox.waiter(), None if timeout is None else time.monotonic() + timeout
        try:
            self._when_done(waiter.wake)
            while not self._loaders:
                timeout = deadline and max(deadline - time.monotonic(), 0)
                stirred = waiter.sleep(-1 if timeout is None else min(timeout, 3600))
                if (stirred and not inbox.read_answers(self._port, self._take_answer)) or timeout == 0:
                    break
        except BaseException:
            inbox.soon(int)  # This thread may have been woken for the inbox, which someone must read.
            raise
        finally:
            if self._callbacks:
                self._abandon(waiter.wake)
        return bool(self._loaders) or super()._block(timeout)

    def deliver(self, rank: int, status: int, body: wire.Body) -> None:
        if status == wire.OK:
            self._take(rank, body)
        elif self._count(rank):
            if status == wire.DEAD and body:
                self.sender.end(rank, wire.decode_as(body, type=wire.ExitReason))
            self._on_failure(rank, status, body)
            self._settle()

    def _take_answer(self, answer: wire.Answer) -> bool:
        """Like `deliver`, for what may be interrupted at any point and then run again. Say whether this is such."""
        if answer.status == wire.OK:
            self._take(answer.rank, answer.body)
        elif type(self) is Pending:
            self._count(answer.rank)
            self._on_failure(answer.rank, answer.status, answer.body)
            self._settle()
        else:
            return False
        return True

    def _count(self, rank: int) -> bool:
        """Say whether this is the rank's first answer."""
        if rank not in self._left:
            return False
        self._left.remove(rank)
        self.sender.answered[rank] += 1
        return True

    def _take(self, rank: int, body: wire.Body) -> None:
        """Take a good answer. This may be interrupted at any point, and then run again."""
        self._count(rank)
        if self._route.latest == self._port:  # All that was sent has left the mailbox, so it needs no credit.
            self._route.uncredited = 0
        self._finish(partial(codec.loads, body))
        self.sender.messenger.ports.pop(self._port, None)

    def _on_failure(self, rank: int, status: int, body: wire.Body) -> None:
        if status == wire.DEAD or not self._loaders:  # A cancelled call's error is nobody's concern.
            self._finish(self._loader(rank, status, body))

    def _settle(self) -> None:
        if not self._left:
            self.sender.messenger.ports.pop(self._port, None)

    def _loader(self, rank: int, status: int, body: wire.Body) -> Callable[[], Any]:
        load = partial(_load, self.sender, self._view, self._method, rank, status, body)
        if status == wire.ERROR:
            return reports.UnreadError(self.sender.unread_errors, body, load)
        if status != wire.DEAD:
            return load
        self._unread = self._unread or reports.UnreadFailures(self.sender.messenger)
        self._unread.add(self.sender.ended[rank])
        return partial(_read, self._unread, load)

    def cancel(self, *, interrupt: bool = False) -> bool:
        if self.done() or self._method[0] == "<":
            return False
        self._finish(partial(_load, self.sender, self._view, self._method, self._route.ranks[0], wire.CANCELLED, b""))
        method = wire.INTERRUPT if interrupt else wire.CANCEL
        address = self.sender.messenger.address
        call = wire.Call(self.sender.spec.id, 0, address, 0, self._view, method, wire.encode(self._port), 0)
        self.sender.send(self._route, call)
        return True

    def _needs(self) -> list[tuple[str, str, int, int]]:
        group = self.sender.membership.group
        return [(group.address(rank), self.sender.spec.id, rank, self._port) for rank in sorted(self._left)]

    def _describe(self) -> str:
        call = f"{self.sender.spec.name}.{self._method.strip('<>+')}"
        needs, messenger = self._needs(), self.sender.messenger
        if not needs:
            return f"the call {call}, which has been answered since."
        questions = {rank: Question(messenger) for _, _, rank, _ in needs[:_QUERIES]}
        for address, mesh, rank, port in needs[:_QUERIES]:
            messenger.post(address, wire.StatusQuery(mesh, rank, messenger.address, questions[rank].port, port))
        wait_all(questions.values(), _QUERY_TIME)
        index = tree.decode_view(self._view).ndslice.index
        states: dict[tuple[str, str], list[int]] = {}
        for rank, question in questions.items():
            question.close()
            state = wait(question).decode() if question.done() else "its proc is starting, or holds the GIL"
            states.setdefault((self.sender.membership.group.hostname(rank), state), []).append(index(rank))
        lines = [f"  {reports.format_ranks(ranks)} on {host}: {state}" for (host, state), ranks in states.items()]
        late = reports.format_ranks(index(need[2]) for need in needs)
        return "\n".join([f"the call {call}. No answer yet from {late}.", *lines])


class PendingAll(Pending[T]):
    """A call to all ranks of a view, whose value is `wrap` of their values. It fails on the first error."""

    __slots__ = ("_bodies", "_errors", "_wrap")
    _merges = True

    def __init__(
        self, sender: ActorSender, route: Route, view: bytes, method: str, wrap: Callable[[list[Any]], T]
    ) -> None:
        super().__init__(sender, route, view, method)
        self._wrap = wrap
        self._bodies: dict[int, wire.Body] = {}
        self._errors: dict[int, tuple[int, bytes]] = {}

    def _take(self, rank: int, body: wire.Body) -> None:
        self._bodies.setdefault(rank, body)
        self._count(rank)
        self._settle()

    def _on_failure(self, rank: int, status: int, body: wire.Body) -> None:
        if status == wire.DEAD:
            return super()._on_failure(rank, status, body)
        if not self._errors:
            self.sender.messenger.timers.later(_ERROR_GRACE, self._raise_if_hosts_live)
        self._errors[rank] = (status, body)

    def _settle(self) -> None:
        if self._left:
            return
        if self._errors:
            self._raise_errors()
        bodies, ranks, wrap = self._bodies, self._route.ranks, self._wrap
        self._finish(lambda: wrap([codec.loads(bodies[rank]) for rank in ranks]))
        super()._settle()

    def _raise_if_hosts_live(self) -> None:
        """A host's death takes longer to be sure of than a proc's. So ask those that have not answered."""
        if self._loaders:
            return
        group, messenger = self.sender.membership.group, self.sender.messenger
        hosts = {group.hosts[rank // group.per_host] for rank in self._left} - {messenger.host}
        on_done(gather([ask_daemon(messenger, host, "facts") for host in hosts]), self._raise_errors)

    def _raise_errors(self) -> None:
        if self._loaders:
            return
        rank, (status, body) = next(iter(self._errors.items()))
        if status != wire.ERROR:
            return self._finish(self._loader(rank, status, body))
        view, errors = self._view, {rank: body for rank, (kind, body) in self._errors.items() if kind == status}

        def load() -> NoReturn:
            raised = {
                tree.point_in(view, rank): wire.decode_as(body, type=wire.Raised) for rank, body in errors.items()
            }
            raise reports.actor_error(raised)  # type: ignore[arg-type]

        self._finish(reports.UnreadError(self.sender.unread_errors, body, load))


class PendingSpawn(PendingAll[T]):
    """Live procs get their actors even if others are dead."""

    __slots__ = ()
    _all_or_none = False


class PendingEach(Pending[None]):
    """Done when every rank has answered, however."""

    __slots__ = ()
    _all_or_none = False

    def _take(self, rank: int, body: wire.Body) -> None:
        self._count(rank)
        self._settle()

    def _on_failure(self, rank: int, status: int, body: wire.Body) -> None:
        pass

    def _settle(self) -> None:
        if not self._left:
            self._set(None)
        super()._settle()

    def give_up(self) -> None:
        self._set(None)


class PendingStream(PendingEach):
    """One future per rank, finished in the order in which the answers come."""

    __slots__ = ("_unfinished", "futures")

    def __init__(self, sender: ActorSender, route: Route, view: bytes, method: str) -> None:
        super().__init__(sender, route, view, method)
        self.futures = [_Streamed(self) for _ in route.ranks]
        self._unfinished = deque(self.futures)

    def _take(self, rank: int, body: wire.Body) -> None:
        if self._count(rank):
            self._unfinished.popleft().finish(partial(codec.loads, body))
            self._settle()

    def _on_failure(self, rank: int, status: int, body: wire.Body) -> None:
        self._unfinished.popleft().finish(self._loader(rank, status, body))

    def _is_awaited(self) -> bool:
        return any(future._is_awaited() for future in self.futures)


class _Streamed(Promise[Any]):
    __slots__ = ("_call",)

    def __init__(self, call: PendingStream) -> None:
        super().__init__(call._describe)
        self._call = call

    def cancel(self, *, interrupt: bool = False) -> bool:
        return not self.done() and self._call.cancel(interrupt=interrupt)

    def _needs(self) -> list[tuple[str, str, int, int]]:
        needs = self._call._needs()
        return needs if len(needs) == 1 else []  # Any one answer would do.
