"""Run programs written for `torchrun` on a proc mesh."""

from __future__ import annotations

import os
import runpy
import socket
import sys

from monarch_hpc.actor import Actor, Point, ProcMesh, context, current_rank, endpoint, returns_future
from monarch_hpc.actor.procs import run_on
from monarch_hpc.runtime import network
from monarch_hpc.runtime.calls.node import NODE
from monarch_hpc.runtime.network import AddrType
from monarch_hpc.runtime.protocol import wire
from monarch_hpc.runtime.sockets import tickets

__all__ = ["SPMDActor", "setup_torch_elastic_env", "setup_torch_elastic_env_async"]


def _served_ip() -> str | None:
    """Return the address of this host by which the controller reaches it, if that is over the network."""
    url = wire.url_and_key(NODE.host)[0]
    if not url.startswith("tcp://"):
        return None
    known = network.resolve(tickets.place_of(NODE.host))
    if any(not network.is_routable(ip) for ip in known) and socket.gethostname().lower() not in url:
        return "127.0.0.1"
    return next((ip for ip in known if network.is_routable(ip) and ip in network.own_ips()), network.reachable_ip())


def _host_and_port(use_ipaddr: AddrType | None = None) -> tuple[str, int]:
    name, own = socket.gethostname(), _served_ip()
    if use_ipaddr is None and (not own or network.resolve(name)[:1] == [own]) and network.resolve(name):
        return name, network.reserve_port()
    kind = use_ipaddr or AddrType.Default
    return own if own and network.resolve(own, kind) else network.reachable_ip(kind=kind), network.reserve_port()


def _set_variables(addr: str, port: int, point: Point | None = None) -> None:
    point = current_rank() if point is None else point
    size, per_host = point.extent.nelements, (point.extent.sizes or [1])[-1]
    variables = {
        "MASTER_ADDR": addr,
        "MASTER_PORT": port,
        "RANK": point.rank,
        "WORLD_SIZE": size,
        "LOCAL_RANK": point.rank % per_host,
        "LOCAL_WORLD_SIZE": per_host,
        "GROUP_RANK": point.rank // per_host,
        "GROUP_WORLD_SIZE": size // per_host,
        "ROLE_RANK": point.rank,
        "ROLE_WORLD_SIZE": size,
        "ROLE_NAME": "rank",
    }
    os.environ.update({name: str(value) for name, value in variables.items()})
    # Left to itself, gloo takes the address of the host's name, which may be loopback.
    master = network.resolve(addr)
    is_local = bool(master) and not any(map(network.is_routable, master))
    ip = master[0] if is_local else _served_ip() or network.reachable_ip(toward=addr)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", network.interface_of(ip))
    os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={network.interface_of(ip)}")  # Without "=", it is a prefix.


async def setup_torch_elastic_env_async(
    procs: ProcMesh, master_addr: str | None = None, master_port: int | None = None, use_ipaddr: AddrType | None = None
) -> None:
    """Like `setup_torch_elastic_env`, to be awaited."""
    if (master_addr is None) != (master_port is None):
        raise ValueError("Give both master_addr and master_port, or neither.")
    if master_addr is None:
        first = procs.slice(**dict.fromkeys(procs.extent, 0))
        master_addr, master_port = (await run_on(first, _host_and_port, use_ipaddr)).get(0)
    await run_on(procs, _set_variables, master_addr, master_port)


def setup_torch_elastic_env(
    procs: ProcMesh, master_addr: str | None = None, master_port: int | None = None, use_ipaddr: AddrType | None = None
) -> None:
    """Set `torchrun`'s variables in every proc, so that `init_process_group` needs no arguments.

    The last dimension counts the procs of a host. By default the master is rank 0's host, at a free port.
    """
    returns_future(setup_torch_elastic_env_async)(procs, master_addr, master_port, use_ipaddr)._result()


class SPMDActor(Actor):
    """Runs a `torchrun` script as `__main__` in each proc."""

    @endpoint
    def get_host_port(self, use_ipaddr: AddrType | None = None) -> tuple[str, int]:
        return _host_and_port(use_ipaddr)

    @endpoint
    def setup_env(self, master_addr: str, master_port: int) -> None:
        _set_variables(master_addr, master_port, context().actor_instance.rank)

    @endpoint
    def main(self, master_addr: str, master_port: int, script_args: list[str]) -> bool:
        """Run `[path, *args]` or `["-m", module, *args]`."""
        is_module = script_args[:1] == ["-m"]
        if len(script_args) <= is_module:
            raise ValueError('script_args is [path, *args] or ["-m", module, *args].')
        _set_variables(master_addr, master_port, context().actor_instance.rank)
        sys.argv = list(script_args[is_module:])
        sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.abspath(sys.argv[0])))
        try:
            if is_module:
                runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(sys.argv[0], run_name="__main__")
        except SystemExit as exit:
            if exit.code:
                raise RuntimeError(f"The script exited with {exit.code!r}.") from exit
        return True
