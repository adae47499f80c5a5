"""Quick meshes on this machine, and meshes whose actors run in this very process."""

from __future__ import annotations

import inspect
import socket
from collections.abc import Callable, Mapping
from typing import Any

from monarch_hpc import config
from monarch_hpc.actor.procs.bootstrap import Wishes, default_bootstrap_cmd, describe_spawn
from monarch_hpc.actor.procs.host_mesh import checked_sizes, this_host
from monarch_hpc.actor.procs.proc_mesh import ProcMesh, Procs, Siblings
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
                why = wire.ExitReason("", f"was stopped: {reason}.", socket.gethostname(), True)
                self.membership.end(rank, why, False)

        def stop_actors() -> None:
            actors = runtime().registry.stop(lambda cell: cell.group is not None and cell.group.id == group.id, reason)
            on_done(actors, lambda: self._messenger.soon(end))
            self._messenger.timers.later(patience or config.seconds("stop_actor_timeout"), end)

        self._messenger.soon(stop_actors)
        return self.over


def start_in_process(shape: Shape, wishes: Wishes, siblings: Siblings) -> Procs:
    """Make this process every proc of a mesh. Only the wishes' name counts, and their `bootstrap`, which runs once."""
    owner, setup = context.current(), wishes.bootstrap
    if setup and inspect.iscoroutinefunction(setup):
        wait(returns_future(setup)())
    elif setup:
        setup()
    group = membership.group_of_process(runtime().messenger.address, len(shape))
    spawn = describe_spawn(group, shape.extent, Wishes(name=wishes.name))
    owned = _InProcess(runtime().supervisor, owner, spawn, shape, {})
    siblings.append(owned)
    on_done(owned.over, lambda: siblings.remove(owned))
    return Procs(group, owned)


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
    return this_host().spawn_procs(sizes, setup, bootstrap_command=command)


def local_proc_mesh(*, gpus: int | None = None, hosts: int = 1) -> ProcMesh:
    """Like `proc_mesh`, but its actors run on threads of this process."""
    shape = Shape.of(_sizes(gpus, hosts))
    return ProcMesh(shape, finished(start_in_process(shape, Wishes(), [])), original=True)
