"""What `torchrun` tells a worker."""

from __future__ import annotations

import importlib
import os
from typing import Any

from monarch_hpc.actor import Point, current_rank
from monarch_hpc.extension import network, system
from monarch_hpc.spmd import hosting

_RENDEZVOUS = "torch.distributed.rendezvous"
_AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"  # With this, rank 0 starts no store, and is a client like the rest.


def set_variables(info: hosting.RendezvousInfo, point: Point | None = None) -> None:
    point = current_rank() if point is None else point
    size, per_host = point.extent.nelements, (point.extent.sizes or [1])[-1]
    variables = {
        "MASTER_ADDR": info.addr,
        "MASTER_PORT": info.port,
        "RANK": point.rank,
        "WORLD_SIZE": size,
        "LOCAL_RANK": point.rank % per_host,
        "LOCAL_WORLD_SIZE": per_host,
        "GROUP_RANK": point.rank // per_host,
        "GROUP_WORLD_SIZE": size // per_host,
        "ROLE_RANK": point.rank,
        "ROLE_WORLD_SIZE": size,
        "ROLE_NAME": "rank",
        "TORCHELASTIC_RUN_ID": info.id,
        _AGENT_STORE: True,
    }
    # Left to itself, gloo takes the address of the host's name, which may be loopback.
    is_local = hosting.is_loopback(info.addr)
    ip = "127.0.0.1" if is_local else hosting.served_ip() or network.reachable_ip(toward=info.addr)
    defaults = {
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_ERROR_FILE": "",
        "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
        "GLOO_SOCKET_IFNAME": (interface := network.interface_of(ip)),
    }
    if is_local or os.environ.get("MONARCH_INTERFACE") or not info.nccl_can_choose:
        defaults["NCCL_SOCKET_IFNAME"] = f"={interface}"  # Without "=", it is a prefix.
    os.environ.update({name: value for name, value in defaults.items() if name not in os.environ})
    os.environ.update({name: str(value) for name, value in variables.items()})
    system.when_imported(_RENDEZVOUS, lambda _: _allow_other_ports(info.port))


def _allow_other_ports(served_port: int) -> None:
    """Let rank 0 start torch's own store at a port that a script has chosen. All ranks would wait for one there."""
    rendezvous: Any = importlib.import_module(_RENDEZVOUS)  # This waits, if an actor is importing it.
    create = vars(rendezvous).setdefault("_monarch_create", rendezvous._create_c10d_store)

    def create_store(hostname: str, port: int, *args: Any, **kwargs: Any) -> Any:
        if port == served_port or os.environ.get(_AGENT_STORE) != "True":
            return create(hostname, port, *args, **kwargs)
        os.environ[_AGENT_STORE] = "False"
        try:
            return create(hostname, port, *args, **kwargs)
        finally:
            os.environ[_AGENT_STORE] = "True"

    rendezvous._create_c10d_store = create_store
