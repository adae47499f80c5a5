"""A task pool: `concurrent.futures` on the hosts of a job, or on SLURM jobs that come and go with the work."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from monarch_hpc.errors import RunAgain, TaskCrashed
from monarch_hpc.extension.system import head_start, when_imported

if TYPE_CHECKING:
    from monarch_hpc.pool.executor import Pool, PoolExecutor
    from monarch_hpc.pool.manager.manager import PoolStatus

__all__ = ["Pool", "PoolExecutor", "PoolStatus", "RunAgain", "TaskCrashed"]


def _joblib_backend(**settings: Any) -> Any:
    from monarch_hpc.pool.adapters.for_joblib import MonarchBackend

    return MonarchBackend(**settings)


when_imported("joblib", lambda joblib: joblib.register_parallel_backend("monarch", _joblib_backend))


def __getattr__(name: str) -> Any:
    """Workers import this package too, and need none of these."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    head_start.begin()
    return getattr(importlib.import_module(f"{__name__}.executor"), name)
