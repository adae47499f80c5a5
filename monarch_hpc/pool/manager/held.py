"""Hosts that a pool is given: this machine, an allocation around the script, or a server."""

from __future__ import annotations

import math
import time
from collections import Counter
from functools import partial

from monarch_hpc.actor import HostMesh, this_host
from monarch_hpc.components.meshes import SPARES
from monarch_hpc.extension import allocation, process, system
from monarch_hpc.launch import slurm
from monarch_hpc.launch.client import connect, preemption
from monarch_hpc.launch.client.attachments import attachments
from monarch_hpc.pool.manager.hosts import PoolHost
from monarch_hpc.pool.manager.manager import Manager
from monarch_hpc.pool.policy.growth import HostOffer

LOGIN_CPUS = 4
_NEW_AGENTS = 3  # For one host.


class HeldHosts:
    reason = ""

    def __init__(self, manager: Manager, server: str | int | None, is_here: bool) -> None:
        """Wait for the hosts of `job.connect(server)`, unless this machine is meant."""
        self._manager, self._ends_at, self._notice, self._cpus = manager, math.inf, 0.0, math.inf
        self._meshes: dict[PoolHost, HostMesh] = {}
        self._agents: Counter[int] = Counter()
        if is_here or (server is None and system.is_under_proc()):  # A task's own pool has that task's cores.
            meshes = [this_host()]
        else:
            state = connect.connect(server)
            meshes = [state[name].slice(hosts=i) for name in state if name != SPARES for i in range(len(state[name]))]
            if (left := preemption.time_left()) is not None:
                self._ends_at, self._notice = (
                    time.monotonic() + left,
                    preemption.notice_period(attachments.current(), left),
                )
            if slurm.is_login_node() and not preemption.current_job_id():
                self._cpus = LOGIN_CPUS / min(len(meshes), LOGIN_CPUS)
                process.say(
                    f"monarch: this is a login node, so the pool takes at most {LOGIN_CPUS} of its cores. "
                    'For compute nodes, write Pool(scheduler="slurm"), or `monarch map -s slurm`.'
                )
        for mesh in meshes:
            manager.loop.soon(partial(self._add, mesh))

    def _add(self, mesh: HostMesh) -> None:
        self._agents[id(mesh)] += 1
        self._meshes[self._manager.add_host(mesh, self._ends_at, self._notice, self._cpus)] = mesh

    def offers(self) -> list[HostOffer]:
        return []

    def covers(self, host: PoolHost) -> bool:
        return False

    def review(self, now: float) -> None:
        pass

    def on_gone(self, host: PoolHost, is_to_blame: bool) -> None:
        """A host whose agent alone has died gets a new one."""
        mesh = self._meshes.pop(host, None)
        if (
            mesh is not None
            and not (is_to_blame or allocation.are_lost(mesh))
            and self._agents[id(mesh)] <= _NEW_AGENTS
        ):
            self._add(mesh)

    def close(self) -> None:
        pass
