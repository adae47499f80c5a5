"""`parameter.data = ...` from another device, for a script that has no GPU.

Torch refuses that between the CPU and the meta device. `Module.cuda()` would then make new parameters, which unties
shared weights and leaves an optimizer with the old ones.
"""

from __future__ import annotations

from typing import Any

import torch

from monarch_hpc import torch_internals
from monarch_hpc.tensor.engine.shape_cache import CUDA, locally
from monarch_hpc.tensor.values.tensor import Tensor, wrap

_DATA = vars(Tensor)["data"]


def _set_data(tensor: Any, value: Any) -> None:
    if type(value) is not Tensor or value.is_cuda == tensor.is_cuda or not tensor.is_leaf:
        return _DATA.__set__(tensor, value)
    if (grad := tensor.grad) is not None:  # Torch takes no gradient of another kind than its tensor.
        grad.data = grad.detach().to(value)
    with locally(), torch.inference_mode(value.is_inference()):
        hooks = {name: getattr(tensor, name) for name in torch_internals.HOOKS}
        other: Any = wrap(value._shard).requires_grad_(tensor.requires_grad)
        torch_internals.swap_tensors(tensor, other)
        tensor._shard, other._shard, tensor.grad = value._shard, tensor._shard, grad
        for name, registered in hooks.items():
            if registered is not None:
                setattr(tensor, name, registered)


if CUDA.type == "meta":
    Tensor.data = _DATA.setter(_set_data)  # type: ignore[method-assign]
