"""Tensor meshes on SLURM for a notebook. The server keeps its nodes when the kernel restarts."""

from __future__ import annotations

from typing import Any

from monarch_hpc import job
from monarch_hpc.actor import ProcMesh
from monarch_hpc.components import host_mesh
from monarch_hpc.components.meshes import DEFAULT_MESH
from monarch_hpc.launch import commands
from monarch_hpc.tensor.api.mesh import DeviceMesh
from monarch_hpc.tensor.starting import spawn_tensor_engine

_last: list[ProcMesh] = []


def reserve(hosts: int, **cfg: Any) -> str:
    """Start a server on SLURM, and return its handle at once. `cfg` has the keys of `monarch create -cfg`."""
    return str(commands.create(commands.Config("slurm", cfg, appdef=host_mesh(meshes=[f"{DEFAULT_MESH}:{hosts}"]))))


def mesh(handle: str, gpus_per_host: int | None = None) -> DeviceMesh:
    """Wait for a server, stop the procs of the last call, and return a new mesh with the dimensions host and gpu.

    By default there is a rank for each GPU, and at least one.
    """
    while _last:
        _last.pop().stop("the notebook has asked for a new mesh")._result()
    state = job.connect(handle)
    hosts = state[next(iter(state))]
    if gpus_per_host is None:
        gpus_per_host = max(hosts.gpus_per_host, 1)
    _last.append(hosts.spawn_procs(per_host={"gpu": gpus_per_host}))
    return spawn_tensor_engine(_last[0].rename(hosts="host"))
