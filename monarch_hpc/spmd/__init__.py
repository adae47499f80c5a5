"""Run programs written for `torchrun` or `mpirun` on a proc mesh."""

from __future__ import annotations

import os
import runpy
import sys

from monarch_hpc.actor import Actor, ProcMesh, context, endpoint, returns_future
from monarch_hpc.extension import network, system
from monarch_hpc.extension.futures import wait
from monarch_hpc.extension.meshes import group_of, run_on
from monarch_hpc.extension.network import AddrType
from monarch_hpc.keywords import aliases
from monarch_hpc.shape import shape_of
from monarch_hpc.spmd import hosting
from monarch_hpc.spmd.mpi import setup_mpi
from monarch_hpc.spmd.variables import set_variables

__all__ = ["SPMDActor", "setup_mpi", "setup_torch_elastic_env", "setup_torch_elastic_env_async"]


def _checked_port(port: int) -> int:
    if not str(port).strip().isdecimal() or int(port) > 65535:
        raise ValueError(f"master_port is a number up to 65535, not {port!r}.")
    return int(port)


@aliases(procs="proc_mesh")
async def setup_torch_elastic_env_async(
    proc_mesh: ProcMesh,
    master_addr: str | None = None,
    master_port: int | None = None,
    use_ipaddr: AddrType | None = None,
) -> None:
    """Like `setup_torch_elastic_env`, to be awaited."""
    if (master_addr is None) != (master_port is None):
        raise ValueError("Give both master_addr and master_port, or neither.")
    place = master_addr or use_ipaddr, _checked_port(master_port or 0)
    infos = await run_on(hosting.first_of(proc_mesh), hosting.serve, "torch", proc_mesh, *place)
    await run_on(proc_mesh, set_variables, infos.values()[0])


@aliases(procs="proc_mesh")
def setup_torch_elastic_env(
    proc_mesh: ProcMesh,
    master_addr: str | None = None,
    master_port: int | None = None,
    use_ipaddr: AddrType | None = None,
) -> None:
    """Set `torchrun`'s variables in every proc, so that `init_process_group` needs no arguments.

    The last dimension counts the procs of a host. Each call starts an empty store on rank 0's host, by default at a
    free port. It admits only your own processes on the mesh's hosts.
    """
    wait(returns_future(setup_torch_elastic_env_async)(proc_mesh, master_addr, master_port, use_ipaddr))


def _join(addr: str, port: int) -> None:
    """No rank connects before the store is up, or it might reach a stranger who has taken the port."""
    me = context().actor_instance
    procs, port = me.proc_mesh, _checked_port(port)
    key = (me.name, group_of(procs).id, repr(shape_of(procs)), addr, port)
    infos = run_on(hosting.first_of(procs), hosting.serve, "torch", procs, addr, port, key).get()
    set_variables(infos.values()[0], me.rank)


class SPMDActor(Actor):
    """Runs a `torchrun` script as `__main__` in each proc."""

    @endpoint
    def get_host_port(self, use_ipaddr: AddrType | None = None) -> tuple[str, int]:
        """Return this host's address and a free port. Rank 0 keeps that for its store."""
        me, addr = context().actor_instance, hosting.own_address(use_ipaddr)
        return addr, network.reserve_port() if me.rank.rank else hosting.hold_port(me.proc_mesh, addr)

    @endpoint
    def setup_env(self, master_addr: str, master_port: int) -> None:
        _join(master_addr, master_port)

    @endpoint
    def main(self, master_addr: str, master_port: int, script_args: list[str]) -> bool:
        """Run `[path, *args]` or `["-m", module, *args]`."""
        is_module = script_args[:1] == ["-m"]
        if len(script_args) <= is_module:
            raise ValueError('script_args is [path, *args] or ["-m", module, *args].')
        _join(master_addr, master_port)
        system.leave_gpus_to_program()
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
