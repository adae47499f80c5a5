"""What a fork server imports, so that its procs need not."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import re
import signal
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from monarch_hpc.runtime.base import inheritance
from monarch_hpc.runtime.base.hooks import Hook
from monarch_hpc.runtime.protocol import wire

# Torch imports the first for an optimizer, which takes as long as importing torch did, and the second for FSDP and
# checkpoints. Once a proc has needed one, it sends the server this signal, and later procs start without that wait.
LATE_MODULES = {"torch._dynamo": signal.SIGURG, "torch.distributed.tensor": signal.SIGWINCH}
_NO_CUDA_INIT = "PYTORCH_NVML_BASED_CUDA_CHECK"  # Then asking for GPUs does not spoil CUDA for forked children.
# The variables that a server may read where we cannot see it: as Python starts, and in native libraries.
READ_UNSEEN = re.compile(
    r"(LD|LC|MALLOC|GLIBC|[AMTU]B?SAN|COV(ERAGE)?|G?OMP|KMP|ACC|MKL(DNN)?|(ONE)?DNNL?|OPENBLAS|GOTO|BLIS|GFORTRAN|INTEL"
    r"|I_MPI|NPY|NUMPY|ATEN|C10|CAFFE2|FBGEMM|KINETO|GLOG|FLAGS|GLOO|TP|CU(DA|DNN|BLAS|BLASLT|FILE|PTI)|[NR]CCL|NV[A-Z]*"
    r"|HIP|HSA|ROC[A-Z]*|AMD|GPU|MIOPEN|ZE|SYCL|UCX|UCC|FI|OPENSSL|SSL|PYZMQ|ZMQ|CONDA|SETUPTOOLS|MIMALLOC|TCMALLOC)_.*"
    r"|_*PY(THON|VENV).*|LANG(UAGE)?|LOCPATH|TZ(DIR)?|HOME|VIRTUAL_ENV|MONARCH_(?!HOME$|RDMA_).*"
    r"|.*(TORCH_|TORCHDYNAMO|INDUCTOR|TRITON).*"
)


def import_ours() -> None:
    """Import what every proc needs of this package, for a server that has no spawn yet."""
    for module in (Hook.ACTOR_API.module, "monarch_hpc.runtime.proc.main"):
        importlib.import_module(module)


def preload(spawn: wire.Spawn) -> set[str]:
    """Return the variables that the imports have looked up."""
    read = _import(Hook.ACTOR_API.module)  # Before the user's folders are on the path, where a `queue.py` may lie.
    inheritance.adopt_import_path(spawn.path)
    return read | _import(*spawn.preload)


class _Listed(str):
    """A variable's name that came from going through them all, as a copy for a child process does."""


@contextlib.contextmanager
def _noting_lookups() -> Iterator[set[str]]:
    usual: Any = type(os.environ)
    names: set[str] = set()

    class Noting(usual):
        def __iter__(self) -> Iterator[str]:
            return map(_Listed, super().__iter__())

        def __getitem__(self, name: str) -> str:
            if not isinstance(name, _Listed):
                names.add(name)
            return super().__getitem__(name)

    os.environ.__class__ = Noting
    try:
        yield names
    finally:
        os.environ.__class__ = usual


def _import(*modules: str) -> set[str]:
    """A module that fails here fails again in the proc that needs it, where the user sees why."""
    with _noting_lookups() as read:
        for module in modules:
            with contextlib.suppress(Exception):
                importlib.import_module(module)
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False  # They are this server's, and torch's would take each proc 20 ms.
    gc.freeze()  # Or the first collection in each proc would copy every page of the heap.
    return read


def _torch_settings() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if "TORCH" in name or "TRITON" in name}


class _LateModuleFinder:
    """An import finder that finds nothing, and tells the server of late modules."""

    def __init__(self) -> None:
        self._server, self._settings = os.getppid(), _torch_settings()

    def find_spec(self, name: str, *_: object) -> None:
        # A program that sets torch's variables as it runs needs the module to read them in the proc.
        if name in LATE_MODULES and os.getppid() == self._server and _torch_settings() == self._settings:
            os.kill(self._server, LATE_MODULES[name])


def tell_server_of_late_modules() -> None:
    """Call this in a new proc."""
    if "torch" in sys.modules and not LATE_MODULES.keys() <= sys.modules.keys():
        sys.meta_path.insert(0, _LateModuleFinder())


class LateImport(threading.Thread):
    """Runs beside the server, which meanwhile reports deaths, but must not fork."""

    def __init__(self, *modules: str) -> None:
        super().__init__()
        self._modules = modules
        self.read: set[str] | None = None  # The variables that it has looked up, until the server has passed them on.

    def run(self) -> None:
        is_ours = _NO_CUDA_INIT not in os.environ
        os.environ.setdefault(_NO_CUDA_INIT, "1")
        self.read = _import(*self._modules)
        if is_ours:
            del os.environ[_NO_CUDA_INIT]
