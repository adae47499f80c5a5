"""The workers' random generators, which `torch.get_rng_state` and `set_rng_state` mean under a mesh.

Activation checkpointing rewinds the generator with those two. With the controller's own, dropout would draw other
masks when it runs again, and the gradients would be wrong.
"""

from __future__ import annotations

import functools

import torch

from monarch_hpc.tensor.client import active
from monarch_hpc.tensor.dispatch import Tensor
from monarch_hpc.tensor.remote import Remote

_get_local, _set_local = torch.get_rng_state, torch.set_rng_state
_CUDA_STATE = "_monarch_cuda_state"


def _get_on_worker() -> torch.Tensor:
    state = _get_local()
    if torch.cuda.is_initialized():
        setattr(state.untyped_storage(), _CUDA_STATE, torch.cuda.get_rng_state())
    return state


def _set_on_worker(state: torch.Tensor) -> None:
    _set_local(state)
    if (cuda := getattr(state.untyped_storage(), _CUDA_STATE, None)) is not None:
        torch.cuda.set_rng_state(cuda)


def empty_state(*_: object) -> torch.Tensor:
    return torch.empty(_STATE_BYTES, dtype=torch.uint8, device="cpu")


_STATE_BYTES = len(_get_local())
_get_remote, _set_remote = Remote(_get_on_worker, empty_state), Remote(_set_on_worker, "inspect")


@functools.wraps(_get_local, ("__doc__",))
def get_rng_state() -> torch.Tensor:
    return _get_local() if active.mesh is None else _get_remote()


@functools.wraps(_set_local, ("__doc__",))
def set_rng_state(new_state: torch.Tensor) -> None:
    (_set_remote if isinstance(new_state, Tensor) else _set_local)(new_state)


torch.get_rng_state, torch.set_rng_state = get_rng_state, set_rng_state
