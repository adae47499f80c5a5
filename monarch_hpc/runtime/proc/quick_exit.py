"""Spares a proc that has inherited torch from taking it apart, which is most of the time of its exit.

All else ends as Python would end it: threads, `atexit` hooks, the script's objects, other modules and process groups.
"""

from __future__ import annotations

import atexit
import ctypes
import os
import sys

from monarch_hpc.runtime.base.system import LIBC

_PACKAGES = frozenset({"torch", "torchgen", "numpy", "sympy", "mpmath"})
_TAKEN_APART = "torch.distributed.distributed_c10d"  # It holds the groups, whose stores may remove their files.


def _libraries() -> set[bytes]:
    """Return the files of the native libraries that are loaded, but for Python's own modules."""
    with open("/proc/self/maps", "rb") as maps:
        paths = {line.rpartition(b"  ")[2] for line in maps if b" r-xp " in line}
    return {path for path in paths if b"/lib-dynload/" not in path}


class _AtTeardown:
    """Python drops `sys.ps2` when nothing can be imported any more, just before it clears the modules."""

    def __init__(self, inherited: set[bytes]) -> None:
        self._inherited = inherited

    def __del__(self) -> None:
        if not sys.is_finalizing():
            return
        names = [name for name in sys.modules if name.partition(".")[0] in _PACKAGES and name != _TAKEN_APART]
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(list(map(sys.modules.pop, names))))
        # Any other library may have work left for its destructors, as Fortran's has to flush its files.
        if "LD_PRELOAD" not in os.environ and _libraries() <= self._inherited:
            LIBC.on_exit(LIBC._exit, None)  # These two run first, the last one first.
            LIBC["__cxa_atexit"](LIBC.fflush, None, None)


def prepare() -> None:
    """Call this in a new proc."""
    if "torch" in sys.modules:
        atexit.register(setattr, sys, "ps2", _AtTeardown(_libraries()))
