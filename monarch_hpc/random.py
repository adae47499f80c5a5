"""Save and restore the random generators of the workers of the active mesh."""

from __future__ import annotations

from typing import NamedTuple

import torch

from monarch_hpc.tensor.api.remote import remote
from monarch_hpc.tensor.values.generators import keep_apart
from monarch_hpc.tensor.worker import shared


class State(NamedTuple):
    """Two tensors of bytes. `cuda` is empty without CUDA."""

    cpu: torch.Tensor
    cuda: torch.Tensor


def _no_state() -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8)


@remote
def get_state() -> State:
    cuda = torch.cuda.get_rng_state() if torch.cuda.is_available() else _no_state()
    return State(torch.default_generator.get_state(), cuda)


@remote(propagate="inspect")
def set_state(state: State) -> None:
    keep_apart()
    torch.default_generator.set_state(state.cpu)
    if state.cuda.numel():
        torch.cuda.set_rng_state(state.cuda)


@remote
def new_state(seed: torch.Tensor) -> State:
    """Return the state that each rank's seed gives. The generators stay as they are."""

    def seeded(device: str) -> torch.Tensor:
        return torch.Generator(device).manual_seed(int(seed)).get_state()

    return State(seeded("cpu"), seeded("cuda") if torch.cuda.is_available() else _no_state())


@remote(propagate="inspect")
def make_deterministic() -> None:
    """Turn on torch's deterministic algorithms."""
    shared.apply_flags({"deterministic": True})
