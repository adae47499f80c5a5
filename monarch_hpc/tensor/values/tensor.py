"""Distributed tensors. `wiring` gives them more methods, from the layers above."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

from monarch_hpc import torch_internals
from monarch_hpc.extension.meshes import HoldsShards
from monarch_hpc.shape import shape_of
from monarch_hpc.tensor.base import call_sites
from monarch_hpc.tensor.base.active import active, locally
from monarch_hpc.tensor.commands import CALL, Call, Effect, Raw
from monarch_hpc.tensor.engine.checks import misuse
from monarch_hpc.tensor.engine.fakes import Meta
from monarch_hpc.tensor.engine.shards import MeshStream, Shard
from monarch_hpc.tensor.payload import Packer
from monarch_hpc.tensor.values.movement import Dims, MeshSlice, issue_reduce, issue_transfer
from monarch_hpc.tensor.values.origins import refuse_change
from monarch_hpc.torch_internals import (
    make_wrapper,
    skipping_signs,
    tree_map,
    tree_map_only,
    without_dispatch,
    without_functions,
)

_is_inference_mode = torch.is_inference_mode_enabled
_GRAD: Any = torch.Tensor.grad  # Its descriptor.


class Tensor(torch.Tensor):
    """A tensor with one shard on each rank of a mesh, and no data here."""

    _shard: Shard

    @property
    def mesh(self) -> Any:
        return self._shard.aliases.mesh_stream.mesh

    @property
    def stream(self) -> Any:
        return self._shard.aliases.mesh_stream.stream

    @property
    def dropped(self) -> bool:
        return self._shard.aliases.is_dropped

    def drop(self) -> None:
        """Free the storage now, for this tensor and all its views."""
        aliases = self._shard.aliases
        if aliases.loans:
            raise misuse("drop", [self], {}, {id(self): ("BORROWED", aliases.no_write[1] if aliases.no_write else 0)})
        aliases.drop(call_sites.here())

    def reduce(
        self, dims: Dims, reduction: str = "sum", scatter: bool = False, mesh: Any = None, out: Tensor | None = None
    ) -> Tensor:
        """Combine the shards of the ranks that differ only in `dims`, or of all for `()`.

        Args:
            reduction: sum, avg, product, min, max, band, bor or bxor; or stack, which gathers.
            scatter: Give coordinate i only row i. With stack, that is an all-to-all.
        """
        shard = issue_reduce(self, dims, reduction, scatter, mesh, out)
        if out is None:
            return wrap(shard)
        torch.autograd.graph.increment_version(out)
        return out

    def reduce_(self, dims: Dims, reduction: str = "sum", scatter: bool = False, mesh: Any = None) -> Tensor:
        """`reduce`, in place."""
        if scatter or reduction == "stack":
            raise ValueError("scatter and stack change the shape, so they cannot work in place. Use reduce().")
        return self.reduce(dims, reduction, mesh=mesh, out=self)

    def to_mesh(self, mesh: Any, stream: Any = None) -> Tensor:
        """Return a copy on a mesh. Ranks pair by the names of dimensions, and the target's other ones broadcast."""
        return self._sent(self.mesh, mesh, stream)

    def _sent(self, senders: Any, mesh: Any, stream: Any) -> Tensor:
        return wrap(issue_transfer(self, shape_of(senders), mesh, stream))

    def slice_mesh(self, **dims: Any) -> MeshSlice:
        """Pick the ranks from which `to_mesh` sends."""
        return MeshSlice(self, dims)

    @property
    def data(self) -> torch.Tensor:
        return torch_internals.DATA.__get__(self)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if not isinstance(value, Tensor):
            raise misuse("data=", [value], {}, {id(value): ("LOCAL_TENSOR", 0)})
        refuse_change("data=", self)
        rebind(self, value._shard, like=value)

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        meta = self._shard.meta
        return torch.device("cuda", 0) if meta.spec.device == "cuda" else meta.device

    @property
    def is_cuda(self) -> bool:  # type: ignore[override]
        return self._shard.meta.spec.device == "cuda"

    is_meta = is_sparse = False

    # Models and optimizers read these all the time, and torch's own would each pass through the function mode.

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self._shard.meta.shape

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self._shard.meta.spec.dtype

    @property
    def grad(self) -> torch.Tensor | None:
        with without_functions():
            return _GRAD.__get__(self)

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        with without_functions():
            _GRAD.__set__(self, value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def __repr__(self) -> str:  # type: ignore[override]
        spec, mesh_stream = self._shard.meta.spec, self._shard.aliases.mesh_stream
        flags = ", requires_grad=True" * self.requires_grad + ", dropped" * self.dropped
        where = f"device={spec.device!r}, mesh={mesh_stream.mesh.extent}, stream={mesh_stream.stream.name!r}"
        return f"Tensor(shape={spec.size}, dtype={spec.dtype}, {where}{flags})"

    def __deepcopy__(self, memo: dict[Any, Any]) -> Tensor:
        if isinstance(self, torch.nn.Parameter):  # Torch copies only its values.
            return memo.setdefault(id(self), torch.nn.Parameter(self.data.clone(), self.requires_grad))
        if not self.is_leaf:
            raise RuntimeError("Only tensors that are leaves of the autograd graph support deepcopy. Detach it first.")
        shard, spec = self._shard, self._shard.meta.spec
        if spec.has_unknown_offset:
            return memo.setdefault(id(self), self.detach().clone().requires_grad_(self.requires_grad))
        key = (id(shard.aliases), spec.dtype, spec.conj, spec.neg)  # Copies of views share a storage too.
        with torch.no_grad():
            if key not in memo:
                memo[key] = self.as_strided([spec.storage_bytes // spec.dtype.itemsize], [1], 0).clone()
            clone = memo[key].as_strided(spec.size, spec.strides, spec.offset).detach()
        memo[id(self)] = clone = clone.clone() if spec.conj or spec.neg else clone
        clone.requires_grad_(self.requires_grad).grad = copy.deepcopy(self.grad, memo)
        vars(clone).update(copy.deepcopy({name: value for name, value in vars(self).items() if name != "_shard"}, memo))
        return clone

    def _reduce_in_message(self, protocol: Any) -> Any:
        if active.loan is None:
            raise HoldsShards(
                "A distributed tensor goes to an actor only as an argument. Fetch a shard with inspect(tensor)."
            )
        return active.loan.add(self)


def wrap(shard: Shard) -> Tensor:
    tensor = (shard.meta.make or _maker(shard.meta))()
    tensor._shard = shard
    if _is_inference_mode():
        shard.aliases.has_inference = True
    return tensor


def _maker(meta: Meta) -> Callable[[], Any]:
    size, strides, offset, dtype, _, _, conj, neg = meta.spec
    make = functools.partial(make_wrapper, Tensor, size, strides, offset, None, dtype, torch.strided, meta.device)

    def make_with_signs() -> Any:
        torch_internals.set_conj(tensor := make(), conj)
        torch_internals.set_neg(tensor, neg)
        return tensor

    meta.make = make_with_signs if conj or neg else make
    return meta.make


def is_inference(tensor: Tensor) -> bool:
    if not tensor._shard.aliases.has_inference:
        return False
    with without_functions():  # That is several times as fast.
        return tensor.is_inference()


def view(shard: Shard, base: Tensor) -> Tensor:
    """A view is an inference tensor only if its base is one."""
    if not (_is_inference_mode() or is_inference(base)):
        return wrap(shard)
    with locally(), torch.inference_mode(base.is_inference()):
        return wrap(shard)


def rebind(tensor: Tensor, shard: Shard, like: Tensor | None = None) -> None:
    """Give a tensor another shard. It becomes an inference tensor if `like`, by default itself, is one."""
    is_for_inference = is_inference(tensor if like is None else like)
    with locally(), torch.inference_mode(is_for_inference), without_dispatch(), skipping_signs():
        torch_internals.DATA.__set__(tensor, wrap(shard))
    tensor._shard = shard


def become(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Exchange two tensors, wherever they are referred to. `torch.utils.swap_tensors` refuses one that has views."""
    torch_internals.swap_tensors(tensor, other)
    tensor.__class__, other.__class__ = type(other), type(tensor)
    tensor.__dict__, other.__dict__ = other.__dict__, tensor.__dict__


def hooks_of(tensor: torch.Tensor) -> dict[str, Any]:
    """Return autograd's hooks on a tensor. After an exchange, they run only if `set_hooks` registers them again."""
    return {name: hooks for name in torch_internals.HOOKS if (hooks := getattr(tensor, name)) is not None}


def set_hooks(tensor: torch.Tensor, hooks: dict[str, Any]) -> None:
    for name, registered in hooks.items():
        setattr(tensor, name, registered)


def zeros_for(value: Any) -> Any:
    """Return what a fetch gives when there are no workers."""

    def zeros(leaf: Any) -> Any:
        return torch.zeros(leaf.shape, dtype=leaf.dtype, device="cpu") if isinstance(leaf, Tensor) else leaf

    with locally():
        return tree_map(zeros, value)


def guess_for(value: Any) -> Any:
    """Return what `item()` and its like read when there are no workers: what is known, and else zeros."""

    def guess(tensor: Tensor) -> torch.Tensor:
        known = tensor._shard.aliases.mesh_stream.engine.backend.value_of(tensor._shard.ref)
        return zeros_for(tensor) if known is None else known.clone()

    with locally():
        return tree_map_only(Tensor, guess, value)


@functools.lru_cache(1024)
def _payload(function: Any, args: Any) -> bytes:
    return Packer((function, args, {})).data


def made_by(mesh_stream: MeshStream, name: str, meta: Meta, function: Any, args: Any, *raw: Raw) -> Tensor:
    """Have each rank make a shard with a function of ours, from arguments that never change."""
    result = Shard(meta, mesh_stream)
    call = Call(name, _payload(function, args), specs=(meta.spec,), raw=raw, effect=Effect.READS)
    mesh_stream.engine.room -= sum(map(len, raw)) // 4096
    mesh_stream.engine.issue(CALL, mesh_stream, call_sites.here(3), (), [result], (), call)
    return wrap(result)
