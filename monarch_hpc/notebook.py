"""Tensor meshes on SLURM for a notebook. The server keeps its nodes when the kernel restarts."""

from __future__ import annotations

import contextlib
from typing import Any

from monarch_hpc import job
from monarch_hpc.components import host_mesh
from monarch_hpc.components.meshes import DEFAULT_MESH
from monarch_hpc.extension.futures import wait
from monarch_hpc.launch import commands
from monarch_hpc.tensor.api.mesh import DeviceMesh
from monarch_hpc.tensor.starting import spawn_tensor_engine

_last_mesh = contextlib.ExitStack()


def reserve(hosts: int, **cfg: Any) -> str:
    """Start a server on SLURM, and return its handle at once. `cfg` has the keys of `monarch create -cfg`."""
    return str(commands.create(commands.Config("slurm", cfg, appdef=host_mesh(meshes=[f"{DEFAULT_MESH}:{hosts}"]))))


def mesh(handle: str, gpus_per_host: int | None = None) -> DeviceMesh:
    """Wait for a server, stop the procs of the last call, and return a new mesh with the dimensions host and gpu.

    By default there is a rank for each GPU, and at least one.
    """
    _last_mesh.close()
    state = job.connect(handle)
    hosts = state[next(iter(state))]
    if gpus_per_host is None:
        gpus_per_host = max(hosts.gpus_per_host, 1)
    procs = hosts.spawn_procs(per_host={"gpu": gpus_per_host})
    _last_mesh.callback(lambda: wait(procs.stop("the notebook has asked for a new mesh")))
    return spawn_tensor_engine(procs.rename(hosts="host"))
