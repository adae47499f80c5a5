"""`GradScaler` for a script that has no GPU, where torch would switch it off."""

from __future__ import annotations

import functools
import inspect
from typing import Any
from weakref import WeakSet

from torch.amp import GradScaler

from monarch_hpc.tensor.base.patches import while_running
from monarch_hpc.tensor.engine.client import active
from monarch_hpc.tensor.engine.shape_cache import CUDA
from monarch_hpc.tensor.values.tensor import Tensor
from monarch_hpc.torch_internals import tree_any_only

_off_by_choice: WeakSet[GradScaler] = WeakSet()


def _constructing(construct: Any) -> Any:
    @functools.wraps(construct)
    def __init__(self: GradScaler, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(construct).bind(self, *args, **kwargs)
        given.apply_defaults()
        if not given.arguments["enabled"]:
            _off_by_choice.add(self)
        if active.mesh is None or given.arguments["device"] != "cuda":
            return construct(self, *args, **kwargs)
        construct(**{**given.arguments, "device": "cpu"})
        self._device = "cuda"

    return __init__


def _checking(scale: Any) -> Any:
    @functools.wraps(scale)
    def checked(self: GradScaler, outputs: Any) -> Any:
        may_be_lost = not self.is_enabled() and self._device == "cuda" and self not in _off_by_choice
        if may_be_lost and tree_any_only(Tensor, lambda tensor: tensor.is_cuda, outputs):
            raise RuntimeError(
                "This GradScaler was made outside the mesh, where torch switches it off in a script with no GPU. Make "
                "it inside `with mesh.activate():`, even if it has enabled=False."
            )
        return scale(self, outputs)

    return checked


if CUDA.type == "meta":
    while_running.wrap(GradScaler, "__init__", _constructing)
    while_running.wrap(GradScaler, "scale", _checking)
