"""What `torchrun` tells a worker."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import NamedTuple

from monarch_hpc.actor import Point, current_rank
from monarch_hpc.extension import network, system
from monarch_hpc.rendezvous import torch_client
from monarch_hpc.spmd import hosting

DEFAULT_SIGNALS = "SIGTERM,SIGINT,SIGHUP,SIGQUIT"


class HostRanks(NamedTuple):
    """The ranks of one host, among those of all."""

    first: int
    size: int
    world_size: int
    host: int
    hosts: int


def rank_variables(info: hosting.RendezvousInfo, ranks: HostRanks, local_rank: int) -> dict[str, str]:
    variables = {
        "MASTER_ADDR": info.addr,
        "MASTER_PORT": info.port,
        "RANK": ranks.first + local_rank,
        "WORLD_SIZE": ranks.world_size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": ranks.size,
        "GROUP_RANK": ranks.host,
        "GROUP_WORLD_SIZE": ranks.hosts,
        "ROLE_RANK": ranks.first + local_rank,
        "ROLE_WORLD_SIZE": ranks.world_size,
        "ROLE_NAME": "rank",
        "TORCHELASTIC_RUN_ID": info.id,
        torch_client.AGENT_STORE: True,
    }
    return {name: str(value) for name, value in variables.items()}


def with_defaults(info: hosting.RendezvousInfo, env: Mapping[str, str]) -> dict[str, str]:
    """Return `env` with what this host's ranks need, and the user has not set."""
    # Left to itself, gloo takes the address of the host's name, which may be loopback.
    is_local = hosting.is_loopback(info.addr)
    ip = "127.0.0.1" if is_local else hosting.served_ip() or network.reachable_ip(toward=info.addr)
    defaults = {
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_ERROR_FILE": "",
        "TORCHELASTIC_SIGNALS_TO_HANDLE": DEFAULT_SIGNALS,
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
        "GLOO_SOCKET_IFNAME": (interface := network.interface_of(ip)),
    }
    if is_local or env.get("MONARCH_INTERFACE") or not info.nccl_can_choose:
        defaults["NCCL_SOCKET_IFNAME"] = f"={interface}"  # Without "=", it is a prefix.
    return {**defaults, **env}


def set_variables(info: hosting.RendezvousInfo, point: Point | None = None) -> None:
    """Make this proc the worker at its point of a mesh, whose last dimension counts the procs of a host."""
    point = current_rank() if point is None else point
    size, per_host = point.extent.nelements, (point.extent.sizes or [1])[-1]
    host, local_rank = divmod(point.rank, per_host)
    adopt(info, HostRanks(host * per_host, per_host, size, host, size // per_host), local_rank)


def adopt(info: hosting.RendezvousInfo, ranks: HostRanks, local_rank: int) -> None:
    """Make this proc one of its host's ranks."""
    variables = with_defaults(info, os.environ) | rank_variables(info, ranks, local_rank)
    os.environ.update({name: value for name, value in variables.items() if os.environ.get(name) != value})
    system.when_imported(torch_client.MODULE, lambda _: torch_client.allow_other_ports(info.port))
