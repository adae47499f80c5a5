"""Functions that torch builds from other ops, in another way if it sees a tensor subclass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import linalg, nn

from monarch_hpc.tensor.engine.checks import is_recorded
from monarch_hpc.tensor.values.tensor import Tensor
from monarch_hpc.torch_internals import skipping_autograd, tree_any_only


def _whole(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Have the workers run an op that autograd would split here. With gradients, torch splits it as it does locally."""
    if tree_any_only(torch.Tensor, _is_tracked, (args, kwargs)):
        return function(*args, **kwargs)
    with skipping_autograd():
        return function(*args, **kwargs)


def is_transformed(tensor: torch.Tensor) -> bool:
    """Say whether `vmap`, `torch.func` or forward-mode differentiation has to see each op on it."""
    return type(tensor) is not Tensor or torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None


def _is_tracked(tensor: torch.Tensor) -> bool:
    return is_transformed(tensor) or is_recorded(tensor)


def _linear(function: Any, tensor: Tensor, weight: Any, bias: Any = None, **kwargs: Any) -> Any:
    """Where plain torch adds the bias after the product, it does so in place. So a wider bias widens nothing."""
    result = function(tensor, weight, bias, **kwargs)
    if bias is None or bias.dtype is weight.dtype or is_transformed(bias):
        return result
    if result.dtype is weight.dtype or result.dtype is not torch.promote_types(weight.dtype, bias.dtype):
        return result
    narrow = function(tensor, weight).add_(bias)
    narrow.detach().copy_(result.detach())  # Where torch fuses the two, it refuses the bias. This keeps that error.
    return narrow


# For a subclass, these skip their checks of the values, give a view, or compute singular vectors and so
# round differently.
_WHOLE = [nn.functional.one_hot, torch.quantile, torch.nanquantile, torch.Tensor.quantile, torch.Tensor.nanquantile]
_WHOLE += [linalg.eigvals, linalg.eigvalsh, linalg.svdvals, linalg.cond, linalg.matrix_norm, linalg.matrix_rank]
_WHOLE += [linalg.norm, torch.norm, torch.Tensor.norm, nn.functional.max_pool1d, torch.max_pool1d]
HANDLERS: dict[Any, Callable[..., Any]] = {**dict.fromkeys(_WHOLE, _whole), nn.functional.linear: _linear}
