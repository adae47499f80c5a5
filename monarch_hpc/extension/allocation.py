"""The steps of `HostMesh.spawn_procs`, for allocators, which find hosts and choose commands in their own ways.

`Commands` is what `bootstrap_command` takes. `Siblings` are the live procs of one host mesh, which stop with it.
"""

from __future__ import annotations

from monarch_hpc.actor.procs.bootstrap import Commands, describe_spawn
from monarch_hpc.actor.procs.host_mesh import Wishes, checked_sizes, local_hosts, reach
from monarch_hpc.actor.procs.hosts import Host
from monarch_hpc.actor.procs.local import start_in_process
from monarch_hpc.actor.procs.proc_mesh import Procs, new_group, start_procs
from monarch_hpc.actor.procs.workers import serve
from monarch_hpc.runtime.base.future import on_done
from monarch_hpc.runtime.calls import context
from monarch_hpc.runtime.calls.supervision import OwnedProcs
from monarch_hpc.runtime.protocol import wire
from monarch_hpc.shape import Shape

__all__ = [
    "Commands",
    "Host",
    "Procs",
    "Siblings",
    "Wishes",
    "checked_sizes",
    "reach",
    "serve",
    "start_processes",
    "start_threads",
    "this_host_repeated",
]

Siblings = list[OwnedProcs]


def this_host_repeated(count: int) -> list[Host]:
    """Return hosts that are all this one."""
    return local_hosts({"hosts": count})._hosts()


def start_processes(shape: Shape, hosts: list[Host], wishes: Wishes, commands: Commands, siblings: Siblings) -> Procs:
    """Start an equal number of procs on each host, with `commands` in place of `wishes.bootstrap_command`."""
    group = new_group(hosts, len(shape) // len(hosts))
    spawn = describe_spawn(
        group, shape.extent, wishes.name, wishes.bootstrap, wishes.proc_bind, commands, wishes.python
    )
    return start_procs(context.current(), spawn, shape, hosts, siblings)


def start_threads(shape: Shape, wishes: Wishes, siblings: Siblings) -> Procs:
    """Make procs whose actors run on threads of this process."""
    procs = start_in_process(shape, wishes.bootstrap)
    if owned := procs.owned:
        owned.spawn = wire.replace(owned.spawn, name=wishes.name or owned.spawn.name)
        siblings.append(owned)
        on_done(owned.over, lambda: siblings.remove(owned))
    return procs
