"""What a worker shows its tasks of its host: their own GPUs, as many cores as they hold, and their ranks."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from monarch_hpc.extension import system
from monarch_hpc.pool.messages import WorkerShape

if TYPE_CHECKING:
    from monarch_hpc.spmd.hosting import RendezvousInfo
    from monarch_hpc.spmd.variables import HostRanks

# Without these, their libraries go by OMP_NUM_THREADS.
_OVERRULING = ("MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "BLIS_NUM_THREADS", "NUMEXPR_NUM_THREADS")
_OF_OTHERS = ("NUMBA_NUM_THREADS", "RAYON_NUM_THREADS", "POLARS_MAX_THREADS", "JULIA_NUM_THREADS", "LOKY_MAX_CPU_COUNT")


def _at_most(name: str, threads: int) -> str:
    """A lower number that the user has set stays."""
    given = os.environ.get(name, "")
    return given if given.isdecimal() and 0 < int(given) < threads else str(threads)


def thread_variables(threads: int) -> dict[str, str]:
    """Return those that libraries read when they are imported, which a fork server may do."""
    is_ours = os.environ.get("OMP_NUM_THREADS") == os.environ.get("MONARCH_DEFAULT_THREADS")
    count = str(threads) if is_ours else _at_most("OMP_NUM_THREADS", threads)
    others = {name: _at_most(name, threads) for name in _OVERRULING if name in os.environ}
    return {"OMP_NUM_THREADS": count, "MONARCH_DEFAULT_THREADS": count, **others}


def _show_only(gpus: tuple[int, ...]) -> None:
    def chosen(name: str) -> str:
        devices = os.environ[name].split(",") if name in os.environ else range(max(gpus, default=0) + 1)
        return ",".join(str(devices[index]).strip() for index in gpus)

    names = ["CUDA_VISIBLE_DEVICES", *["HIP_VISIBLE_DEVICES"] * ("HIP_VISIBLE_DEVICES" in os.environ)]
    if "ROCR_VISIBLE_DEVICES" in os.environ and not os.path.exists("/dev/nvidiactl") and os.path.exists("/dev/kfd"):
        # The others count among the devices that this one has left.
        os.environ["ROCR_VISIBLE_DEVICES"] = chosen("ROCR_VISIBLE_DEVICES")
        os.environ.update(dict.fromkeys(names, ",".join(map(str, range(len(gpus))))))
    else:
        os.environ.update({name: chosen(name) for name in names})


def confine(shape: WorkerShape) -> None:
    _show_only(shape.gpus)
    os.environ.update({name: _at_most(name, shape.threads) for name in _OF_OTHERS})
    os.environ.update(MONARCH_CPUS=str(shape.threads), PYTHON_CPU_COUNT=str(shape.threads))
    for name in filter(vars(os).__contains__, ("cpu_count", "process_cpu_count")):  # As that variable does, in 3.13.
        setattr(os, name, lambda: shape.threads)


def become_rank(
    store: RendezvousInfo, pmi: RendezvousInfo, ranks: HostRanks, local_rank: int, is_command: bool
) -> None:
    """Set what `torchrun` and `mpiexec` would. MPI starts only if the task imports it."""
    import socket

    from monarch_hpc.spmd import mpi, variables

    variables.adopt(store, ranks, local_rank)
    link = socket.create_connection((pmi.addr, pmi.port))
    link.set_inheritable(True)
    os.environ.update(mpi.pmi_variables(link, ranks.first + local_rank, ranks.world_size))
    if not is_command:
        system.allow_worlds_of_one()
        system.check_mpi_world(ranks.world_size)
        system.when_imported("mpi4py", lambda module: module.rc(finalize=False))  # That would wait for all ranks.
