"""Calls to torch that would go wrong op by op, such as those that bring in local data or use the meta device."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from monarch_hpc import torch_internals
from monarch_hpc.tensor.base import call_sites
from monarch_hpc.tensor.base.active import active, locally
from monarch_hpc.tensor.base.patches import Changes, routing, wrapping
from monarch_hpc.tensor.dispatch import activation
from monarch_hpc.tensor.engine.checks import mesh_stream_for, refuse_inference_grad
from monarch_hpc.tensor.engine.fakes import CUDA
from monarch_hpc.tensor.engine.shards import active_mesh_stream, aliases_of, spec_of
from monarch_hpc.tensor.rewrites import derivatives, indexing, sequences, unsplit
from monarch_hpc.tensor.values import local, origins
from monarch_hpc.tensor.values.tensor import Tensor
from monarch_hpc.torch_internals import default_device_for

_META = torch.device("meta")
_REQUIRES_GRAD: Any = torch.Tensor.requires_grad  # Its descriptor.


def _is_plain(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and type(value) is not Tensor and not value.is_meta


def _moving(function: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """`to` and its like bring an ordinary tensor to the active mesh."""
    if active.mesh is None or not _is_plain(tensor):
        return function(tensor, *args, **kwargs)
    if tensor.requires_grad and torch.is_grad_enabled() and function is not torch.tensor:
        mesh_stream_for(function.__name__, [tensor])
    with torch.inference_mode(tensor.is_inference()):
        shared = local.share(tensor, active_mesh_stream())
    moved = activation.call(None, function, (Tensor,), (shared, *args), kwargs)
    if moved is shared and type(tensor) is torch.Tensor:
        aliases_of(shared).origin = origins.LocalOrigin(tensor, shared)
    return moved


def _tracking(function: Any, tensor: Tensor, requires_grad: bool = True) -> Any:
    if requires_grad:
        origins.refuse_change("requires_grad", tensor)
    return function(tensor, requires_grad)


def _converting(function: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
    if active.mesh is not None and torch.is_storage(data):  # This is how safetensors reads a file.
        with locally():
            data = function(data, dtype=kwargs.get("dtype"))
        data = local.upload(data)
    if isinstance(data, torch.Tensor):
        return _moving(function, data, *args, **kwargs)
    tensor = function(data, *args, **kwargs)
    if active.mesh is not None and _is_plain(tensor):  # Over a buffer.
        return local.share(tensor, active_mesh_stream())
    if (numpy := sys.modules.get("numpy")) and isinstance(data, numpy.ndarray):
        is_writable = data.flags.writeable
        while isinstance(data.base, numpy.ndarray):
            data = data.base
        if not (is_writable or data.flags.writeable):
            local.unshare(tensor)
        elif data.flags.owndata:
            local.count_references(tensor, data)
    return tensor


def _in_script(function: Any, *args: Any, **kwargs: Any) -> Any:
    with activation.Activation(None):
        return function(*args, **kwargs)


def _off_meta(function: Any, tensor: torch.Tensor, *args: Any, device: Any, **kwargs: Any) -> Any:
    """As in `Module.to_empty`."""
    with locally():
        model = function(tensor, *args, **kwargs)
    if function is not torch.empty_like:
        mesh_stream_for(function.__name__, [tensor])
    options = {"dtype": model.dtype, "device": device, "requires_grad": model.requires_grad}
    return activation.call(None, torch.empty_strided, (), (model.shape, model.stride()), options)


def _names_meta(device: Any) -> bool:
    return isinstance(device, str | torch.device) and device is not CUDA and torch.device(device) == _META


_HANDLERS: dict[Any, Callable[..., Any]] = {
    torch.Tensor.__getitem__: indexing.get,
    torch.Tensor.__setitem__: indexing.put,
    torch.Tensor.requires_grad_: _tracking,
    _REQUIRES_GRAD.__set__: _tracking,
    **unsplit.HANDLERS,
    **derivatives.HANDLERS,
    **sequences.HANDLERS,
}
_INDEXING = (torch.Tensor.__getitem__, torch.Tensor.__setitem__)
_READERS = {torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__, torch.Tensor.__deepcopy__}
_MOVERS = {torch.Tensor.to, torch.Tensor.cuda}
_CONVERTERS = {torch.tensor, torch.as_tensor, torch.asarray}


def _rewrite(function: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    first = args[0] if args else None
    if active.stand_in:
        return function, args, kwargs
    if type(first) is Tensor and not kwargs:  # The most common calls, sooner.
        if function is torch.Tensor.to and type(args[-1]) is torch.dtype and len(args) == 2:
            return function, args, kwargs
        if function in _HANDLERS and function is not _INDEXING[1]:
            return (
                functools.partial(_HANDLERS[function], function) if _is_unusual(function, args) else function,
                args,
                None,
            )
    named = kwargs or {}
    if args and nn.parameter.is_lazy(args[0]):  # It has no data either.
        return functools.partial(_in_script, args[0].__torch_function__, function, (), args, named), (), None
    if (device := named.get("device")) is None:
        device = default_device_for(function)
    if function is torch.Tensor.to and len(args) > 1 and isinstance(args[1], str | torch.device):
        device = args[1]
    subject = first if args else named.get("tensor")
    is_meta = isinstance(subject, torch.Tensor) and type(subject) is not Tensor and subject.is_meta
    handler: Any = None
    if _names_meta(device) and type(first) is Tensor:
        with locally():
            args = (spec_of(first).zeros("meta").requires_grad_(first.requires_grad), *args[1:])
        handler = _in_script
    elif is_meta and "device" in named and device is not None and not _names_meta(device):
        return functools.partial(_off_meta, function, *args, **named), (), None
    elif is_meta or _names_meta(device) or (function in _READERS and type(first) is not Tensor):
        handler = _in_script
    elif function in _CONVERTERS and type(first) is Tensor:
        refuse_inference_grad(function.__name__, [first])
    elif function in _MOVERS and type(first) is not Tensor:
        handler = _moving
    elif function in _CONVERTERS and args and (_is_plain(first) or device is None or str(device) == "cpu"):
        handler = _converting
    elif function is _INDEXING[1] and type(first) is Tensor and _is_plain(args[2]) and not args[2].requires_grad:
        return _rewrite(function, (*args[:2], local.upload(args[2], mesh_stream_for("setitem", [first]))), kwargs)
    elif function in _HANDLERS and type(first) is Tensor and _is_unusual(function, args):
        return functools.partial(_HANDLERS[function], function), args, kwargs
    return (functools.partial(handler, function, *args, **named), (), None) if handler else (function, args, kwargs)


def _is_unusual(function: Any, args: Any) -> bool:
    if function is nn.functional.linear and len(args) == 3:
        return args[2] is not None
    return function not in _INDEXING or indexing.has_scalars(args[1])


def _new_parameter(new: Any) -> Any:
    def wrapper(kind: type, data: Any = None, requires_grad: bool = True) -> Any:
        is_moved = active.mesh is not None and _is_plain(data) and torch_internals.is_dispatching()
        if is_moved and call_sites.here() not in call_sites.in_codec:
            with torch.no_grad():
                data = _moving(torch.Tensor.detach, data)
        return new(kind, data, requires_grad)

    return staticmethod(wrapper)


def _materialize(original: Any) -> Any:
    def materialize(tensor: Any, shape: Any, device: Any = None, dtype: Any = None) -> None:
        """A lazy module's placeholder becomes a distributed tensor, and stays the same object."""
        if active.mesh is None:
            return original(tensor, shape, device, dtype)
        with locally():
            before = tensor.data
            device, dtype, is_inference = device or before.device, dtype or before.dtype, before.is_inference()
        with torch.inference_mode(is_inference):  # Whether it counts its versions stays as it was.
            made = torch.empty(0, dtype=dtype, device=device)
            if isinstance(tensor, nn.Parameter):
                made = nn.Parameter(made, tensor.requires_grad)
        made.data = torch.empty(shape, dtype=dtype, device=device)
        return torch.utils.swap_tensors(tensor, made)

    return materialize


def _new_placeholder(new: Any) -> Any:
    return staticmethod(functools.partial(_in_script, new))


CHANGES = Changes(
    rewrite=_rewrite,
    rewritten={*_HANDLERS, *_MOVERS, *_CONVERTERS},
    while_active=[
        routing(torch, "from_numpy", _converting),
        wrapping(nn.Parameter, "__new__", _new_parameter),
        wrapping(vars(nn.parameter)["UninitializedTensorMixin"], "materialize", _materialize),
        wrapping(nn.UninitializedParameter, "__new__", _new_placeholder),
        wrapping(nn.UninitializedBuffer, "__new__", _new_placeholder),
    ],
)
