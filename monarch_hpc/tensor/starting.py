"""The ways to start an engine, and its end when the script's comes."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from monarch_hpc import torch_internals
from monarch_hpc.actor import ProcMesh, proc_mesh
from monarch_hpc.extension.allocation import checked_sizes
from monarch_hpc.extension.futures import wait
from monarch_hpc.extension.meshes import group_of, mesh_of
from monarch_hpc.shape import Shape, shape_of
from monarch_hpc.tensor.api.mesh import DeviceMesh, view_of
from monarch_hpc.tensor.base.patches import while_running
from monarch_hpc.tensor.dispatch.activation import no_mesh
from monarch_hpc.tensor.engine.client import Backend, Engine
from monarch_hpc.tensor.engine.connection import Connection, NoWorkers
from monarch_hpc.tensor.rewrites import (
    conversions,  # noqa: F401  (they add patches)
    idioms,  # noqa: F401  (they add patches)
    interrupts,  # noqa: F401  (they add patches)
)
from monarch_hpc.tensor.serialization import (
    dataloader,  # noqa: F401  (they add patches)
    loading,  # noqa: F401  (they add patches)
)
from monarch_hpc.tensor.values.generators import Generators
from monarch_hpc.tensor.values.mirrors import MemoryMirrors
from monarch_hpc.tensor.without_gpu import devices  # noqa: F401  (they add patches)

_shared: dict[str, Engine] = {}  # By group of procs, the engine that `procs.activate()` uses.
_running: set[Engine] = set()
_FORKED = (
    "A forked child cannot use a distributed tensor. Give it the copy from inspect(tensor). The workers of a "
    "DataLoader get copies of the tensors that its dataset holds, but only of those on which all ranks agree."
)


def start_engine(shape: Shape, backend: Backend) -> DeviceMesh:
    torch_internals.load_dynamo()
    engine = Engine(shape, backend)
    while_running.acquire(engine)
    engine.on_exit.append(lambda: while_running.release(engine))
    return view_of(engine, shape)


def spawn_tensor_engine(procs: ProcMesh) -> DeviceMesh:
    """Start an engine in these procs, and return its mesh, which has their dimensions."""
    if not isinstance(procs, ProcMesh):
        raise TypeError(f"spawn_tensor_engine takes a ProcMesh, such as hosts.spawn_procs(...), not {procs!r}.")
    connection, group = Connection(procs), group_of(procs)
    mesh = start_engine(shape_of(procs), connection)
    engine = mesh.client
    engine.is_here, engine.mirrors = connection.is_here, MemoryMirrors()
    engine.generators = None if engine.is_here else Generators(mesh)

    def forget() -> None:
        if engine.generators:
            engine.generators.forget()
        while_running.release(engine)
        _running.discard(engine)
        if _shared.get(group.id) is engine:
            del _shared[group.id]

    connection.on_end = forget
    engine.on_exit.append(forget)
    _running.add(engine)
    atexit.unregister(_finish_work)
    atexit.register(_finish_work)  # Now it runs before the runtime's own hook, which stops the procs.
    if len(procs) == len(group.hosts) * group.per_host:
        _shared.setdefault(group.id, engine)
    return mesh


def mesh_on(group: Any, shape: Shape) -> DeviceMesh:
    """Return some procs of a group as a mesh of the engine that all its views share. The first use starts that."""
    if group.id not in _shared:
        spawn_tensor_engine(mesh_of(group, Shape.of({"hosts": len(group.hosts), "procs": group.per_host})))
    return view_of(_shared[group.id], shape)


def _finish_work() -> None:
    """A script's last ops still run, and their failures are printed, unless it has crashed."""
    for engine in [] if hasattr(sys, "last_value") else list(_running):
        try:
            engine.shutdown()
        except Exception as error:
            print(f"monarch: {type(error).__name__} at exit: {error}", file=sys.stderr)


def _disown() -> None:
    """In a forked child, torch is local, and nothing waits for the parent's workers."""
    if _running:
        no_mesh.activate()
    while _running:
        _running.pop().abandon(_FORKED)


os.register_at_fork(after_in_child=_disown)


def python_local_mesh(*, gpus: int | None = None, hosts: int = 1) -> DeviceMesh:
    """Start procs on this machine, by default one per GPU, and an engine in them. Its `exit()` stops both."""
    procs = proc_mesh(gpus=gpus, hosts=hosts)
    mesh = spawn_tensor_engine(procs.rename(hosts="host", gpus="gpu"))
    mesh.client.on_exit.append(lambda: wait(procs.stop()))
    return mesh


@contextlib.contextmanager
def local_mesh(hosts: int = 1, gpus_per_host: int | None = None, **ignored: Any) -> Iterator[DeviceMesh]:
    """`python_local_mesh` for one block."""
    mesh = python_local_mesh(gpus=gpus_per_host, hosts=hosts)
    try:
        yield mesh
    finally:
        mesh.exit()


def host_gpu_shape(hosts: int, gpus: int) -> Shape:
    return Shape.of(checked_sizes({"host": hosts, "gpu": gpus}))


def mock_mesh(hosts: int, gpus: int) -> DeviceMesh:
    """Return a mesh with no procs. All checks apply, and fetches give zeros."""
    return start_engine(host_gpu_shape(hosts, gpus), NoWorkers())
