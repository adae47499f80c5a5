"""`linear` and its gradients as one op each. Torch would make a dozen of them, most of which are views."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from monarch_hpc import torch_internals
from monarch_hpc.tensor.base import call_sites
from monarch_hpc.tensor.base.patches import Changes
from monarch_hpc.tensor.commands import OP, Effect
from monarch_hpc.tensor.engine.fakes import CUDA, Meta, meta_of
from monarch_hpc.tensor.engine.shards import MeshStream, Shard
from monarch_hpc.tensor.fusion.checks import fusing_on
from monarch_hpc.tensor.values.tensor import Tensor, wrap
from monarch_hpc.tensor.worker.fused import linear_backward, recipe_of
from monarch_hpc.torch_internals import IS_PARAMETER

_LINEAR = torch.ops.aten.linear.default
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
Plan = tuple[tuple[Meta, ...], tuple[bytes, tuple[()]]]  # The outputs, and the detail of a command.


def _plan(name: str, like: Meta, count: int, sizes: list[tuple[int, ...]], *constants: Any) -> Plan:
    specs = tuple(map(like.spec.dense, sizes))
    return tuple(map(meta_of, specs)), (recipe_of(name, count, constants, specs), ())


@functools.lru_cache(4096)
def _forward_plan(input: Meta, weight: Meta, *bias: Meta) -> Plan | None:
    """Only dense operands with no edge cases, for which torch's way is always the same."""
    size, metas = input.spec.size, (input, weight, *bias)
    if len(size) < 2 or len(weight.spec.size) != 2 or 0 in size or min(weight.spec.size) < 2:
        return None
    if size[-1] != weight.spec.size[1] or any(one.spec.size != weight.spec.size[:1] for one in bias):
        return None
    if input.spec.dtype not in _DTYPES or not all(one.is_dense and one.kind[1:] == input.kind[1:] for one in metas):
        return None
    return _plan("linear", input, len(metas), [(*size[:-1], weight.spec.size[0])])


@functools.lru_cache(4096)
def _backward_plan(grad: Meta, size: tuple[int, ...], needs: tuple[bool, ...], count: int) -> Plan:
    sizes = [size, (grad.spec.size[-1], size[-1]), grad.spec.size[-1:]]
    wanted = [one for one, is_needed in zip(sizes, needs, strict=False) if is_needed]
    return _plan("linear_backward", grad, count, wanted, size, needs)


def _issue(mesh_stream: MeshStream, inputs: list[Shard], plan: Plan) -> list[Tensor]:
    outputs = [Shard(meta, mesh_stream) for meta in plan[0]]
    mesh_stream.engine.issue(OP, mesh_stream, call_sites.here(), inputs, outputs, (), plan[1], Effect.FLAGS)
    return list(map(wrap, outputs))


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, made: list[Tensor], input: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
        ctx.needs = needs = ctx.needs_input_grad[1:]
        ctx.size = input._shard.meta.spec.size
        ctx.parameter = (id(weight), weight._shard) if needs[0] and IS_PARAMETER in vars(weight) else None
        ctx.save_for_backward(*[weight] * needs[0], *[input] * needs[1])
        return made.pop()

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        tensors, needs = [grad, *ctx.saved_tensors], ctx.needs
        if ctx.parameter and id(tensors[1]) == ctx.parameter[0] and tensors[1]._shard is not ctx.parameter[1]:
            tensors[1] = wrap(ctx.parameter[1])  # Torch saves a view, which a later `weight.data = ...` leaves alone.
        shards = [tensor._shard for tensor in tensors if type(tensor) is Tensor]
        is_plain = len(shards) == len(tensors) and not torch.is_grad_enabled()
        is_plain = is_plain and not torch.is_autocast_enabled(shards[0].meta.spec.device)  # It would cast the products.
        if is_plain and (mesh_stream := fusing_on(shards)):
            made = _issue(mesh_stream, shards, _backward_plan(shards[0].meta, ctx.size, needs, len(shards)))
        else:
            made = linear_backward(ctx.size, needs, *tensors)
        return None, *[made.pop(0) if is_needed else None for is_needed in needs]


_apply = torch_internals.bare_apply(Linear)


def _kernel(input: Any, weight: Any, bias: Any = None) -> Any:
    """It takes autograd's place, so autocast has acted."""
    tensors = (input, weight) if bias is None else (input, weight, bias)
    with torch_internals.without_functions():
        shards = [tensor._shard for tensor in tensors if type(tensor) is Tensor]
        plan = len(shards) == len(tensors) and _forward_plan(*[shard.meta for shard in shards])
        if plan and (mesh_stream := fusing_on(shards)):
            return _apply(_issue(mesh_stream, shards, plan), *tensors)
        return torch_internals.decomposed(_LINEAR, input, weight, bias)


@contextlib.contextmanager
def _registered() -> Iterator[None]:
    library = torch.library.Library("aten", "IMPL")
    for key in ("AutogradCPU", "AutogradMeta" if CUDA.type == "meta" else "AutogradCUDA"):
        library.impl(_LINEAR, _kernel, key)
    yield
    torch_internals.unregister(library)


CHANGES = Changes(while_running=[_registered])
