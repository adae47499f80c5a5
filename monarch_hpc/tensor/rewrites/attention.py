"""Attention on CUDA tensors, with the kernel of the workers' GPUs and the padding that torch gives its inputs."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.nn.functional import pad

from monarch_hpc import torch_internals
from monarch_hpc.tensor.engine.fakes import CUDA
from monarch_hpc.tensor.rewrites.attention_choice import CUDNN, EFFICIENT, FLASH, MATH, choose
from monarch_hpc.tensor.values.tensor import Tensor

_ALIGNMENT = 8


def attend(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Return NotImplemented for inputs that torch refuses or needs no kernel for."""
    inputs, mask = (query, key, value), attn_mask
    tensors = [*inputs] if mask is None else [*inputs, mask]
    if not all(type(one) is Tensor and one.is_cuda and one.numel() for one in tensors):
        return NotImplemented
    if not all(one.dtype is query.dtype and one.dim() >= 2 for one in inputs):
        return NotImplemented
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype):
        return NotImplemented
    kernel, masked = choose(tensors, dropout_p, is_causal, enable_gqa)
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(mask, 0.0, torch.scalar_tensor(masked, dtype=query.dtype, device=CUDA))
    needs_grad = torch.is_grad_enabled() and any(one.requires_grad for one in inputs)
    if kernel == FLASH:
        return _flash(inputs, dropout_p, is_causal, scale)
    if kernel == MATH:
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return torch_internals.math_attention(*inputs, mask, dropout_p, is_causal, **options)[0]
    if kernel == EFFICIENT:
        op, mask = torch_internals.efficient_attention, None if mask is None else _bias(mask, query, key)
    elif kernel == CUDNN:
        op = torch_internals.cudnn_attention
    else:
        raise RuntimeError(
            "No available kernel: on the workers' GPUs, none that sdpa_kernel allows can run this attention. Allow "
            "SDPBackend.MATH too."
        )
    return op(*inputs, mask, needs_grad, dropout_p, is_causal, scale=scale)[0]


def _flash(inputs: tuple[Any, ...], dropout_p: float, is_causal: bool, scale: float | None) -> Any:
    size = inputs[0].shape[-1]
    extra, scale = -size % _ALIGNMENT, 1 / math.sqrt(size) if scale is None else scale
    padded = [pad(one, (0, extra)) for one in inputs] if extra else inputs
    out = torch_internals.flash_attention(*padded, dropout_p, is_causal, scale=scale)[0]
    return out[..., :size] if extra else out


def _bias(mask: Any, query: Any, key: Any) -> Any:
    *steps, last = mask.stride()
    if last != 1 or any(step % _ALIGNMENT for step in steps):
        length = mask.shape[-1]
        mask = pad(mask, (0, _ALIGNMENT - length % _ALIGNMENT))[..., :length]
    return mask.expand(*query.shape[:3], key.shape[2])
