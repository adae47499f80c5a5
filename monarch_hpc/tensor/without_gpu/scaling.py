"""`GradScaler` for a script that has no GPU, where torch would switch it off."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from torch.amp import GradScaler

from monarch_hpc.tensor.base.active import active
from monarch_hpc.tensor.base.patches import Changes, wrapping
from monarch_hpc.tensor.values.tensor import Tensor
from monarch_hpc.tensor.without_gpu.autocast import made_enabled
from monarch_hpc.torch_internals import tree_any_only


def _constructing(construct: Any) -> Any:
    @functools.wraps(construct)
    def __init__(self: GradScaler, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(construct).bind(self, *args, **kwargs)
        given.apply_defaults()
        made_enabled[self] = given.arguments["enabled"]
        if active.mesh is None or given.arguments["device"] != "cuda":
            return construct(self, *args, **kwargs)
        construct(**{**given.arguments, "device": "cpu"})
        self._device = "cuda"

    return __init__


def _checking(scale: Any) -> Any:
    @functools.wraps(scale)
    def checked(self: GradScaler, outputs: Any) -> Any:
        may_be_lost = not self.is_enabled() and self._device == "cuda" and made_enabled.get(self, True)
        if may_be_lost and tree_any_only(Tensor, lambda tensor: tensor.is_cuda, outputs):
            raise RuntimeError(
                "This GradScaler was made outside the mesh, where torch switches it off in a script with no GPU. Make "
                "it inside `with mesh.activate():`, even if it has enabled=False."
            )
        return scale(self, outputs)

    return checked


CHANGES = Changes(
    while_running=[wrapping(GradScaler, "__init__", _constructing), wrapping(GradScaler, "scale", _checking)]
)
