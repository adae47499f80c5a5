"""Which hosts a new controller gets, once a server has lost some."""

from __future__ import annotations

import contextlib

from monarch_hpc import config
from monarch_hpc.components.meshes import SPARES
from monarch_hpc.errors import UsageError
from monarch_hpc.launch import processes, slurm
from monarch_hpc.launch.store import HostRecord, status


def _gone(current: status.Status, hosts: list[HostRecord]) -> dict[str, str]:
    """Return the address of each lost host, with what is known of it."""
    nodes = None
    if current.job:
        with contextlib.suppress(slurm.SlurmError):
            nodes = set(slurm.hostnames(current.job.nodes))
    marks = current.server.last_run().names()
    gone = {
        host.url: f"has left {current.server.handle}"
        for rank, host in enumerate(hosts)
        if f"left-{rank}" in marks or (nodes and host.node not in nodes)
    }
    if current.record.leased:  # It has just started for this script, so silence means a firewall: an error at attach.
        return gone
    # SLURM takes minutes to notice a dead node, and never notices a dead daemon.
    rest = [host.url for host in hosts if host.url not in gone]
    silent = processes.silent(rest, config.seconds("host_timeout"))
    return gone | {url: f"does not answer at {url}" for url in silent if silent != rest}


def deal(current: status.Status) -> dict[str, list[HostRecord]]:
    """Return each mesh's hosts. A spare takes a lost host's place, or else its mesh goes without it."""
    if not current.hosts or not current.record.attachable:
        raise UsageError(
            f"{current.server.handle} is a script with no daemons to attach to. `monarch create` has some."
        )
    hosts, types = current.hosts.hosts, {mesh.name: mesh.host_type for mesh in current.record.layout()}
    gone = _gone(current, hosts)
    spares = [host for host in hosts if host.mesh == SPARES and host.url not in gone]
    meshes: dict[str, list[HostRecord]] = {}
    for host in hosts:
        if host.url not in gone:
            if host.mesh != SPARES:
                meshes.setdefault(host.mesh, []).append(host)
        elif spares and host.mesh != SPARES and types.get(host.mesh) == types.get(SPARES):
            status.say(f"{host.hostname} {gone[host.url]}, so {spares[0].hostname} takes its place in {host.mesh}.")
            meshes.setdefault(host.mesh, []).append(spares.pop(0))
        else:
            status.say(f"{host.hostname} {gone[host.url]}, so the mesh {host.mesh} goes without it.")
    return meshes | ({SPARES: spares} if spares else {})
