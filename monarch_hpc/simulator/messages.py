"""The engine's commands as named tuples, for those who estimate their times and read histories."""

from __future__ import annotations

import hashlib
import math
from typing import Any, NamedTuple

import torch

from monarch_hpc.shape import Shape, Slice
from monarch_hpc.simulator.stored_names import first_upload, for_checksum
from monarch_hpc.tensor.commands import Spec


class TensorFactory(NamedTuple):
    size: tuple[int, ...]
    dtype: torch.dtype
    device: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.size) * self.dtype.itemsize


class TensorRef:
    """What stands for a tensor in a message."""

    __slots__ = ("spec",)

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    @property
    def factory(self) -> TensorFactory:
        return TensorFactory(self.spec.size, self.spec.dtype, self.spec.device)

    def __repr__(self) -> str:
        spec = self.spec
        return f"{spec.device}.{str(spec.dtype).removeprefix('torch.')}{list(spec.size)}/{list(spec.strides)}"


class RemoteFunction(str):
    """The name of a remote function, which also holds it and its arguments, pickled."""

    payload: bytes
    raw: tuple[Any, ...]


class CallFunction(NamedTuple):
    """An op, such as "aten.mm.default". Or a `RemoteFunction`, whose `args` are the tensors among its arguments."""

    ident: float
    result: Any  # A tuple of `TensorRef`s.
    mutates: tuple[TensorRef, ...]
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    stream: str
    device_mesh: Shape
    remote_process_groups: list[tuple[Shape, tuple[str, ...]]]  # The mesh and dims of each.


class Reduce(NamedTuple):
    result: TensorRef
    local_tensor: TensorRef
    factory: TensorFactory  # Of `local_tensor`.
    source_mesh: Shape
    stream: str
    dims: tuple[str, ...]
    reduction: str
    scatter: bool
    inplace: bool
    out: TensorRef | None

    @property
    def collective(self) -> str:
        if self.reduction == "stack":
            return "all_to_all" if self.scatter else "all_gather"
        return "reduce_scatter" if self.scatter else "all_reduce"

    @property
    def group_size(self) -> int:
        return math.prod(self.source_mesh.extent[dim] for dim in self.dims)


class SendTensor(NamedTuple):
    result: TensorRef
    from_ranks: Slice
    to_ranks: Slice
    tensor: TensorRef
    factory: TensorFactory
    from_stream: str
    to_stream: str

    @property
    def is_local(self) -> bool:
        return self.from_ranks == self.to_ranks or list(self.from_ranks) == list(self.to_ranks)


class WaitEvent(NamedTuple):
    """The start or the end of a borrow."""

    stream: str
    waits_for: str


class MakeViews(NamedTuple):
    result: tuple[TensorRef, ...]


class DeleteRefs(NamedTuple):
    tensors: tuple[TensorRef, ...]


class Fetch(NamedTuple):
    ident: float
    stream: str | None  # None for all.


class AwaitFetch(NamedTuple):
    """The controller reads a fetch's result, and so issues nothing until it has that."""

    ident: float


class EndStep(NamedTuple):
    pass


Work = CallFunction | Reduce | SendTensor


def signature(work: Work) -> str:
    """Return a text that is the same for work that takes the same time."""
    if isinstance(work, Reduce):
        place = "in place" if work.inplace else "to a copy"
        return f"{work.collective}({work.local_tensor}, {work.reduction}, {work.group_size} ranks, {place})"
    if isinstance(work, SendTensor):
        return f"{'copy' if work.is_local else 'send'}({work.tensor})"
    name = str(work.function)
    if isinstance(work.function, RemoteFunction):
        name += f"#{_checksum(for_checksum(work.function.payload))}"
    parts = [*map(_shown, work.args), *(f"{key}={_shown(value)}" for key, value in work.kwargs.items())]
    return f"{name}({', '.join(parts)})"


def first_signature(work: Work) -> str | None:
    """Return the signature that the upload behind `torch.tensor` had in the first release, or None for other work."""
    if not (isinstance(work, CallFunction) and work.function == "torch.tensor" and getattr(work.function, "raw", ())):
        return None
    spec = work.result[0].spec
    return f"torch.tensor#{_checksum(first_upload(spec.dtype, spec.size))}()"


def _checksum(payload: bytes) -> str:
    return hashlib.blake2b(payload, digest_size=6).hexdigest()


def _shown(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_shown, value))}]"
    return type(value).__name__ if isinstance(value, float | complex) else repr(value)
