"""Ownership. Each mesh has one owner, which hears of its failures, and which it does not outlive."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from monarch_hpc import config
from monarch_hpc.errors import SupervisionError
from monarch_hpc.runtime.base.future import Future, Promise, gather, on_done
from monarch_hpc.runtime.calls import reports
from monarch_hpc.runtime.calls.pending import PendingEach, PendingSpawn
from monarch_hpc.runtime.calls.senders import ActorSender, Senders
from monarch_hpc.runtime.protocol import tree, wire
from monarch_hpc.shape import Shape

T = TypeVar("T")
NO_DIMENSIONS = tree.encode_view(Shape.of({}))
Lineage = list[tuple[str, str, bytes, int]]


class Owner:
    """An actor, or the code of a process that runs in none."""

    def __init__(self, id: str, lineage: Lineage, group: wire.Group | None = None) -> None:
        self.id, self.lineage, self.group = id, lineage, group
        self.children: list[OwnedActors | OwnedProcs] = []
        self._work: set[Future[Any]] = set()

    @property
    def path(self) -> str:
        return self.lineage[-1][1]

    def on_failure(self, failure: reports.MeshFailure) -> None:
        """Take the failure of something owned. Called on the I/O thread."""
        raise NotImplementedError

    def end(self, reason: str, orderly: bool) -> None:
        """Stop or fail, at the wish of the actor's own code."""
        raise RuntimeError("Only an actor can be stopped or aborted. To end the controller, call sys.exit().")

    def finish_before_exit(self, work: Future[T]) -> Future[T]:
        """Have `stop_children` wait for some work too."""
        self._work.add(work)
        on_done(work, lambda: self._work.discard(work))
        return work

    def stop_children(self, reason: str, patience: float | None = None) -> Future[Any]:
        """Stop all that this owns. Procs stop the actors in them."""
        children = list(self.children)
        groups = {child.membership for child in children if isinstance(child, OwnedProcs)}
        alone = [child for child in children if isinstance(child, OwnedProcs) or child.sender.membership not in groups]
        return gather([child.stop(reason, patience) for child in reversed(alone)] + list(self._work))


class OwnedActors:
    """An actor mesh, spawned by making this."""

    def __init__(
        self, supervisor: Supervisor, owner: Owner, spec: wire.ActorSpec, group: wire.Group, body: wire.Body
    ) -> None:
        self._supervisor, self._owner = supervisor, owner
        self._stopped: PendingEach | None = None
        self._gone = 0
        owner.children.append(self)
        self.sender = supervisor.senders.sender_for(spec, group, self._adopt)
        call = PendingSpawn(self.sender, self.sender.route(spec.view), spec.view, wire.SPAWN, lambda _: None)
        self.initialized: Future[None] = call.start(body, (spec, wire.encode(group)))

    def _adopt(self, sender: ActorSender) -> None:
        self.sender, sender.on_end = sender, self._on_end

    def is_live_at(self, rank: int) -> bool:
        sender = self.sender
        return not (self._stopped or sender.spec.internal or rank in sender.ended) and rank in sender.shape.ndslice

    def _on_end(self, rank: int, exit_reason: wire.ExitReason) -> None:
        sender = self.sender
        if self.is_live_at(rank) and not (exit_reason.orderly or sender.membership.stopping):
            procs = self._supervisor.procs.get(sender.membership.group.id)
            if procs:
                procs.actor_failures.append(exit_reason)
            if procs and procs.monitor:
                procs.monitor(rank, exit_reason, True)
            else:
                failure = reports.MeshFailure(sender.spec.name, sender.shape.ndslice.index(rank), exit_reason)
                self._owner.on_failure(failure)
        self._gone += 1
        if self._gone == sender.size and self in self._owner.children:
            self._owner.children.remove(self)

    def stop(self, reason: str, patience: float | None = None) -> Future[None]:
        messenger = self.sender.messenger
        with messenger.lock:
            if self._stopped is None:
                sender, view = self.sender, self.sender.spec.view
                self._stopped = call = PendingEach(sender, sender.route(view), view, wire.STOP)
                call.start(reason.encode(errors="replace"))
                on_done(call, lambda: messenger.soon(lambda: self._on_stopped(reason)))
        messenger.soon(partial(_give_up, weakref.ref(self._stopped), patience or config.seconds("stop_actor_timeout")))
        return self._stopped

    def _on_stopped(self, reason: str) -> None:
        for rank in self.sender.shape.ndslice:
            self.sender.end(rank, stopped(reason, self.sender.membership.group.hostname(rank)))


def _give_up(stopping: weakref.ref[PendingEach], left: float) -> None:
    """Wait in steps, or a program that stops many actors would keep a timer for each."""
    if (call := stopping()) and not call.done():
        if left > 0:
            call.sender.messenger.timers.later(min(left, 1), partial(_give_up, stopping, left - 1))
        else:
            call.give_up()


def stopped(reason: str, hostname: str) -> wire.ExitReason:
    return wire.ExitReason("", f"It was stopped: {reason}.", hostname, orderly=True)


class OwnedProcs:
    """A proc mesh, spawned by making this.

    Args:
        lost: The hosts, by index, that are already known to be gone.
    """

    def __init__(
        self, supervisor: Supervisor, owner: Owner, spawn: wire.Spawn, shape: Shape, lost: dict[int, wire.ExitReason]
    ) -> None:
        group = spawn.group
        self._supervisor, self._messenger = supervisor, supervisor.senders.messenger
        self.owner, self.spawn, self.shape = owner, spawn, shape
        self.membership = supervisor.senders.membership_of(group)
        self.monitor: Callable[[int, wire.ExitReason, bool], None] | None = None  # Also told whether an actor crashed.
        self.actor_failures: list[wire.ExitReason] = []
        self._starting = set(shape.ndslice).difference(group.kept)
        self._unread = reports.UnreadFailures(self._messenger)
        self.initialized: Promise[bool] = Promise(lambda: f"the {self._name_ranks(set(self._starting))} to start.")
        self.over: Promise[None] = Promise(f"the procs of {spawn.name} to end.")
        owner.children.append(self)
        supervisor.procs[group.id] = self
        self.membership.listeners.append(self._on_end)
        for rank in shape.ndslice:
            if exit_reason := lost.get(rank // group.per_host):
                self._messenger.soon(partial(self.membership.end, rank, exit_reason, True))
        self.membership.watch([rank for rank in shape.ndslice if rank // group.per_host not in lost], spawn.timeouts)
        hosts = [index for index in range(len(group.hosts)) if index not in lost]
        self._messenger.post(self._messenger.daemon, wire.Cast(group.id, -1, hosts, spawn))
        if not self._starting:
            self.initialized.set(True)

    def _name_ranks(self, ranks: set[int]) -> str:
        return f"proc mesh {self.spawn.name} ({reports.format_ranks(ranks)})"

    def on_ready(self, ready: wire.ProcReady) -> None:
        self._starting.discard(ready.rank)
        if raised := ready.error:
            point = tree.point_in(tree.encode_view(self.shape), ready.rank)
            self.initialized.finish(lambda: _raise(reports.actor_error({point: raised})))
        elif not self._starting:
            self.initialized.set(True)

    def _on_end(self, rank: int, exit_reason: wire.ExitReason) -> None:
        if self.monitor:
            self.monitor(rank, exit_reason, False)
        elif not (exit_reason.orderly or self.membership.stopping or self._has_own_actor_at(rank)):
            text = f"The {self._name_ranks({rank})} has failed:\n{exit_reason.text}"
            self.owner.on_failure(reports.MeshFailure(self.spawn.name, rank, wire.replace(exit_reason, text=text)))
        if rank in self._starting and exit_reason.orderly:
            # The news of a failed bootstrap, which says more, may be just behind.
            delay = 0.2 * (not self.membership.stopping)
            self._messenger.timers.later(delay, partial(self._fail_start, rank, exit_reason))
        elif rank in self._starting:
            self._fail_start(rank, exit_reason)
        if self.membership.is_over():
            self._messenger.timers.later(0, self.hand_over)

    def _fail_start(self, rank: int, exit_reason: wire.ExitReason) -> None:
        unread, point = self._unread, tree.point_in(tree.encode_view(self.shape), rank)
        error = SupervisionError(f"The {self._name_ranks({rank})} did not start:\n{exit_reason.text}")

        def load() -> bool:
            unread.read()
            raise reports.located(error, point, exit_reason.hostname)

        unread.add(exit_reason)
        self.initialized.finish(load)

    def _has_own_actor_at(self, rank: int) -> bool:
        return any(
            isinstance(child, OwnedActors) and child.sender.membership is self.membership and child.is_live_at(rank)
            for child in self.owner.children
        )

    def hand_over(self) -> None:
        """Own the procs no longer: they are gone, or have joined a new mesh."""
        if self.over.done():
            return
        self.owner.children.remove(self)
        self.membership.listeners.remove(self._on_end)
        self.over.set(None)
        self._messenger.timers.later(1, lambda: self._supervisor.procs.pop(self.membership.group.id))

    def stop(self, reason: str, patience: float | None = None) -> Future[None]:
        """Stop the procs. One whose endpoint still runs after `patience` seconds does not wait for it.

        With no end to the patience, nothing is killed until a later `stop`.
        """
        if self.over.done() and not self.membership.is_over():
            return self.over
        self.membership.stopping = True
        group, deadline, is_hasty = self.membership.group, config.seconds("mesh_terminate_timeout"), False
        if patience is None:
            patience = config.seconds("stop_actor_timeout")
        elif patience == math.inf:
            deadline = patience
        else:
            deadline, is_hasty = min(deadline, patience + config.seconds("cleanup_timeout")), True
        for index, ranks in tree.ranks_by_host(tree.encode_view(self.shape), group.per_host).items():
            if names := [group.name(rank) for rank in ranks if rank not in self.membership.ended]:
                kill = wire.Kill(names, f"was stopped: {reason}", deadline, patience, is_hasty)
                self._messenger.post(wire.address(group.hosts[index]), kill)
        return self.over


def _raise(error: BaseException) -> Any:
    raise error


class Supervisor:
    """What the owners in one process share."""

    def __init__(self, senders: Senders) -> None:
        self.senders = senders
        self.procs: dict[str, OwnedProcs] = {}  # By group, whichever actor owns them.
        self._mesh_numbers = itertools.count()

    def new_actor_spec(
        self, owner: Owner, name: str, kind: type, shape: Shape, is_async: bool, internal: bool
    ) -> wire.ActorSpec:
        id = f"{self.senders.messenger.address}\0{next(self._mesh_numbers)}"
        qualified = f"{kind.__module__}.{kind.__name__}"
        view, has_cleanup = tree.encode_view(shape), hasattr(kind, "__cleanup__")
        return wire.ActorSpec(id, name, qualified, view, owner.lineage, is_async, internal, has_cleanup)

    def on_proc_ready(self, ready: wire.ProcReady) -> None:
        if procs := self.procs.get(ready.group):
            procs.on_ready(ready)
