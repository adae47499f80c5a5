"""Functions whose gradient torch computes by another formula if it sees a tensor subclass.

Those formulas round otherwise, or spread NaN from an infinite gradient. The usual ones branch on the data, so each rank
differentiates for itself.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from monarch_hpc import torch_internals
from monarch_hpc.tensor.commands import Effect
from monarch_hpc.tensor.engine.checks import is_recorded
from monarch_hpc.tensor.rewrites.unsplit import is_transformed
from monarch_hpc.tensor.values import propagation
from monarch_hpc.tensor.values.invocation import Invocation
from monarch_hpc.tensor.values.tensor import Tensor

Function = Callable[..., Sequence[torch.Tensor]]
_SELECTIONS = ("max", "min", "median", "nanmedian")


def _forward(name: str, args: Any, kwargs: Any, tensor: torch.Tensor) -> list[torch.Tensor]:
    with torch_internals.without_functions(), torch.autocast(tensor.device.type, enabled=False):
        return [getattr(tensor, name)(*args, **kwargs)]


def _backward(function: Function, count: int, has_graph: bool, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
    """Take a function's `count` inputs and the gradients of its outputs, and return the gradients of the inputs."""
    inputs = [one if one.requires_grad else one.detach().requires_grad_() for one in tensors[:count]]
    with torch.enable_grad():
        outputs = function(*inputs)
    return torch.autograd.grad(outputs, inputs, tensors[count:], create_graph=has_graph, materialize_grads=True)


def _on_ranks(name: str, backward: Function, count: int, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    layout = torch.preserve_format if name == "prod" else torch.contiguous_format

    def propagate(*fakes: torch.Tensor) -> list[torch.Tensor]:
        return [torch.empty_like(fake, memory_format=layout) for fake in fakes[:count]]

    invocation = Invocation(f"the gradient of {name}", backward, tensors, {}, Effect.FLAGS)
    return propagation.predict(propagate, invocation.tensors, tensors, {}).issue(invocation, invocation.call)


def _can_go_to_ranks(tensor: Tensor) -> bool:
    return not (is_transformed(tensor) or torch_internals.is_transforming()) and tensor.mesh.client.has_workers


class OnRanks(torch.autograd.Function):
    """Gives the outputs that a function has for some inputs its derivatives, of any order."""

    @staticmethod
    def forward(ctx: Any, name: str, function: Function, outputs: Sequence[Tensor], *inputs: Tensor) -> Any:
        ctx.op, ctx.function, ctx.count = name, function, len(inputs)
        ctx.save_for_backward(*inputs, *outputs[: len(inputs) == 1])  # Torch, too, forbids changing the op's result.
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        tensors = [*ctx.saved_tensors[: ctx.count], *grads]
        if ctx.op in _SELECTIONS:  # Their gradient is constant between ties.
            tensors[0] = tensors[0].detach()
        backward = functools.partial(_backward, ctx.function, ctx.count, torch.is_grad_enabled())
        if not all(map(_can_go_to_ranks, grads)):
            return None, None, None, *backward(*tensors)
        outputs = _on_ranks(ctx.op, backward, ctx.count, tensors)
        return None, None, None, *OnRanks.apply(ctx.op, backward, outputs, *tensors)


def _has_other_formula(name: str, tensor: Tensor, args: Any, kwargs: Any) -> bool:
    if not is_recorded(tensor) or tensor.is_inference() or tensor.numel() < 2:
        return False
    if name in _SELECTIONS:
        return not (args or kwargs or tensor.is_cuda)
    return "out" not in kwargs and (name == "prod" or tensor.size(args[0] if args else kwargs.get("dim", 0)) > 1)


def _differentiated(function: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    name = function.__name__.removesuffix("_")
    if not (_has_other_formula(name, tensor, args, kwargs) and _can_go_to_ranks(tensor)):
        return function(tensor, *args, **kwargs)
    if function is torch.Tensor.cumprod_:
        return tensor.copy_(_differentiated(torch.cumprod, tensor.clone(), *args, **kwargs))
    result = function(tensor.detach(), *args, **kwargs)
    if not (result.is_floating_point() or result.is_complex()):
        return result
    source = tensor if kwargs.get("dtype") else tensor.to(result.dtype)  # Autocast may have cast it.
    return OnRanks.apply(name, functools.partial(_forward, name, args, kwargs), [result], source)[0]


def _masked_select(function: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The gradient has the strides of the input."""
    result = function(tensor, *args, **kwargs)
    if result.requires_grad and not tensor.is_contiguous() and _can_go_to_ranks(tensor):
        size, order = tensor.shape, tensor.dim_order()

        def lay_out(grads: Any, _: Any) -> Any:
            if grads[0] is None or grads[0].shape != size or not _can_go_to_ranks(grads[0]):
                return None
            return (grads[0].permute(order).contiguous().permute([*map(order.index, range(len(size)))]),)

        result.grad_fn.register_hook(lay_out)
    return result


_FUNCTIONS = [getattr(owner, name) for owner in (torch, torch.Tensor) for name in (*_SELECTIONS, "prod", "cumprod")]
HANDLERS: dict[Any, Callable[..., Any]] = dict.fromkeys([*_FUNCTIONS, torch.Tensor.cumprod_], _differentiated)
HANDLERS |= dict.fromkeys([torch.masked_select, torch.Tensor.masked_select], _masked_select)
