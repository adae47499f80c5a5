"""CUDA memory snapshots of the workers of the active mesh, for https://pytorch.org/memory_viz."""

from __future__ import annotations

import os
import warnings
from pathlib import Path

import torch

from monarch_hpc import torch_internals
from monarch_hpc.extension.futures import wait
from monarch_hpc.tensor.api.remote import remote
from monarch_hpc.tensor.worker.executor import own_rank

_MOST_EVENTS = 100_000


@remote
def _record() -> bool:
    if torch.cuda.is_available():
        torch_internals.record_memory_history(max_entries=_MOST_EVENTS)
    return torch.cuda.is_available()


@remote
def _dump(folder: Path) -> bool:
    if torch.cuda.is_available():
        folder.mkdir(parents=True, exist_ok=True)
        torch_internals.dump_memory_snapshot(str(folder / f"snapshot_{own_rank()}.pickle"))
    return torch.cuda.is_available()


def _warn_unless_all(has_cuda: list[bool]) -> None:
    if not all(has_cuda):
        warnings.warn("Workers without CUDA have no memory history. The Simulator shows CPU tensors too.", stacklevel=3)


def record_memory_history() -> None:
    """Start to record each allocation, with its stack."""
    _warn_unless_all(wait(_record.call()).values())


def dump_memory_snapshot(dir_snapshots: str | os.PathLike[str] = "memory_snapshots") -> None:
    """Have each worker write `snapshot_RANK.pickle` in a folder, and wait for that."""
    _warn_unless_all(wait(_dump.call(Path(dir_snapshots).absolute())).values())
