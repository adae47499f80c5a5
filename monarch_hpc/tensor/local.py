"""Copies between the script's ordinary tensors and distributed ones."""

from __future__ import annotations

import ctypes
from typing import Any

import torch

from monarch_hpc.tensor import sites
from monarch_hpc.tensor.checks import lane_for
from monarch_hpc.tensor.client import Lane, Shard, active, lane_of
from monarch_hpc.tensor.commands import Call, Effect, Raw, Spec
from monarch_hpc.tensor.mirrors import Mirror, read
from monarch_hpc.tensor.payload import Packer
from monarch_hpc.tensor.plans import CUDA, locally, meta_of
from monarch_hpc.tensor.tensor import Tensor, issue_call, wrap, zeros_for


class Disagreement(RuntimeError):
    def __init__(self, reader: str, values: str = "") -> None:
        super().__init__(
            f"The ranks disagree on the value of {reader}{values}. Read one rank's shard with "
            "inspect(tensor, **coordinates), or reduce() the tensor first."
        )


def upload(local: torch.Tensor, lane: Lane | None = None) -> Any:
    """Return a copy on each rank of a lane, by default the active one. It does not require grad."""
    lane = lane or lane_of(active.mesh, active.stream)
    with locally():
        spec = Spec.of(torch.empty_like(local, device="meta"))._replace(device="cpu")
        data = Raw(spec.storage_bytes)
        copy = _over(spec, data).copy_(local.detach())
        constant = None if local.dim() or active.block else copy.clone()
    tensor = _sent(lane, spec, data)
    tensor._shard.aliases.constant = constant
    return tensor.to(CUDA) if local.is_cuda else tensor


def share(local: torch.Tensor, lane: Lane) -> Tensor:
    """Return a tensor on each rank that behaves as if it had the memory of a local one."""
    spec = Spec.of(local)._replace(offset=0)
    size = spec.extent()[1]
    if not size or not local.is_cpu or not lane.engine.backend.has_workers:
        return upload(local, lane)
    data = Raw((ctypes.c_char * size).from_address(local.data_ptr()))
    tensor = _sent(lane, spec._replace(storage_bytes=size), data)
    Mirror(tensor._shard, 0, local.data_ptr(), size, local, local.untyped_storage())
    tensor._shard.aliases.is_fixed = not local.untyped_storage().resizable()
    return tensor


def count_references(tensor: Any, owner: Any) -> None:
    """Have the sharing of a new tensor end when nothing else refers to the owner of its memory."""
    shard = getattr(tensor, "_shard", None)
    for mirror in shard.aliases.lane.engine.mirrors.get(shard.aliases.storage, ()) if shard else ():
        mirror.count_references(owner)


def unshare(tensor: Any) -> None:
    """Stop following the memory behind a new tensor, as when nothing can write to that."""
    if shard := getattr(tensor, "_shard", None):
        shard.aliases.lane.engine.mirrors.pop(shard.aliases.storage, None)


def _sent(lane: Lane, spec: Spec, data: Raw) -> Tensor:
    shard = Shard(meta_of(spec), lane)
    issue_call(lane, sites.here(), _from_bytes, (spec,), shard, "torch.tensor", data)
    return wrap(shard)


def _over(spec: Spec, data: Any) -> torch.Tensor:
    return spec.over(torch.frombuffer(data, dtype=spec.dtype)) if len(data) else spec.zeros("cpu")


def _from_bytes(spec: Spec, data: Raw) -> torch.Tensor:
    return spec.over(torch.frombuffer(data, dtype=spec.dtype).clone()) if data else spec.zeros("cpu")


def _ask(reader: str, tensor: Tensor, function: Any, *args: Any, guess: Any) -> list[Any]:
    lane, packed = lane_for(reader, [tensor]), Packer((function, (tensor, *args), {}))
    return lane.engine.ask(lane, [tensor._shard], Call(reader, packed.data, effect=Effect.READS), guess)._result()


def download(tensor: Tensor, reader: str) -> torch.Tensor:
    """Wait for a copy on the script's CPU, if all ranks agree. `reader` names what needs it, for the error."""
    first, *others = _ask(reader, tensor, torch.clone, guess=lambda: zeros_for(tensor))
    with locally():
        bits = [one.contiguous().view(-1).view(torch.uint8) for one in (first, *others)] if others else []
        if not all(torch.equal(bits[0], other) for other in bits[1:]):
            raise Disagreement(reader)
    return first


def as_array(tensor: Tensor, force: bool = False) -> Any:
    """Return what `Tensor.numpy` would, if all ranks agree."""
    shard, reader = tensor._shard, "numpy()"
    spec, engine = shard.meta.spec, shard.aliases.lane.engine
    start, stop = spec.extent()
    if spec.device == "cuda" and not force:
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() to copy the tensor first.")
    needs_grad, shard.aliases.is_fixed = tensor.requires_grad, spec.device == "cpu"
    if spec.device == "cuda" or start == stop or not engine.backend.has_workers:
        with locally():
            return download(tensor, reader).requires_grad_(needs_grad).numpy(force=force)
    first, *others = _ask(reader, tensor, read, start, stop, guess=None)
    mirrors = engine.mirrors.get(shard.aliases.storage, ())
    mirror = next((one for one in mirrors if one.start <= start and stop <= one.stop and not one.are_apart), None)
    if any(other != first for other in others):  # They may differ only in the gaps between its elements.
        with locally():
            return download(tensor, reader).requires_grad_(needs_grad).numpy(force=force)
    if not mirror:
        mirror = Mirror(shard, start, ctypes.addressof(ctypes.c_char.from_buffer(first)), stop - start, first)
        mirror.count_references(first)
    with locally():
        count = (stop - start) // spec.dtype.itemsize
        flat = torch.frombuffer(mirror.memory, dtype=spec.dtype, offset=start - mirror.start, count=count)
        return spec._replace(offset=0).over(flat).requires_grad_(needs_grad).numpy(force=force)
