"""What code can learn of the actor that runs it."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from monarch_hpc.actor.procs.proc_mesh import ProcMesh, mesh_of
from monarch_hpc.runtime.base.future import Future, then
from monarch_hpc.runtime.calls import context as running_context
from monarch_hpc.runtime.calls import membership
from monarch_hpc.runtime.calls.supervision import Lineage, Owner
from monarch_hpc.runtime.controller.controller import Controller
from monarch_hpc.runtime.execution.wiring import runtime
from monarch_hpc.runtime.protocol import tree
from monarch_hpc.shape import Point, Shape


@dataclass(frozen=True)
class ActorId:
    actor_name: str
    proc_id: str
    number: str

    def __str__(self) -> str:
        return f"{self.proc_id}.{self.actor_name}-{self.number}"


class Identity:
    """An actor's name, its spawn point and its creator. `str` gives its path of creators."""

    def __init__(self, lineage: Lineage) -> None:
        self._lineage = lineage

    @property
    def name(self) -> str:
        return self._lineage[-1][0]

    @property
    def rank(self) -> Point:
        return tree.point_in(*self._lineage[-1][2:])

    @property
    def creator(self) -> Identity | None:
        return Identity(self._lineage[:-1]) if len(self._lineage) > 1 else None

    def __repr__(self) -> str:
        return self._lineage[-1][1]

    def __reduce__(self) -> tuple[type, tuple[Lineage]]:
        return Identity, (self._lineage,)


class Instance(Identity):
    """The running actor."""

    def __init__(self, owner: Owner) -> None:
        super().__init__(owner.lineage)
        self._owner = owner

    @property
    def proc_mesh(self) -> ProcMesh:
        """The mesh that the actor was spawned on."""
        group = self._owner.group
        return mesh_of(group, tree.decode_view(self._lineage[-1][2])) if group else this_proc()

    @property
    def proc(self) -> ProcMesh:
        return this_proc()

    @property
    def proc_id(self) -> str:
        messenger = runtime().messenger
        return f"controller-{_digest(messenger.address)}" if messenger.is_controller else messenger.name

    @property
    def actor_id(self) -> ActorId:
        name = "client" if isinstance(self._owner, Controller) else self.name
        return ActorId(name, self.proc_id, _digest(self._owner.id))

    @property
    def class_name(self) -> str | None:
        """The full name of the actor's class."""
        spec = getattr(self._owner, "spec", None)
        return spec.kind if spec else None

    def abort(self, reason: str | None = None) -> None:
        """Fail this actor. The running call fails too, and queued ones do not run."""
        self._owner.end(reason or "no reason provided", orderly=False)

    def stop(self, reason: str | None = None) -> None:
        """Stop this actor once the running endpoint returns."""
        self._owner.end(reason or "it stopped itself", orderly=True)


def _digest(text: str) -> str:
    import hashlib

    return hashlib.blake2b(text.encode(), digest_size=6).hexdigest()


@dataclass(frozen=True)
class Context:
    actor_instance: Instance
    message_rank: Point  # The actor's place in the view that the caller used.


def context() -> Context:
    return Context(Instance(running_context.current()), current_rank())


def current_rank() -> Point:
    """Return this actor's place in the view that the caller used; outside an endpoint, where it was spawned."""
    owner, call = running_context.running.get() or (runtime().owner, None)
    return tree.point_in(call.view, call.rank) if call else tree.point_in(*owner.lineage[-1][2:])


def current_size() -> dict[str, int]:
    return dict(current_rank().extent)


def current_actor_name() -> str:
    """Return a name that no other actor has."""
    return str(context().actor_instance.actor_id)


@functools.cache
def this_proc() -> ProcMesh:
    """Return this process, as a mesh with no dimensions."""
    return mesh_of(membership.group_of_process(runtime().messenger.address), Shape.of({}))


def shutdown_context(host_timeout: float | None = None) -> Future[None]:
    """Stop all that the controller owns. Unlike the script's end, this drops queued messages.

    Args:
        host_timeout: The seconds that a running endpoint may hold this up; by default `stop_actor_timeout`.
    """
    runtime().messenger.pool.clear()
    return then(runtime().owner.stop_children("the context was shut down", host_timeout), lambda _: None)
