"""The random generators of the workers of the active mesh. Without CUDA, its functions do nothing."""

import torch

from monarch_hpc.tensor.api.remote import remote
from monarch_hpc.tensor.values.generators import empty_state, keep_apart


@remote(propagate="inspect")
def set_manual_seed_remote(seed: int, process_idx: int | torch.Tensor = 0) -> None:
    """Seed with `seed ^ process_idx`. For ranks that differ, pass `mesh.process_idx()` or `mesh.rank(dims)`."""
    keep_apart()
    torch.manual_seed(int(seed) ^ int(process_idx))


@remote(propagate="inspect")
def seed_remote() -> None:
    """Reseed at random."""
    keep_apart()
    torch.seed()


random_seed_remote = seed_remote


@remote(propagate=empty_state)
def get_rng_state_remote() -> torch.Tensor:
    return torch.default_generator.get_state()


@remote(propagate="inspect")
def set_rng_state_remote(new_state: torch.Tensor) -> None:
    keep_apart()
    torch.default_generator.set_state(new_state)


@remote(propagate="inspect")
def manual_seed_cuda_remote(seed: int) -> None:
    keep_apart()
    torch.cuda.manual_seed(seed)


@remote(propagate="inspect")
def manual_seed_all_cuda_remote(seed: int) -> None:
    keep_apart()
    torch.cuda.manual_seed_all(seed)


@remote
def get_rng_state_all_cuda_remote() -> list[torch.Tensor]:
    return torch.cuda.get_rng_state_all()


@remote(propagate="inspect")
def set_rng_state_all_cuda_remote(new_states: list[torch.Tensor]) -> None:
    keep_apart()
    torch.cuda.set_rng_state_all(new_states)
