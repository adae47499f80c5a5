"""The operating system, the interpreter, and what a proc has arranged for torch, CUDA and MPI.

`frames` says whose a frame, a file or a module is. `LIBC` is the C library. `WARNINGS` are the signals that SLURM may
send to every process of a job, and `PYTHON_VARIABLE` names the interpreter of a daemon's procs. With the event
`was_abrupt` set, the script's end waits for no running call. On `STACKS_SIGNAL`, `faulthandler` writes a process's
stacks. `head_start.begin()` starts the daemon of a controller that still has imports to do.
"""

import os

from monarch_hpc.runtime.base import frames, system
from monarch_hpc.runtime.base.daemon_process import head_start
from monarch_hpc.runtime.base.exits import was_abrupt
from monarch_hpc.runtime.base.imports import when_imported
from monarch_hpc.runtime.base.inheritance import forget_torch_settings, with_threads
from monarch_hpc.runtime.base.locks import RLock
from monarch_hpc.runtime.base.system import (
    LIBC,
    PYTHON_VARIABLE,
    STACKS_SIGNAL,
    WARNINGS,
    adopt_orphans,
    cpu_count,
    describe_exit,
    die_with_parent,
    gpu_count,
    memory_file,
    oom_kills,
    python_args,
    set_exit_status,
)
from monarch_hpc.runtime.daemon.libraries import (
    allow_worlds_of_one,
    check_mpi_world,
    letting_mpi_start,
    reveal_mpi_world,
)
from monarch_hpc.runtime.proc.gpus import leave_to_program as leave_gpus_to_program
from monarch_hpc.runtime.proc.gpus import once_cuda_runs
from monarch_hpc.runtime.proc.gpus import own_place as own_gpu
from monarch_hpc.runtime.proc.gpus import select as select_gpu


def is_under_proc() -> bool:
    """Say whether this process is a proc, or one has started it."""
    return system.PROC_VARIABLE in os.environ


def unlink_mpi_memory() -> None:
    """Have MPICH's shared memory go when this process does. Call this once all ranks have mapped it."""
    system.unlink_shared_memory(os.getpid(), system.MPICH_MEMORY)
