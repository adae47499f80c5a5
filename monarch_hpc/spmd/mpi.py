"""Making one MPI world of a mesh."""

from __future__ import annotations

import os
import socket
import sys
import threading

from monarch_hpc.actor import ActorError, ProcMesh, current_rank
from monarch_hpc.actor.procs.proc_mesh import run_on
from monarch_hpc.runtime.base import system
from monarch_hpc.runtime.daemon import libraries
from monarch_hpc.spmd import hosting

_SPEAK_PMI = ("MPICH", "Intel MPI", "MVAPICH")
_links: list[socket.socket] = []
_lock = threading.Lock()  # One rank's refusal may arrive while another is still loading.


def setup_mpi(procs: ProcMesh, *, span: bool = True) -> None:
    """Start MPI in every proc, so that mpi4py's `COMM_WORLD` is this mesh. Call it before they import `mpi4py.MPI`.

    Args:
        span: If false, each proc, and each program that it starts, is a world of its own. That works with any MPI.
    """
    if not span:
        run_on(procs, libraries.allow_worlds_of_one)._result()
        return
    meeting = run_on(hosting.first_of(procs), hosting.serve, "pmi", procs)._result().values()[0]
    try:
        run_on(procs, _prepare, meeting)._result()  # Starting blocks until all ranks do, so first see that all can.
    except ActorError:
        run_on(procs, _start_alone)._result()
        raise
    run_on(procs, _start)._result()


def _prepare(meeting: hosting.Meeting) -> None:
    with _lock:
        _load()
        _links.append(socket.create_connection((meeting.addr, meeting.port)))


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


def _start_alone() -> None:
    """MPI aborts the process if it is used before it has started."""
    with _lock, libraries.letting_mpi_start():
        if (module := sys.modules.get("mpi4py.MPI")) and not module.Is_initialized():
            module.Init_thread()
            system.unlink_shared_memory(os.getpid(), system.MPICH_MEMORY)


def _start() -> None:
    from mpi4py import MPI

    point, link = current_rank(), _links.pop()
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Only for a moment, or libraries and child processes would take these for their own.
    variables = {"PMI_FD": link.detach(), "PMI_RANK": point.rank, "PMI_SIZE": point.extent.nelements}
    on_loopback = ("UCX_NET_DEVICES", "FI_TCP_IFACE") if hosting.is_loopback(hosting.own_address()) else ()
    os.environ.update({name: str(value) for name, value in variables.items()})
    os.environ.update({name: "lo" for name in on_loopback if name not in os.environ})
    try:
        with libraries.letting_mpi_start():
            MPI.Init_thread()
    finally:
        for name in variables:
            del os.environ[name]
    libraries.reveal_mpi_world()
    for communicator in (MPI.COMM_WORLD, MPI.COMM_SELF):
        communicator.Set_errhandler(MPI.ERRORS_RETURN)
    MPI.COMM_WORLD.Barrier()
    system.unlink_shared_memory(os.getpid(), system.MPICH_MEMORY)  # All ranks have mapped it by now.
    if (size := MPI.COMM_WORLD.size) != point.extent.nelements:
        raise RuntimeError(f"MPI made a world of {size} in a mesh of {point.extent}. Use `pip install mpich`.")
