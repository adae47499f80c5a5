"""Moving data between ranks: the controller's checks and commands for `reduce` and `to_mesh`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from monarch_hpc.shape import Mesh, Shape
from monarch_hpc.tensor.base.active import locally
from monarch_hpc.tensor.commands import REDUCE, SEND, Reduction, Transfer, layout_of
from monarch_hpc.tensor.engine.checks import mesh_stream_for
from monarch_hpc.tensor.engine.fakes import meta_of
from monarch_hpc.tensor.engine.shards import Shard, mesh_stream_of, shard_of, shards_of, spec_of
from monarch_hpc.torch_internals import tree_map

Dims = str | Sequence[str]
BITWISE = ("band", "bor", "bxor")
_KINDS = ("sum", "avg", "product", "min", "max", *BITWISE, "stack")


def dims_in(mesh: Mesh, dims: Dims) -> tuple[str, ...]:
    names = (dims,) if isinstance(dims, str) else tuple(dims)
    mesh.size(names)
    if len(set(names)) != len(names):
        raise ValueError(f"The dimensions {names} have a duplicate. Name each once.")
    return names


def issue_reduce(tensor: Any, dims: Dims, kind: str, scatter: bool, mesh: Any, out: Any) -> Shard:
    if mesh is not None:
        raise NotImplementedError("reduce() leaves its result on the tensor's mesh. Move it with to_mesh().")
    tensors = [tensor] if out is None else [tensor, out]
    mesh_stream = mesh_stream_for("reduce", tensors, mutated=(1,), no_grad=True)
    names, spec = dims_in(mesh_stream.mesh, dims) or mesh_stream.mesh.names, spec_of(tensor)
    count, size = mesh_stream.mesh.size(names), spec.size
    if kind not in _KINDS:
        raise ValueError(f"The reduction {kind!r} is unknown. Use one of {', '.join(_KINDS)}.")
    if len(names) > 1 and (scatter or kind == "stack"):
        what = "scatter" if scatter else "stack"
        raise ValueError(f"{what} is not valid for multiple dimensions. Flatten the mesh, or reduce over each in turn.")
    if scatter and size[:1] != (count,):
        raise TypeError(f"When scattering, the first dimension must have the size {count}, but the shape is {size}.")
    inexact = spec.dtype.is_floating_point or spec.dtype.is_complex
    unordered = spec.dtype.is_complex and kind in ("product", "min", "max")
    if (kind == "avg" and not inexact) or (kind in BITWISE and inexact) or unordered:
        raise TypeError(f"The reduction {kind!r} does not apply to {spec.dtype}. Convert the tensor first.")
    size = size[1:] if scatter else size
    with locally():
        result = spec.dense((count, *size) if kind == "stack" else size)
    shards = shards_of(tensors)
    if out is not None:
        given = spec_of(out)
        if given.size != result.size:
            raise ValueError(f"Reduce expects the shape to be {torch.Size(result.size)}, but out has {out.shape}.")
        if (given.dtype, given.device) != (spec.dtype, spec.device):
            raise ValueError(f"Reduce expects out to be {spec.dtype} on {spec.device}, like the tensor.")
    made = [Shard(meta_of(result), mesh_stream)] if out is None else []
    mesh_stream.issue(REDUCE, shards, made, shards[1:], Reduction(names, kind, scatter, spec, result))
    return (made or shards)[-1]


def issue_transfer(tensor: Any, senders: Shape, mesh: Any, stream: Any) -> Shard:
    mesh_stream = mesh_stream_for("to_mesh", [tensor], no_grad=True)
    target = mesh_stream_of(mesh_stream.mesh._sibling(mesh), stream or mesh_stream.stream)
    if any(target.mesh.sizes.get(name) != size for name, size in senders.extent.items()):
        raise ValueError(
            f"to_mesh() pairs ranks by name, so the target {target.mesh.extent} needs each dimension of the source "
            f"{senders.extent} with the same size. Use rename() on the target, or slice_mesh() on the tensor."
        )
    with locally():
        spec = spec_of(tensor).dense(spec_of(tensor).size)
    made, transfer = Shard(meta_of(spec), target), Transfer(layout_of(senders), target.id, spec)
    mesh_stream.issue(SEND, [shard_of(tensor)], [made], (), transfer)
    return made


class MeshSlice:
    """Some ranks' shards of the tensors in a pytree, to send on."""

    def __init__(self, tensors: Any, dims: dict[str, Any]) -> None:
        self._tensors, self._dims = tensors, dims
        _each(tensors, lambda tensor: tensor.mesh.slice(**dims))

    def to_mesh(self, mesh: Any, stream: Any = None) -> Any:
        return _each(self._tensors, lambda tensor: tensor._sent(tensor.mesh.slice(**self._dims), mesh, stream))


def _each(tensors: Any, method: Any) -> Any:
    def apply(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) and not hasattr(leaf, "_shard"):
            mesh_stream_for("a collective", [leaf])
        return method(leaf) if isinstance(leaf, torch.Tensor) else leaf

    return tree_map(apply, tensors)


def reduce(tensors: Any, dims: Dims, reduction: str = "sum", scatter: bool = False, mesh: Any = None) -> Any:
    """`Tensor.reduce` of each tensor in a pytree."""
    return _each(tensors, lambda tensor: tensor.reduce(dims, reduction, scatter, mesh))


def reduce_(tensors: Any, dims: Dims, reduction: str = "sum", scatter: bool = False, mesh: Any = None) -> Any:
    """`Tensor.reduce_` of each tensor in a pytree."""
    return _each(tensors, lambda tensor: tensor.reduce_(dims, reduction, scatter, mesh))


def to_mesh(tensors: Any, mesh: Any, stream: Any = None) -> Any:
    """`Tensor.to_mesh` of each tensor in a pytree."""
    return _each(tensors, lambda tensor: tensor.to_mesh(mesh, stream))


def slice_mesh(tensors: Any, **dims: Any) -> MeshSlice:
    """`Tensor.slice_mesh` of each tensor in a pytree."""
    return MeshSlice(tensors, dims)
