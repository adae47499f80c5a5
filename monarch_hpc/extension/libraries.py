"""What a proc has arranged for torch, CUDA and MPI, and how a feature takes that over. This loads none of them."""

import os

from monarch_hpc.runtime.base import system
from monarch_hpc.runtime.base.inheritance import forget_torch_settings
from monarch_hpc.runtime.daemon.libraries import allow_worlds_of_one, letting_mpi_start, reveal_mpi_world
from monarch_hpc.runtime.proc.gpus import leave_to_program as leave_gpus_to_program
from monarch_hpc.runtime.proc.gpus import once_cuda_runs
from monarch_hpc.runtime.proc.gpus import own_place as own_gpu
from monarch_hpc.runtime.proc.gpus import select as select_gpu

__all__ = [
    "allow_worlds_of_one",
    "forget_torch_settings",
    "leave_gpus_to_program",
    "letting_mpi_start",
    "once_cuda_runs",
    "own_gpu",
    "reveal_mpi_world",
    "select_gpu",
    "unlink_mpi_memory",
]


def unlink_mpi_memory() -> None:
    """Have MPICH's shared memory go when this process does. Call this once all ranks have mapped it."""
    system.unlink_shared_memory(os.getpid(), system.MPICH_MEMORY)
