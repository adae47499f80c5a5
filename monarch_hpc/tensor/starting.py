"""The ways to start an engine, and its end when the script's comes."""

from __future__ import annotations

import atexit
import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from monarch_hpc.actor import ProcMesh, proc_mesh
from monarch_hpc.extension.allocation import checked_sizes
from monarch_hpc.extension.futures import wait
from monarch_hpc.extension.meshes import group_of, mesh_of
from monarch_hpc.keywords import aliases
from monarch_hpc.shape import Shape, shape_of
from monarch_hpc.tensor import wiring
from monarch_hpc.tensor.api.mesh import DeviceMesh, view_of
from monarch_hpc.tensor.base.patches import hooks
from monarch_hpc.tensor.engine.client import Backend, Engine, engines
from monarch_hpc.tensor.engine.connection import Connection
from monarch_hpc.tensor.values.generators import Generators
from monarch_hpc.tensor.values.mirrors import MemoryMirrors


def start_engine(shape: Shape, backend: Backend) -> DeviceMesh:
    wiring.install()
    engine = Engine(shape, backend)
    hooks.once_started.acquire(None)
    hooks.while_running.acquire(engine)
    engine.on_exit.append(lambda: hooks.while_running.release(engine))
    return view_of(engine, shape)


@aliases(procs="proc_mesh")
def spawn_tensor_engine(proc_mesh: ProcMesh) -> DeviceMesh:
    """Start an engine in these procs, and return its mesh, which has their dimensions."""
    if not isinstance(proc_mesh, ProcMesh):
        raise TypeError(f"spawn_tensor_engine takes a ProcMesh, such as hosts.spawn_procs(...), not {proc_mesh!r}.")
    connection, group = Connection(proc_mesh), group_of(proc_mesh)
    mesh = start_engine(shape_of(proc_mesh), connection)
    engine = mesh.client
    engine.is_here, engine.mirrors = connection.is_here, MemoryMirrors()
    engine.generators = None if engine.is_here else Generators(mesh)

    def forget() -> None:
        if engine.generators:
            engine.generators.forget()
        hooks.while_running.release(engine)
        engines.running.discard(engine)
        if engines.shared.get(group.id) is engine:
            del engines.shared[group.id]

    connection.on_end = forget
    engine.on_exit.append(forget)
    engines.running.add(engine)
    atexit.unregister(_finish_work)
    atexit.register(_finish_work)  # Now it runs before the runtime's own hook, which stops the procs.
    if len(proc_mesh) == len(group.hosts) * group.per_host:
        engines.shared.setdefault(group.id, engine)
    return mesh


def _shape_of_group(group: Any) -> Shape:
    return Shape.of({"hosts": len(group.hosts), "procs": group.per_host})


def mock_engine(group: Any) -> Engine:
    """Return an engine with the ranks of a group, and no workers."""
    return start_engine(_shape_of_group(group), Backend()).client


def mesh_on(group: Any, shape: Shape) -> DeviceMesh:
    """Return some procs of a group as a mesh of the engine that all its views share. The first use starts that."""
    if group.id not in engines.shared:
        spawn_tensor_engine(mesh_of(group, _shape_of_group(group)))
    return view_of(engines.shared[group.id], shape)


def _finish_work() -> None:
    """A script's last ops still run, and their failures are printed, unless it has crashed."""
    for engine in [] if hasattr(sys, "last_value") else list(engines.running):
        try:
            engine.shutdown()
        except Exception as error:
            print(f"monarch: {type(error).__name__} at exit: {error}", file=sys.stderr)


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
    return start_engine(host_gpu_shape(hosts, gpus), Backend())
