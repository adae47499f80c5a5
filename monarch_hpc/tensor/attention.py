"""Fused attention for a controller that has no GPU, where torch would compute the whole matrix.

A kernel must suit the shapes, which are checked here as torch checks them, and the workers' GPUs, which they are asked.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.backends import cuda

from monarch_hpc.tensor.client import Lane, setting
from monarch_hpc.tensor.commands import Call
from monarch_hpc.tensor.payload import Packer
from monarch_hpc.tensor.tensor import Tensor

ATTENTION = torch.nn.functional.scaled_dot_product_attention
_aten = torch.ops.aten
_answers: WeakKeyDictionary[Any, dict[Any, list[bool]]] = WeakKeyDictionary()  # By engine.


def fused(query: Any, key: Any, value: Any, **options: Any) -> Callable[..., Any] | None:
    """Return a kernel for a call with no mask, if there is one."""
    tensors = (query, key, value)
    if not all(type(one) is Tensor and one.is_cuda and one.dim() == 4 and one.dtype is query.dtype for one in tensors):
        return None
    if query.dtype.itemsize != 2 or not all(one.numel() and one.stride(3) == 1 for one in tensors):
        return None
    (batch, heads, length, size), (_, key_heads, key_length, _) = query.shape, key.shape
    if key.shape != (batch, key_heads, key_length, size) or value.shape[:3] != key.shape[:3]:
        return None
    if size % 8 or value.shape[3] % 8:
        return None
    # Flash attention puts the causal mask of unequal lengths at the lower right, and torch at the upper left.
    suits_flash = size == value.shape[3] <= 256 and not (options.get("is_causal") and length != key_length)
    suits_flash &= heads == key_heads or (bool(options.get("enable_gqa")) and heads % key_heads == 0)
    sample = (query.dtype, size, value.shape[3], _needs_grad(tensors), bool(options.get("dropout_p")))
    has_flash, has_efficient = _on_all_gpus(query._shard.aliases.lane, sample)
    if suits_flash and has_flash and cuda.flash_sdp_enabled():
        return _flash
    return _efficient if heads == key_heads and has_efficient and cuda.mem_efficient_sdp_enabled() else None


def _needs_grad(tensors: tuple[Any, ...]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _on_all_gpus(lane: Lane, sample: tuple[Any, ...]) -> list[bool]:
    """The script waits for the workers once for each kind of head."""
    if not lane.engine.backend.has_workers:
        return [True, True]
    known, question = _answers.setdefault(lane.engine, {}), (lane.id[0], sample)
    if question not in known:
        with setting("block", None):
            ranks = lane.engine.ask(lane, [], Call("attention", Packer((_kernels_for, sample, {})).data), list)
        known[question] = [all(column) for column in zip(*ranks._result(), strict=True)]
    return known[question]


def _kernels_for(dtype: torch.dtype, size: int, value_size: int, needs_grad: bool, drops: bool) -> list[bool]:
    shapes = [(1, 1, 8, last) for last in (size, size, value_size)]
    query, key, value = (torch.empty(shape, dtype=dtype, device="cuda", requires_grad=needs_grad) for shape in shapes)
    params = cuda.SDPAParams(query, key, value, None, 0.5 * drops, False, False)
    return [cuda.can_use_flash_attention(params), cuda.can_use_efficient_attention(params)]


def _flash(*tensors: Any, dropout_p: float = 0, is_causal: bool = False, scale: Any = None, **_: Any) -> Any:
    return _aten._scaled_dot_product_flash_attention(*tensors, dropout_p, is_causal, scale=scale)[0]


def _efficient(*tensors: Any, dropout_p: float = 0, is_causal: bool = False, scale: Any = None, **_: Any) -> Any:
    kernel = _aten._scaled_dot_product_efficient_attention
    return kernel(*tensors, None, _needs_grad(tensors), dropout_p, is_causal, scale=scale)[0]
