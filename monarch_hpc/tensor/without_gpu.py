"""What a script that has no GPU needs to use the workers'. Its side of a CUDA tensor is on the meta device."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _device

from monarch_hpc.tensor import activation, attention, autocast, private
from monarch_hpc.tensor.attention import ATTENTION
from monarch_hpc.tensor.client import active
from monarch_hpc.tensor.plans import CUDA
from monarch_hpc.tensor.tensor import Tensor

_C = torch._C
_INDEXING = (torch.Tensor.__getitem__, torch.Tensor.__setitem__)
_ABOUT_DEVICES = {torch.Tensor.to, torch.Tensor.cuda, torch.Tensor.new_tensor, ATTENTION, *_INDEXING}


def _stand_in(device: Any) -> Any:
    kind = torch.device(device).type if isinstance(device, str | torch.device) else None
    if kind == "meta" and device is not CUDA:
        raise NotImplementedError("Meta tensors cannot be distributed. Make them inside `with no_mesh.activate():`.")
    return CUDA if kind == "cuda" or type(device) is int else device


def rewrite(function: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """Rewrite a call that would make torch look for a GPU in this process."""
    if active.mesh is None and not (args and type(args[0]) is Tensor):
        return function, args, kwargs
    if _device.CURRENT_DEVICE and kwargs.get("device") is None and function in _device._device_constructors():
        kwargs["device"] = _device.CURRENT_DEVICE
    if "device" in kwargs:
        kwargs["device"] = _stand_in(kwargs["device"])
    if function is torch.Tensor.cuda:
        return torch.Tensor.to, (args[0], CUDA), {}
    if function is torch.Tensor.to and len(args) > 1:
        return function, (args[0], _stand_in(args[1]), *args[2:]), kwargs
    # Torch puts no data in a tensor for the meta device, so what it makes from Python's values must start on the CPU.
    is_on_gpu = bool(args) and type(args[0]) is Tensor and args[0]._shard.meta.device is CUDA
    if function in _INDEXING and is_on_gpu:
        return function, (args[0], _with_tensors(args[1], args[0].mesh), *args[2:]), kwargs
    if function is torch.Tensor.new_tensor and is_on_gpu and kwargs.get("device") is None:
        kwargs["device"] = CUDA
    if function in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor) and kwargs.get("device") is CUDA:
        needs_grad = kwargs.pop("requires_grad", False)
        tensor = function(*args, **{**kwargs, "device": "cpu"}).to(CUDA)
        return torch.Tensor.requires_grad_, (tensor, needs_grad or tensor.requires_grad), {}
    if function is ATTENTION and len(args) == 3 and kwargs.get("attn_mask") is None and args[0].is_cuda:
        if torch.is_autocast_enabled("cuda") and all(tensor.dtype is not torch.float64 for tensor in args):
            args = tuple(tensor.to(torch.get_autocast_dtype("cuda")) for tensor in args)
        with _C.DisableTorchFunctionSubclass():
            return attention.fused(*args, **kwargs) or function, args, kwargs
    return function, args, kwargs


def _rewriting_inside(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Hooks, and the second run of a checkpointed function, need the same rewrites as the forward pass."""
    with contextlib.nullcontext() if active.mesh is None else activation._CALLING:
        return run(*args, **kwargs)


def _with_tensors(index: Any, mesh: Any) -> Any:
    if type(index) is tuple:
        return tuple(_with_tensors(part, mesh) for part in index)
    if type(index) is not list or not all(isinstance(item, int | list) for item in index):
        return index
    with activation.Activation(mesh, inner=True):
        return torch.tensor(index, dtype=None if index else torch.int64, device="cpu")


def _rewrite_if_needed(function: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    if kwargs or function in _ABOUT_DEVICES or _device.CURRENT_DEVICE:
        return rewrite(function, args, dict(kwargs or {}))
    return function, args, kwargs


if CUDA.type == "meta":
    activation.rewrites.append(_rewrite_if_needed)
    autocast.install()
    private.wrap_backward(_rewriting_inside)
