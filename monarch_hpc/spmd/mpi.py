"""Making one MPI world of a mesh."""

from __future__ import annotations

import os
import socket
import sys

from monarch_hpc.actor import Actor, ActorError, ProcMesh, current_rank, endpoint
from monarch_hpc.extension import system
from monarch_hpc.extension.futures import on_done, wait
from monarch_hpc.extension.meshes import run_on, spawn_system_actor
from monarch_hpc.spmd import hosting

_SPEAK_PMI = ("MPICH", "Intel MPI", "MVAPICH")


def setup_mpi(procs: ProcMesh, *, span: bool = True) -> None:
    """Start MPI in every proc, so that mpi4py's `COMM_WORLD` is this mesh. Call it before they import `mpi4py.MPI`.

    Args:
        span: If false, each proc, and each program that it starts, is a world of its own. That works with any MPI.
    """
    if not span:
        wait(run_on(procs, system.allow_worlds_of_one))
        return
    info = wait(run_on(hosting.first_of(procs), hosting.serve, "pmi", procs)).values()[0]
    starters = spawn_system_actor(procs, "setup_mpi", MpiStarter)
    step = starters.prepare.call(info)  # Starting blocks until all ranks do, so first see that all can.
    try:
        try:
            wait(step)
        except ActorError:
            wait(step := starters.start_alone.call())
            raise
        wait(step := starters.start.call())
    finally:
        on_done(step, starters.stop)  # Even after Ctrl-C, no rank may drop a step that the others take.


class MpiStarter(Actor):
    """Takes one proc through the steps in order, though one rank's refusal may come while another is still loading."""

    _link: socket.socket | None = None

    @endpoint(instrument=False)
    def prepare(self, info: hosting.RendezvousInfo) -> None:
        _load()
        self._link = socket.create_connection((info.addr, info.port))

    @endpoint(instrument=False)
    def start(self) -> None:
        assert self._link
        _start(self._link)

    @endpoint(instrument=False)
    def start_alone(self) -> None:
        """MPI aborts the process if it is used before it has started."""
        if self._link:
            self._link.close()
        with system.letting_mpi_start():
            if (module := sys.modules.get("mpi4py.MPI")) and not module.Is_initialized():
                module.Init_thread()
                system.unlink_mpi_memory()


def _load() -> None:
    if "mpi4py.MPI" in sys.modules:
        raise RuntimeError(
            "MPI has already started in this proc, and can start only once. "
            "Call setup_mpi on new procs, before their bootstrap or any actor imports mpi4py.MPI."
        )
    import mpi4py

    mpi4py.rc(initialize=False, finalize=False)  # Finalizing waits for all ranks, and procs may end one by one.
    advice = "Install MPICH with `pip install mpich`, and set MPI4PY_LIBMPI to its libmpi.so if you have several."
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(f"mpi4py cannot load an MPI library. {advice}") from error
    if (vendor := MPI.get_vendor()[0]) not in _SPEAK_PMI:
        raise RuntimeError(f"mpi4py uses {vendor}, which cannot span a proc mesh. {advice}")


def pmi_variables(link: socket.socket, rank: int, size: int) -> dict[str, str]:
    """Return those that hand MPI its link to the rendezvous. A world on one machine is also kept on loopback."""
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    on_loopback = ("UCX_NET_DEVICES", "FI_TCP_IFACE") if hosting.is_loopback(hosting.own_address()) else ()
    os.environ.update({name: "lo" for name in on_loopback if name not in os.environ})
    return {"PMI_FD": str(link.detach()), "PMI_RANK": str(rank), "PMI_SIZE": str(size)}


def _start(link: socket.socket) -> None:
    from mpi4py import MPI

    point = current_rank()
    # Only for a moment, or libraries and child processes would take these for their own.
    os.environ.update(variables := pmi_variables(link, point.rank, point.extent.nelements))
    try:
        with system.letting_mpi_start():
            MPI.Init_thread()
    finally:
        for name in variables:
            del os.environ[name]
    system.reveal_mpi_world()
    for communicator in (MPI.COMM_WORLD, MPI.COMM_SELF):
        communicator.Set_errhandler(MPI.ERRORS_RETURN)
    MPI.COMM_WORLD.Barrier()
    system.unlink_mpi_memory()  # All ranks have mapped it by now.
    if (size := MPI.COMM_WORLD.size) != point.extent.nelements:
        raise RuntimeError(f"MPI made a world of {size} in a mesh of {point.extent}. Use `pip install mpich`.")
