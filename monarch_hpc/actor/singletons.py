"""Actors of which the whole program has one, in the controller's process."""

from __future__ import annotations

import functools
import threading
from typing import Any, TypeVar

from monarch_hpc.actor.calls.actor_mesh import ActorMesh, spawn_actors
from monarch_hpc.actor.instance import this_proc
from monarch_hpc.actor.procs.proc_mesh import ProcMesh, mesh_of, run_on
from monarch_hpc.runtime.calls import membership
from monarch_hpc.runtime.calls.future import Future
from monarch_hpc.runtime.calls.messenger import NODE
from monarch_hpc.runtime.calls.pending import Pending
from monarch_hpc.runtime.execution import context
from monarch_hpc.runtime.protocol import wire
from monarch_hpc.shape import Shape

A = TypeVar("A")

_lock = threading.Lock()
_meshes: dict[str, ActorMesh[Any]] = {}


def get_or_spawn_controller(name: str, Class: type[A], /, *args: Any, **kwargs: Any) -> Future[A]:
    """Return a future of the one actor of this name, which the first request builds. Its failure is no fault."""
    context.current()
    found = run_on(_controller(), _get_or_spawn_controller, name, Class, args, kwargs)
    return found._then(lambda meshes: meshes.get(0))


@functools.cache
def _controller() -> ProcMesh:
    return mesh_of(membership.group_of_node(NODE.controller), Shape.of({}))


def _get_or_spawn_controller(name: str, kind: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with _lock:
        known = _meshes.get(name)
        if known is None or any(ending.orderly for ending in known._remote.ended.values()):
            here = this_proc()
            _meshes[name] = spawn_actors(context.process(), here._group, here._shape, name, kind, args, kwargs, True)
            known = None
        remote = _meshes[name]._remote
    if known is None or remote.ended:  # Raises if it has failed. Later requests need not queue behind its work.
        Pending(remote, remote.route_to(0), remote.spec.view, wire.READY).start(b"")._result()
    return _meshes[name]
