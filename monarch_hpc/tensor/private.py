"""The versions of torch that the engine supports, and those of its private parts that differ among them."""

from __future__ import annotations

import importlib
import re
import warnings
from types import CodeType
from typing import Any

import torch

from monarch_hpc.tensor.patches import while_active

_VERSION = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
_OLDEST, _NEWEST = (2, 6), (2, 14)
_C: Any = torch._C


def _check_version() -> None:
    supported = "torch {}.{} to {}.{}".format(*_OLDEST, *_NEWEST)
    problem = f"Distributed tensors and the simulator support {supported}, but this is torch {torch.__version__}."
    if _VERSION < _OLDEST:
        raise ImportError(f"{problem} Upgrade torch. Actors work with any version.")
    if _VERSION > _NEWEST:
        warnings.warn(f"{problem} If they fail, install a supported version.", stacklevel=1)


_check_version()


def load_dynamo() -> None:
    """Fake tensors and optimizers would import it under a mesh, where in older torch a probe of its own fails."""
    importlib.import_module("torch._dynamo")


def never_compile(code: CodeType) -> None:
    """Keep torch.compile out of a function, and after torch 2.6, out of all that it calls."""
    frames = _C._dynamo.eval_frame
    if _VERSION > (2, 6):
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2))
    else:
        frames.skip_code(code)


if _VERSION == (2, 6):
    while_active.add(lambda: torch.compiler.set_stance("force_eager"))


def hashable(structure: Any) -> Any:
    """Return a key for the structure of a pytree."""
    return structure if _VERSION >= (2, 8) else repr(structure)


def profiling_all_threads() -> Any:
    """Return the profiler's `experimental_config` for that, where torch has one."""
    return _C._profiler._ExperimentalConfig(profile_all_threads=True) if _VERSION > (2, 6) else None


def idle_backend(rank: int, size: int) -> Any:
    """Return a backend whose collectives do nothing."""
    kind = _C._distributed_c10d.FakeProcessGroup
    return getattr(kind, "_create_internal", kind)(rank, size)
