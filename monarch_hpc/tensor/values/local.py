"""Copies between the script's ordinary tensors and distributed ones."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import torch

from monarch_hpc.extension.futures import wait
from monarch_hpc.tensor.base.active import active, locally
from monarch_hpc.tensor.commands import Call, Effect, Raw, Spec
from monarch_hpc.tensor.engine.checks import check_offset, mesh_stream_for
from monarch_hpc.tensor.engine.fakes import CUDA, meta_of
from monarch_hpc.tensor.engine.shards import MeshStream, Shard, active_mesh_stream, aliases_of, shard_of
from monarch_hpc.tensor.payload import Packer
from monarch_hpc.tensor.values.mirrors import MemoryMirror
from monarch_hpc.tensor.values.tensor import Tensor, guess_for, made_by
from monarch_hpc.tensor.worker.collectives import flat_bytes


class Disagreement(RuntimeError):
    def __init__(self, reader: str, values: str = "") -> None:
        super().__init__(
            f"The ranks disagree on the value of {reader}{values}. Read one rank's shard with "
            "inspect(tensor, **coordinates), or reduce() the tensor first."
        )


def upload(local: torch.Tensor, mesh_stream: MeshStream | None = None) -> Any:
    """Return a copy on each rank of a mesh stream, by default the active one. It does not require grad."""
    mesh_stream = mesh_stream or active_mesh_stream()
    with locally():
        spec = _spec_of_copy(Spec.of(local))
        if data := Raw(spec.storage_bytes):
            copy = spec.over(torch.frombuffer(data, dtype=spec.dtype)).copy_(local.detach())
        constant = None if spec.size or active.block else copy.clone()
    tensor = _sent(mesh_stream, spec, data)
    aliases_of(tensor).constant = constant
    return tensor.to(CUDA) if local.is_cuda else tensor


@functools.lru_cache(1024)
def _spec_of_copy(spec: Spec) -> Spec:
    return Spec.of(torch.empty_like(spec.on_meta()))._replace(device="cpu")


def share(local: torch.Tensor, mesh_stream: MeshStream) -> Tensor:
    """Return a tensor on each rank that behaves as if it had the memory of a local one."""
    spec = Spec.of(local)._replace(offset=0)
    size = spec.extent()[1]
    if not size or not local.is_cpu or not mesh_stream.engine.has_workers:
        tensor = upload(local, mesh_stream)
        aliases_of(tensor).is_fixed = not local.untyped_storage().resizable()
        return tensor
    data = Raw((ctypes.c_char * size).from_address(local.data_ptr()))
    tensor = _sent(mesh_stream, spec._replace(storage_bytes=size), data)
    MemoryMirror(shard_of(tensor), local.data_ptr(), size, local.untyped_storage())
    aliases_of(tensor).is_fixed = True
    return tensor


def _mirror_of(tensor: Any) -> MemoryMirror | None:
    shard = getattr(tensor, "_shard", None)
    return shard.aliases.mesh_stream.engine.mirrors.get(shard.aliases.storage) if shard else None


def count_references(tensor: Any, owner: Any) -> None:
    """Have the sharing of a new tensor end when nothing else refers to the array that owns its memory."""
    if mirror := _mirror_of(tensor):
        mirror.memory.owner = owner


def unshare(tensor: Any) -> None:
    """Stop following the memory behind a new tensor, as when nothing can write to that."""
    if mirror := _mirror_of(tensor):
        mirror.end()


def _sent(mesh_stream: MeshStream, spec: Spec, data: Raw) -> Tensor:
    return made_by(mesh_stream, "torch.tensor", meta_of(spec), _from_bytes, (spec,), data)


def _from_bytes(spec: Spec, data: Raw) -> torch.Tensor:
    return spec.over(torch.frombuffer(data, dtype=spec.dtype).clone()) if data else spec.zeros("cpu")


def download(tensor: Tensor, reader: str) -> torch.Tensor:
    """Wait for a copy on the script's CPU, if all ranks agree. `reader` names what needs it, for the error."""
    mesh_stream = mesh_stream_for(reader, [tensor])
    call = Call(reader, Packer((torch.clone, (tensor,), {})).data, effect=Effect.READS)
    first, *others = wait(mesh_stream.ask([shard_of(tensor)], call, lambda: guess_for(tensor)))
    with locally():
        bits = [flat_bytes(one.contiguous()) for one in (first, *others) if others]
        if not all(torch.equal(bits[0], other) for other in bits[1:]):
            raise Disagreement(reader)
    return first


def as_array(tensor: Tensor, force: bool = False) -> Any:
    """Return what `Tensor.numpy` would, if all ranks agree."""
    shard, reader = shard_of(tensor), "numpy()"
    spec, engine = shard.meta.spec, shard.aliases.mesh_stream.engine
    start, stop = spec.extent()
    if spec.device == "cuda" and not force:
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() to copy the tensor first.")
    needs_grad, mirror = tensor.requires_grad, None
    if spec.device == "cpu" and start < stop and engine.has_workers:
        mesh_stream_for(reader, [tensor])
        check_offset(tensor, reader)
        shard.aliases.is_fixed = True
        engine.mirrors.before([shard], ())
        mirror = _mirror_of(tensor) or _new_mirror(shard, start)
    with locally():
        if not (mirror and mirror.receive(shard, start, stop)):  # The ranks may differ only between its elements.
            return download(tensor, reader).requires_grad_(needs_grad).numpy(force=force)
        flat = torch.frombuffer(mirror.memory, dtype=spec.dtype, count=stop // spec.dtype.itemsize)
        return spec.over(flat).requires_grad_(needs_grad).numpy(force=force)


def _new_mirror(shard: Shard, start: int) -> MemoryMirror:
    """Its pages take up memory only once they are used."""
    with locally():
        storage = torch.UntypedStorage(shard.meta.spec.storage_bytes)
    return MemoryMirror(shard, storage.data_ptr(), len(storage), [storage], start, start)  # No tensor is over it.
