"""The operating system and the interpreter. `frames` says whose a frame, a file or a module is."""

from monarch_hpc.runtime.base import frames
from monarch_hpc.runtime.base.exits import was_abrupt
from monarch_hpc.runtime.base.imports import when_imported
from monarch_hpc.runtime.base.locks import RLock
from monarch_hpc.runtime.base.system import PYTHON_VARIABLE, WARNINGS, libc, python_args

__all__ = ["PYTHON_VARIABLE", "WARNINGS", "RLock", "frames", "libc", "python_args", "was_abrupt", "when_imported"]
