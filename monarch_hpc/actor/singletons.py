"""Actors of which the whole program has one, in the controller's process."""

from __future__ import annotations

import functools
import threading
from typing import Any, TypeVar

from monarch_hpc.actor.calls.actor_mesh import ActorMesh, sender_of, spawn_actors
from monarch_hpc.actor.instance import this_proc
from monarch_hpc.actor.procs.proc_mesh import ProcMesh, group_of, mesh_of, run_on
from monarch_hpc.keywords import by_name_too
from monarch_hpc.runtime.base.future import Future, then, wait
from monarch_hpc.runtime.base.hooks import Hook
from monarch_hpc.runtime.calls import membership
from monarch_hpc.runtime.calls.pending import Pending
from monarch_hpc.runtime.execution.wiring import runtime
from monarch_hpc.runtime.protocol import wire
from monarch_hpc.shape import Shape

A = TypeVar("A")


class _Singletons:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.meshes: dict[str, ActorMesh[Any]] = {}


_singletons = _Singletons()  # Only the controller's has any.


@by_name_too
def get_or_spawn_controller(name: str, Class: type[A], /, *args: Any, **kwargs: Any) -> Future[A]:
    """Return a future of the one actor of this name, which the first request builds. Its failure is no fault."""
    found = run_on(controller_procs(), _get_or_spawn_controller, name, Class, args, kwargs)
    return then(found, lambda meshes: meshes.get(0))


@functools.cache
def controller_procs() -> ProcMesh:
    """Return the controller's process, as a mesh with no dimensions."""
    return mesh_of(membership.group_of_process(runtime().messenger.controller), Shape.of({}))


def _get_or_spawn_controller(name: str, kind: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    meshes = _singletons.meshes
    with _singletons.lock:
        known = meshes.get(name)
        if known is None or any(exit_reason.orderly for exit_reason in sender_of(known).ended.values()):
            here = group_of(this_proc())
            meshes[name] = spawn_actors(runtime().owner, here, Shape.of({}), name, kind, args, kwargs, True)
            known = None
        sender = sender_of(meshes[name])
    if known is None or sender.ended:  # Raises if it has failed. Later requests need not queue behind its work.
        wait(Pending(sender, sender.route_to(0), sender.spec.view, wire.READY).start(b""))
    return meshes[name]


def debug_controller() -> Any:
    """Return the debugger's actor, and start its server if no breakpoint has."""
    return Hook.DEBUG_CONTROLLER.load()()
