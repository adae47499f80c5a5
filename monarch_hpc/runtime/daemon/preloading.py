"""What a fork server imports, so that its procs need not."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import signal
import sys
import threading

from monarch_hpc.runtime.base import inheritance
from monarch_hpc.runtime.base.hooks import Hook
from monarch_hpc.runtime.protocol import wire

# Torch imports this for the first optimizer, which takes as long as importing torch did. Once a proc has needed it,
# the server imports it too, and the procs that replace dead ones start without that wait.
_LATE_MODULE = "torch._dynamo"
_NO_CUDA_INIT = "PYTORCH_NVML_BASED_CUDA_CHECK"  # Then asking for GPUs does not spoil CUDA for forked children.
WANTED = signal.SIGURG


def import_ours() -> None:
    """Import what every proc needs of this package, for a server that has no spawn yet."""
    for module in (Hook.ACTOR_API.module, "monarch_hpc.runtime.proc.main"):
        importlib.import_module(module)


def preload(spawn: wire.Spawn) -> None:
    _import(Hook.ACTOR_API.module)  # Before the user's folders are on the path, where a `queue.py` may lie.
    inheritance.adopt_import_path(spawn.path)
    _import(*spawn.preload)


def _import(*modules: str) -> None:
    """A module that fails here fails again in the proc that needs it, where the user sees why."""
    for module in modules:
        with contextlib.suppress(Exception):
            importlib.import_module(module)
    gc.freeze()  # Or the first collection in each proc would copy every page of the heap.


def _torch_settings() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if "TORCH" in name or "TRITON" in name}


class _LateModuleFinder:
    """An import finder that finds nothing, and tells the server of the late module."""

    def __init__(self) -> None:
        self._server, self._settings = os.getppid(), _torch_settings()

    def find_spec(self, name: str, *_: object) -> None:
        # A program that sets torch's variables as it runs needs the module to read them in the proc.
        if name == _LATE_MODULE and os.getppid() == self._server and _torch_settings() == self._settings:
            os.kill(self._server, WANTED)


def tell_server_of_late_module() -> None:
    """Call this in a new proc."""
    if "torch" in sys.modules and _LATE_MODULE not in sys.modules:
        sys.meta_path.insert(0, _LateModuleFinder())


class LateImport(threading.Thread):
    """Runs beside the server, which meanwhile reports deaths, but must not fork."""

    def run(self) -> None:
        is_ours = _NO_CUDA_INIT not in os.environ
        os.environ.setdefault(_NO_CUDA_INIT, "1")
        _import(_LATE_MODULE)
        if is_ours:
            del os.environ[_NO_CUDA_INIT]
