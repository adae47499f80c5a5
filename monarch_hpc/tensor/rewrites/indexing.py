"""Indexing by a 0-d tensor. Torch reads it as a number and gives a view, but for a subclass it would give a copy."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from monarch_hpc.tensor.base import call_sites
from monarch_hpc.tensor.base.active import active
from monarch_hpc.tensor.commands import CALL, UNKNOWN_OFFSET, Effect
from monarch_hpc.tensor.dispatch import activation
from monarch_hpc.tensor.engine.checks import is_recorded
from monarch_hpc.tensor.engine.fakes import meta_of
from monarch_hpc.tensor.engine.shards import Shard, aliases_of, shard_of, spec_of
from monarch_hpc.tensor.values.invocation import Invocation
from monarch_hpc.tensor.values.local import Disagreement
from monarch_hpc.tensor.values.tensor import Tensor, view

_NUMBERS = (torch.int64, torch.int32, torch.int16, torch.int8)


def _is_scalar(part: Any) -> bool:
    return type(part) is Tensor and not (spec := spec_of(part)).size and spec.dtype in _NUMBERS


def has_scalars(index: Any) -> bool:
    return Tensor in map(type, index) and any(map(_is_scalar, index)) if type(index) is tuple else _is_scalar(index)


def _read(index: Any) -> list[Any]:
    """Return the parts of an index, with numbers for the 0-d tensors on which the ranks are seen to agree."""
    parts = list(index) if type(index) is tuple else [index]
    for place, part in enumerate(parts):
        if _is_scalar(part) and (shard_of(part).constant is not None or _can_wait(part)):
            with contextlib.suppress(Disagreement):
                parts[place] = part.item()
    return parts


def _can_wait(tensor: Tensor) -> bool:
    return not active.block and tensor.mesh.client.has_workers


def _width(part: Any) -> int:
    """Return how many dimensions a part of an index takes."""
    if part is None or part is Ellipsis or isinstance(part, bool):
        return 0
    return part.ndim if str(getattr(part, "dtype", "")).endswith(("bool", "uint8")) else 1


def _scalars(tensor: Tensor, parts: list[Any]) -> Iterator[tuple[int, Tensor]]:
    """Yield the dimension and the value of each 0-d tensor among the parts, and leave a zero in its place."""
    dim, spare = 0, tensor.dim() - sum(map(_width, parts))
    for place, part in enumerate(parts):
        if _is_scalar(part):
            parts[place] = 0
            yield dim, part
        dim += spare if part is Ellipsis else _width(part)


def _row(tensor: torch.Tensor, dim: int, index: torch.Tensor) -> torch.Tensor:
    return tensor.select(dim, int(index)).unsqueeze(dim)


def _view_row(tensor: Tensor, dim: int, index: Tensor) -> Tensor:
    """Each rank makes its own view."""
    invocation, spec = Invocation("indexing", _row, (tensor, dim, index), {}, Effect.READS), spec_of(tensor)
    if dim >= len(spec.size):
        raise IndexError(f"too many indices for tensor of dimension {len(spec.size)}")
    mesh_stream, spec = invocation.mesh_stream, spec._replace(size=(*spec.size[:dim], 1, *spec.size[dim + 1 :]))
    if mesh_stream.engine.has_workers and not spec.has_unknown_offset:
        spec = spec._replace(offset=UNKNOWN_OFFSET, storage_bytes=2 * UNKNOWN_OFFSET * spec.dtype.itemsize)
    shard, call = Shard(meta_of(spec), mesh_stream, aliases_of(tensor)), invocation.call._replace(specs=(spec,))
    mesh_stream.issue(CALL, invocation.shards, [shard], (), call)
    return view(shard, tensor)


def get(function: Any, tensor: Tensor, index: Any) -> Any:
    parts = _read(index)
    for dim, row in _scalars(tensor, parts):
        if is_recorded(tensor):  # Autograd has no view whose place differs between ranks.
            source, tensor = aliases_of(tensor), function(tensor, (*[slice(None)] * dim, row[None]))
            aliases_of(tensor).no_write = "NOT_A_VIEW", call_sites.here()
            source.copies = weakref.WeakSet([*source.copies, aliases_of(tensor)])
        else:
            tensor = _view_row(tensor, dim, row)
    return activation.call(None, function, (Tensor,), (tensor, tuple(parts)))


def put(function: Any, tensor: Tensor, index: Any, value: Any) -> None:
    parts = _read(index)
    if has_scalars(tuple(parts)) and is_recorded(tensor, value):
        if any(isinstance(part, torch.Tensor | list) and not _is_scalar(part) for part in parts):
            raise Disagreement("a 0-d index among other tensors")
        return function(tensor, tuple(parts), value)
    base = tensor
    for dim, row in _scalars(tensor, parts):
        tensor = _view_row(tensor, dim, row)
    if tensor is not base:
        torch.autograd.graph.increment_version(base)
    return activation.call(None, function, (Tensor,), (tensor, tuple(parts), value))
