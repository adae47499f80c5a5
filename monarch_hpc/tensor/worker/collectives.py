"""Reductions and transfers over a group's backends. Those get flat, contiguous buffers only: gloo misreads others."""

from __future__ import annotations

import json
from typing import Any

import torch
import torch.distributed as dist

from monarch_hpc import torch_internals
from monarch_hpc.tensor.commands import Failure, Reduction, Spec
from monarch_hpc.tensor.worker.groups import RankGroup

_OPS = {"avg": "SUM", "band": "BAND", "bor": "BOR", "bxor": "BXOR"}
_NATIVE = {torch.uint8, torch.int8, torch.int32, torch.int64}
_NATIVE |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_HEADER_BYTES = 512


def dummy(spec: Spec) -> torch.Tensor:
    """What a rank whose input has failed puts in. Its peers' results should not look right either."""
    return torch.full(spec.size, torch.nan if spec.dtype.is_floating_point else 0, dtype=spec.dtype, device=spec.device)


def dense(tensor: torch.Tensor, copy: bool = False) -> torch.Tensor:
    tensor = tensor.resolve_conj().resolve_neg()
    return tensor.clone(memory_format=torch.contiguous_format) if copy else tensor.contiguous()


def flat_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


def _wait(group: RankGroup, work: Any, tensor: torch.Tensor) -> None:
    work.wait()
    if tensor.is_cuda:
        group.finish()


def fits(group: RankGroup, tensor: torch.Tensor, how: Reduction, number: float) -> bool:
    """Say whether this rank can reduce a shard, which a loose propagator may have let differ from the prediction.

    Peers whose shards are as predicted ask nobody, so this rank joins their collective with a dummy. Before that it
    posts what it really has. Afterwards all such posts are in, and if all members have the same, they go again.
    """
    spec, real = how.source, (tensor.shape, tensor.dtype, tensor.device.type)
    if real == (spec.size, spec.dtype, spec.device):
        return True
    group.post(note := repr((number, real)).encode())
    reduce(group, dummy(spec), how, in_place=True)
    return group.posts() == [note] * len(group.members) and (not how.scatter or tensor.shape[:1] == spec.size[:1])


def reduce(group: RankGroup, tensor: torch.Tensor, how: Reduction, in_place: bool) -> torch.Tensor:
    """Return once all members have begun, and this one has finished."""
    count, device = len(group.members), tensor.device
    if count > 1 and not tensor.numel():
        group.backend().barrier().wait()
    shape = tensor.shape[1:] if how.scatter else tensor.shape
    if how.kind == "stack":
        tensor, result = dense(tensor), tensor.new_empty((count, *shape))
        if count == 1 or not tensor.numel():
            return result.copy_(tensor)
        backend = group.backend(device.type)
        if how.scatter:
            _wait(group, backend.alltoall_base(flat_bytes(result), flat_bytes(tensor), [], []), tensor)
        else:
            _wait(group, torch_internals.all_gather(backend, flat_bytes(result), flat_bytes(tensor)), tensor)
        return result

    dtype = tensor.dtype
    wide = dtype if dtype in _NATIVE or dtype.is_complex else torch.float32 if dtype.is_floating_point else torch.int64
    values = tensor.to("cpu" if how.kind[0] == "b" else device, wide)  # NCCL has no bitwise kinds.
    values = dense(values, copy=not in_place)
    if count == 1 or not values.numel():
        return values.reshape(shape).to(device, dtype)
    scatters = how.scatter and values.is_cuda  # In older torch, gloo's reduce-scatter sums whatever the kind.
    options: Any = dist.ReduceScatterOptions() if scatters else dist.AllreduceOptions()
    options.reduceOp = getattr(dist.ReduceOp, _OPS.get(how.kind, how.kind.upper()))
    backend, real = group.backend(values.device.type), wide.to_real()
    flat = flat_bytes(values).view(real)
    if scatters:
        result = values.new_empty(shape)
        _wait(group, torch_internals.reduce_scatter(backend, flat_bytes(result).view(real), flat, options), values)
    else:
        _wait(group, backend.allreduce([flat], options), values)
        result = values[group.index].clone() if how.scatter else values
    return (result.div_(count) if how.kind == "avg" else result).to(device, dtype)


def _share(group: RankGroup, tensor: torch.Tensor) -> None:
    if tensor.numel():
        _wait(group, group.backend(tensor.device.type).broadcast([flat_bytes(tensor)]), tensor)


def _share_text(group: RankGroup, text: bytes) -> Any:
    buffer = bytearray(text)
    _share(group, torch.frombuffer(buffer, dtype=torch.uint8))
    return json.loads(buffer)


def send(group: RankGroup, value: torch.Tensor | Failure | None) -> None:
    """Send from the group's first member. A header says what follows, for a shard may not be as predicted."""
    if isinstance(value, torch.Tensor):
        header: Any = [value.shape, str(value.dtype).removeprefix("torch."), value.device.type]
    else:
        header = value and len(text := json.dumps(value).encode())
    _share_text(group, json.dumps(header).encode().ljust(_HEADER_BYTES))
    if isinstance(value, torch.Tensor):
        _share(group, value)
    elif value:
        _share_text(group, text)


def receive(group: RankGroup) -> torch.Tensor | Failure | None:
    header = _share_text(group, bytes(_HEADER_BYTES))
    if not isinstance(header, list):
        return header and Failure(*_share_text(group, bytes(header)))
    tensor = torch.empty(header[0], dtype=getattr(torch, header[1]), device=header[2])
    _share(group, tensor)
    return tensor


def any_of(group: RankGroup, *flags: bool) -> list[bool]:
    """Say, for each flag, whether any member has it set."""
    counts = torch.tensor(flags, dtype=torch.int32)
    if len(group.members) > 1:
        group.backend().allreduce([counts]).wait()
    return counts.bool().tolist()
