"""In plain torch, a `to()` that changes nothing returns the tensor itself. Under a mesh it returns a second one.

The two share their values through a mirror. Any other change to one of them is an error while both exist.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch

from monarch_hpc.tensor.base.active import locally
from monarch_hpc.tensor.engine.shards import aliases_of

_ADVICE = "They would be one in plain torch. Give the mesh a copy, with to(device, copy=True)."


def _state(local: torch.Tensor) -> Any:
    with locally():
        return local.shape, local.stride(), local.requires_grad, local.data_ptr()


class LocalOrigin:
    """The local tensor from which a distributed one came."""

    def __init__(self, local: torch.Tensor, moved: torch.Tensor) -> None:
        self._local, self._moved, self._state = weakref.ref(local), weakref.ref(moved), _state(local)

    def is_behind(self, tensor: torch.Tensor) -> bool:
        return tensor is self._moved() and type(self._local()) is torch.Tensor

    def check_unchanged(self) -> None:
        if type(local := self._local()) is torch.Tensor and self._moved() is not None and _state(local) != self._state:
            raise RuntimeError(
                "The layout or requires_grad of an ordinary tensor has changed since it gave a distributed tensor. "
                + _ADVICE
            )


def refuse_change(name: Any, tensor: Any) -> None:
    """Call this before changing the layout of a distributed tensor, or making it require grad."""
    if (origin := aliases_of(tensor).origin) and origin.is_behind(tensor):
        raise RuntimeError(
            f"{name} would change a distributed tensor, and not the ordinary one that gave it. {_ADVICE}"
        )
