"""Calls that name a GPU, or ask for or change a tensor's device, for a script that has none."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import torch

from monarch_hpc import torch_internals
from monarch_hpc.extension.system import frames
from monarch_hpc.tensor.base.active import active, locally
from monarch_hpc.tensor.base.patches import Changes, routing
from monarch_hpc.tensor.dispatch import activation
from monarch_hpc.tensor.engine.fakes import CUDA
from monarch_hpc.tensor.engine.shards import shard_of
from monarch_hpc.tensor.values.tensor import Tensor, hooks_of, set_hooks, wrap
from monarch_hpc.torch_internals import default_device_for

_DATA = vars(Tensor)["data"]
_INDEXING = (torch.Tensor.__getitem__, torch.Tensor.__setitem__)
_INDICES = (torch.Tensor.get_device, torch.get_device)
_PLACING = (torch.Tensor.to, torch.Tensor.cuda, torch.Tensor.type, torch.Tensor.new_tensor)
_ABOUT_DEVICES = {*_PLACING, *_INDEXING, *_INDICES, torch_internals.can_swap_data}


def _stand_in(device: Any) -> Any:
    kind = torch.device(device).type if isinstance(device, str | torch.device) else None
    if kind == "meta" and device is not CUDA:
        raise NotImplementedError("Meta tensors cannot be distributed. Make them inside `with no_mesh.activate():`.")
    return CUDA if kind == "cuda" or type(device) is int else device


def _rewrite(function: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """Rewrite a call that would make torch look for a GPU in this process."""
    if not (kwargs or function in _ABOUT_DEVICES or default_device_for(function)):
        return function, args, kwargs
    kwargs = dict(kwargs or {})
    if active.mesh is None and not (args and type(args[0]) is Tensor):
        return function, args, kwargs
    if kwargs.get("device") is None and (device := default_device_for(function)):
        kwargs["device"] = device
    if "device" in kwargs:
        kwargs["device"] = _stand_in(kwargs["device"])
    if function is torch.Tensor.cuda:
        return torch.Tensor.to, (args[0], CUDA), {"memory_format": kwargs.get("memory_format")}
    if function is torch_internals.can_swap_data and all(type(one) is Tensor for one in args):
        return bool, (True,), {}  # `_set_data` makes it so.
    if function is torch.Tensor.type:
        return _type, args, kwargs
    if function is torch.Tensor.to and len(args) > 1:
        return function, (args[0], _stand_in(args[1]), *args[2:]), kwargs
    # Torch puts no data in a tensor for the meta device, so what it makes from Python's values must start on the CPU.
    is_on_gpu = bool(args) and type(args[0]) is Tensor and args[0]._shard.meta.device is CUDA
    if function in _INDICES and is_on_gpu:
        return int, (args[0].device.index,), {}
    if function in _INDEXING and is_on_gpu:
        return function, (args[0], _with_tensors(args[1], args[0].mesh), *args[2:]), kwargs
    if function is torch.Tensor.new_tensor and is_on_gpu and kwargs.get("device") is None:
        kwargs["device"] = CUDA
    if function in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor) and kwargs.get("device") is CUDA:
        needs_grad = kwargs.pop("requires_grad", False)
        tensor = function(*args, **{**kwargs, "device": "cpu"}).to(CUDA)
        return torch.Tensor.requires_grad_, (tensor, needs_grad or tensor.requires_grad), {}
    return function, args, kwargs


def _type(tensor: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    """The old names of types, such as `torch.cuda.FloatTensor`, hold the device."""
    if dtype is None:
        return tensor.type().replace("meta", "cuda") if type(tensor) is Tensor else tensor.type()
    name = f"{dtype.__module__}.{dtype.__name__}" if isinstance(dtype, type) else str(dtype)
    if name.startswith("torch.cuda."):
        return tensor.to(CUDA, getattr(torch, name.removeprefix("torch.cuda.")).dtype)
    return tensor.type(dtype, *args, **kwargs)


def _rewriting_inside(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Hooks, and the second run of a checkpointed function, need the same rewrites as the forward pass."""
    with contextlib.nullcontext() if active.mesh is None else activation.CALLING:
        return run(*args, **kwargs)


def _with_tensors(index: Any, mesh: Any) -> Any:
    if type(index) is tuple:
        return tuple(_with_tensors(part, mesh) for part in index)
    if type(index) is not list or not all(isinstance(item, int | list) for item in index):
        return index
    with activation.Activation(mesh, inner=True):
        return torch.tensor(index, dtype=None if index else torch.int64, device="cpu")


def _grouped(group: Callable[..., Any], *args: Any) -> Any:
    """Optimizers and gradient clipping move tensors to the devices that these groups name."""

    def device_of(device: torch.device, first: Any) -> torch.device:
        return first.device if type(first) is Tensor else device

    return {(device_of(device, one[0][0][0]), dtype): one for (device, dtype), one in group(*args).items()}


def _device_of(tensor: Any) -> torch.device:
    """The functions of `nn.functional` make tensors on their input's device, where no rewrite sees it."""
    meta = tensor._shard.meta
    if meta.spec.device != "cuda" or frames.is_in_module(sys._getframe(1), ("torch.nn.functional",)):
        return meta.device
    return torch.device("cuda", 0)


def _set_data(tensor: Any, value: Any) -> None:
    """Torch refuses `parameter.data = ...` between the CPU and the meta device.

    `Module.cuda()` would then make new parameters, which unties shared weights and leaves an optimizer with old ones.
    """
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


CHANGES = Changes(
    methods={"device": property(_device_of), "data": _DATA.setter(_set_data)},
    rewrite=_rewrite,
    rewritten=_ABOUT_DEVICES,
    while_active=[routing(*torch_internals.GROUP_BY_DEVICE, _grouped)],
    while_running=[routing(*torch_internals.BACKWARD, _rewriting_inside)],
)
