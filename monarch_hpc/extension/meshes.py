"""Proc and actor meshes: running a feature's code on them, and what lies behind a handle or an endpoint.

A `ProcGroup` is all the procs of one `spawn_procs`. Ranks here are ranks in that group, as `shape_of(mesh)` has them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from monarch_hpc.actor import ActorMesh, Future, HostMesh, ProcMesh
from monarch_hpc.actor.calls.actor_mesh import sender_of, spawn_actors
from monarch_hpc.actor.calls.endpoints import AnswerStream, after_queued_calls, describe_endpoint, run_in_turn
from monarch_hpc.actor.procs import proc_mesh
from monarch_hpc.actor.procs.proc_mesh import mesh_of, run_on
from monarch_hpc.actor.singletons import controller_procs
from monarch_hpc.actor.tensors import HoldsShards
from monarch_hpc.runtime.base.future import finished, outcome
from monarch_hpc.runtime.calls import context
from monarch_hpc.runtime.calls.membership import Membership
from monarch_hpc.runtime.controller import console, controller
from monarch_hpc.runtime.execution.wiring import runtime
from monarch_hpc.runtime.protocol.wire import ExitReason
from monarch_hpc.runtime.protocol.wire import Group as ProcGroup
from monarch_hpc.shape import Shape, Slice, shape_of


def spawn_system_actor(procs: ProcMesh, name: str, kind: type, *args: Any, outlives_caller: bool = False) -> Any:
    """Like `ProcMesh.spawn`, for a feature's own actor: it leaves the main thread free, and its failure is no fault.

    Args:
        outlives_caller: This process owns it, and not the actor that is running.
    """
    owner = runtime().owner if outlives_caller else context.current()
    return spawn_actors(owner, group_of(procs), shape_of(procs), name, kind, args, {}, internal=True)


def spawn_expendable(hosts: HostMesh, **wishes: Any) -> ProcMesh:
    """Like `spawn_procs`, for procs whose failures are no faults, even on a host that is gone already."""
    with runtime().messenger.inbox.dispatch_lock:  # No news is handled before the monitor is there.
        procs = hosts.spawn_procs(**wishes)
        procs.monitor()
    return procs


def kill(procs: ProcMesh, reason: str) -> Future[None]:
    """Like `ProcMesh.stop`, with no wait for a running endpoint."""
    return procs._owned("stop").stop(reason, patience=0.01)


def owned_procs() -> list[ProcMesh]:
    """Return meshes that hold each live proc that this process has spawned, apart from this process itself."""
    found, here = [], runtime().messenger.address
    for procs in list(runtime().supervisor.procs.values()):
        group, ended = procs.spawn.group, procs.membership.ended
        if not (procs.membership.stopping or procs.over.done()):
            ranks = [rank for rank in procs.shape.ndslice if rank not in ended and group.address(rank) != here]
            singles = (Shape([], Slice(offset=rank, sizes=[], strides=[])) for rank in ranks)
            found += [mesh_of(group, shape) for shape in ([procs.shape] if len(ranks) == len(procs.shape) else singles)]
    return found


def group_of(mesh: ProcMesh | ActorMesh[Any]) -> ProcGroup:
    """Return the group of which a mesh has some or all procs."""
    return proc_mesh.group_of(mesh) if isinstance(mesh, ProcMesh) else membership_of(mesh).group


def includes_this_process(group: ProcGroup) -> bool:
    """Say whether some rank of a group runs in this process."""
    return runtime().messenger.name in group.kept.values()


def shares_processes(group: ProcGroup) -> bool:
    """Say whether several ranks of a group run in one process."""
    return len(set(group.kept.values())) < len(group.kept)


def is_original(mesh: HostMesh | ProcMesh) -> bool:
    """Say whether a handle is the one that its maker got, and neither a view nor a received copy."""
    return mesh._original


def membership_of(actors: ActorMesh[Any]) -> Membership:
    """Return what this process knows of the actors' procs: which have `ended`, and the `listeners` that hear of it."""
    return sender_of(actors).membership


def ended_actors(actors: ActorMesh[Any]) -> Mapping[int, ExitReason]:
    """Return why each actor that is known to be gone has ended, by rank. The mapping stays up to date."""
    return sender_of(actors).ended


def known_of_ranks(
    mesh: HostMesh | ProcMesh | ActorMesh[Any],
) -> tuple[Callable[[int], str] | None, Callable[[int], ExitReason | None] | None]:
    """Return functions from a rank to its host's name and to why it has ended, or None for what is not known here.

    This sends nothing and waits for nothing.
    """
    if isinstance(mesh, ActorMesh):
        return group_of(mesh).hostname, ended_actors(mesh).get
    started: Future[Any] = mesh._shared.hosts if isinstance(mesh, HostMesh) else mesh._procs
    if not (known := started.done() and outcome(started)[0]):
        return None, None
    if isinstance(mesh, HostMesh):
        return lambda rank: known[rank].hostname, lambda rank: known[rank].lost
    return known.group.hostname, known.owned.membership.ended.get if known.owned else None


def set_forwarding(procs: ProcMesh, is_on: bool, window: float | None = None) -> Future[None]:
    """In the controller, choose whether procs' output is shown, and for how many seconds equal lines are merged."""
    if not (root := controller.here()):  # Output goes only there.
        return finished(None)
    return root.console.choose(group_of(procs).id, shape_of(procs).ranks(), console.Forwarding(is_on, window))
