"""Quick meshes on this machine, and meshes whose actors run in this very process."""

from __future__ import annotations

import inspect
import socket
from collections.abc import Callable, Mapping
from typing import Any

from monarch_hpc import config
from monarch_hpc.actor.procs.bootstrap import default_bootstrap_cmd, describe_spawn
from monarch_hpc.actor.procs.host_mesh import checked_sizes, local_hosts
from monarch_hpc.actor.procs.proc_mesh import ProcMesh, Procs
from monarch_hpc.runtime.base import system
from monarch_hpc.runtime.base.future import Future, finished, on_done, returns_future, wait
from monarch_hpc.runtime.calls import context, membership
from monarch_hpc.runtime.calls.supervision import OwnedProcs
from monarch_hpc.runtime.execution.wiring import runtime
from monarch_hpc.runtime.protocol import wire
from monarch_hpc.shape import Shape


class _InProcess(OwnedProcs):
    def stop(self, reason: str, patience: float | None = None) -> Future[None]:
        group, self.membership.stopping = self.membership.group, True

        def end() -> None:
            for rank in self.shape.ndslice:
                self.membership.end(
                    rank, wire.ExitReason("", f"was stopped: {reason}.", socket.gethostname(), True), False
                )

        def stop_actors() -> None:
            actors = runtime().registry.stop(lambda cell: cell.group is not None and cell.group.id == group.id, reason)
            on_done(actors, lambda: self._messenger.soon(end))
            self._messenger.timers.later(patience or config.seconds("stop_actor_timeout"), end)

        self._messenger.soon(stop_actors)
        return self.over


def start_in_process(shape: Shape, setup: Callable[[], Any] | None = None) -> Procs:
    """Make this process every proc of a mesh. `setup` runs once."""
    owner = context.current()
    if setup and inspect.iscoroutinefunction(setup):
        wait(returns_future(setup)())
    elif setup:
        setup()
    group = membership.group_of_process(runtime().messenger.address, len(shape))
    return Procs(group, _InProcess(runtime().supervisor, owner, describe_spawn(group, shape.extent), shape, {}))


def _sizes(gpus: int | None, hosts: int) -> dict[str, int]:
    return checked_sizes({"hosts": hosts, "gpus": max(system.gpu_count(), 1) if gpus is None else gpus})


def proc_mesh(
    *,
    gpus: int | None = None,
    hosts: int = 1,
    env: Mapping[str, str] | None = None,
    setup: Callable[[], Any] | None = None,
) -> ProcMesh:
    """Start procs on this machine, with the dimensions `hosts` and `gpus`. By default, one per visible GPU."""
    sizes, command = _sizes(gpus, hosts), default_bootstrap_cmd().with_env(env or {})
    return local_hosts({}).spawn_procs(sizes, setup, bootstrap_command=command)


def local_proc_mesh(*, gpus: int | None = None, hosts: int = 1) -> ProcMesh:
    """Like `proc_mesh`, but its actors run on threads of this process."""
    shape = Shape.of(_sizes(gpus, hosts))
    return ProcMesh(shape, finished(start_in_process(shape)), original=True)
