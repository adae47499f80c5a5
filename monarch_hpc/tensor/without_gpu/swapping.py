"""`parameter.data = ...` from another device, for a script that has no GPU.

Torch refuses that between the CPU and the meta device. `Module.cuda()` would then make new parameters, which unties
shared weights and leaves an optimizer with the old ones.
"""

from __future__ import annotations

from typing import Any

import torch

from monarch_hpc import torch_internals
from monarch_hpc.tensor.base.active import locally
from monarch_hpc.tensor.base.patches import Changes
from monarch_hpc.tensor.engine.shards import shard_of
from monarch_hpc.tensor.values.tensor import Tensor, hooks_of, set_hooks, wrap

_DATA = vars(Tensor)["data"]


def _set_data(tensor: Any, value: Any) -> None:
    if type(value) is not Tensor or value.is_cuda == tensor.is_cuda or not tensor.is_leaf:
        return _DATA.__set__(tensor, value)
    if (grad := tensor.grad) is not None:  # Torch takes no gradient of another kind than its tensor.
        grad.data = grad.detach().to(value)
    with locally(), torch.inference_mode(value.is_inference()):
        hooks = hooks_of(tensor)
        other: Any = wrap(shard_of(value)).requires_grad_(tensor.requires_grad)
        torch_internals.swap_tensors(tensor, other)
        tensor._shard, other._shard, tensor.grad = shard_of(value), shard_of(tensor), grad
        set_hooks(tensor, hooks)


CHANGES = Changes(methods={"data": _DATA.setter(_set_data)})
