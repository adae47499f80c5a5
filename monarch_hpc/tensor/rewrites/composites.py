"""Ops that torch turns into others before the engine sees them, by a device that is not the workers'.

Each gets a kernel in autograd's place, so that calls from inside torch's own functions reach it too.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from monarch_hpc import torch_internals
from monarch_hpc.tensor.base.patches import Changes
from monarch_hpc.tensor.engine.fakes import CUDA
from monarch_hpc.tensor.rewrites.attention import attend
from monarch_hpc.tensor.values.tensor import Tensor

_aten = torch.ops.aten
_ATTENTION = torch.nn.functional.scaled_dot_product_attention


def _dropout(tensor: Any, p: float, train: bool) -> Any:
    """The fused kernel of CUDA draws other masks than the general one."""
    return torch.native_dropout(tensor, p, train)[0] if train and 0 < p < 1 and tensor.numel() else NotImplemented


def _kernel(op: Any, ours: Any, /, *args: Any, **kwargs: Any) -> Any:
    with torch_internals.without_functions():
        result = ours(*args, **kwargs) if type(args[0]) is Tensor else NotImplemented
        if result is NotImplemented:
            return torch_internals.decomposed(op, *args, **kwargs)
        return result


@contextlib.contextmanager
def _registered() -> Iterator[None]:
    library, key = torch.library.Library("aten", "IMPL"), "AutogradMeta" if CUDA.type == "meta" else "AutogradCUDA"
    for op, ours in {_aten.scaled_dot_product_attention.default: attend, _aten.dropout.default: _dropout}.items():
        library.impl(op, functools.partial(_kernel, op, ours), key)
    yield
    torch_internals.unregister(library)


def _attend_directly(query: Any, key: Any, value: Any, attn_mask: Any = None, *args: Any, **kwargs: Any) -> Any:
    tensors = [query, key, value, attn_mask]
    if type(query) is Tensor and query.is_cuda and torch.is_autocast_enabled("cuda"):
        dtype, low = torch.get_autocast_dtype("cuda"), (torch.float32, torch.float16, torch.bfloat16)
        tensors = [one.to(dtype) if one is not None and one.dtype in low else one for one in tensors]
    result = attend(*tensors, *args, **kwargs)
    return _ATTENTION(*tensors, *args, **kwargs) if result is NotImplemented else result


def _in_inference_mode(function: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """It skips autograd. The workers would get the whole op, and the script would predict another kernel's strides."""
    if function is _ATTENTION and torch.is_inference_mode_enabled():
        return _attend_directly, args, kwargs
    return function, args, kwargs


CHANGES = Changes(rewrite=_in_inference_mode, rewritten=[_ATTENTION], while_running=[_registered])
