"""The operating system and the interpreter.

`frames` says whose a frame, a file or a module is. `LIBC` is the C library. `WARNINGS` are the signals that SLURM may
send to every process of a job, and `PYTHON_VARIABLE` names the interpreter of a daemon's procs. With the event
`was_abrupt` set, the script's end waits for no running call.
"""

from monarch_hpc.runtime.base import frames
from monarch_hpc.runtime.base.exits import was_abrupt
from monarch_hpc.runtime.base.imports import when_imported
from monarch_hpc.runtime.base.locks import RLock
from monarch_hpc.runtime.base.system import LIBC, PYTHON_VARIABLE, WARNINGS, python_args

__all__ = ["LIBC", "PYTHON_VARIABLE", "WARNINGS", "RLock", "frames", "python_args", "was_abrupt", "when_imported"]
