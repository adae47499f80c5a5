"""Getting hosts and procs: from the daemons that a scheduler has started, or by the steps of `spawn_procs`.

`Commands` is what `bootstrap_command` takes. `Siblings` are the live procs of one host mesh, which stop with it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from monarch_hpc.actor.procs.bootstrap import Commands, Wishes
from monarch_hpc.actor.procs.host_mesh import (
    HostMesh,
    attach_hosts,
    checked_sizes,
    command_hosts,
    host_facts,
    local_hosts,
    mesh_over,
    reach,
    release_hosts,
    start_processes,
)
from monarch_hpc.actor.procs.hosts import Host
from monarch_hpc.actor.procs.local import start_in_process
from monarch_hpc.actor.procs.proc_mesh import Procs, Siblings
from monarch_hpc.actor.procs.workers import serve
from monarch_hpc.runtime.base.future import finished
from monarch_hpc.runtime.execution.wiring import runtime
from monarch_hpc.runtime.protocol import wire
from monarch_hpc.shape import Shape


def this_host_repeated(count: int) -> list[Host]:
    """Return hosts that are all this one."""
    return local_hosts({"hosts": count})._hosts()


def joined(hosts: Iterable[HostMesh]) -> HostMesh:
    """Return one mesh of the hosts of several, which may be of different servers, or the same host again."""
    members = [host for mesh in hosts for host in mesh._hosts()]
    return mesh_over(Shape.of({"hosts": len(members)}), finished(members))


def hostnames(hosts: HostMesh) -> list[str]:
    """Return the names of a mesh's hosts, without asking them."""
    return [host.hostname for host in hosts._hosts()]


def are_lost(hosts: HostMesh) -> bool:
    """Say whether this process knows every host of a mesh to be gone."""
    return all(host.lost for host in hosts._hosts())


def wait_out_outages(key_file: str, url_here: str | None, on_outage: Callable[[str, str], None]) -> None:
    """Keep the links for `outage_timeout` if all hosts with a key fall silent at once. Call this before dialling them.

    Args:
        key_file: An absolute path.
        url_here: That of the one among them that is on this machine, if there is one.
        on_outage: Gets the key file, and "began", "back" or "lost". It runs on the I/O thread, and must not block.
    """
    runtime().host_news.outages[key_file] = on_outage
    messenger, here = runtime().messenger, wire.host_at(url_here, key_file) if url_here else ""
    messenger.post(messenger.daemon, wire.Guard(messenger.address, key_file, here))


def give_up(key_file: str, reason: str) -> None:
    """End the wait in an outage: the silent hosts with this key are gone."""
    runtime().messenger.post(runtime().messenger.daemon, wire.GiveUp(key_file, reason))
