"""The tensors that any Python value holds, and how they move between the script and the ranks with their sharing."""

from __future__ import annotations

import copy
import gc
import logging
from collections.abc import Callable, Iterable
from types import FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any, TypeVar

import torch

from monarch_hpc.tensor.commands import Spec
from monarch_hpc.tensor.dispatch.activation import no_mesh
from monarch_hpc.tensor.engine.shards import aliases_of, spec_of
from monarch_hpc.tensor.rewrites.storages import local_bytes, view_of_bytes, with_signs
from monarch_hpc.tensor.values.local import download, upload
from monarch_hpc.tensor.values.tensor import Tensor, become
from monarch_hpc.torch_internals import IS_PARAMETER

T = TypeVar("T")
_ALIGNMENT = 64
_SHARED_BY_ALL = (type, ModuleType, FrameType, GeneratorType, logging.Logger)


def is_local(value: Any) -> bool:
    """Say whether this is an ordinary tensor that has data."""
    return isinstance(value, torch.Tensor) and not isinstance(value, Tensor) and not value.is_meta


def is_distributed(value: Any) -> bool:
    return type(value) is Tensor


def _parts(value: Any, in_functions: bool) -> Iterable[Any]:
    kind = type(value)
    if kind is FunctionType:
        used = map(value.__globals__.get, value.__code__.co_names)
        return [value.__closure__, value.__defaults__, *filter(torch.is_tensor, used)] if in_functions else ()
    if issubclass(kind, type) and in_functions:
        return [part for base in value.__mro__ for part in vars(base).values() if type(part) is FunctionType]
    return () if issubclass(kind, (torch.Tensor, *_SHARED_BY_ALL)) else gc.get_referents(value)


def _reachable(root: Any, in_functions: bool = False) -> list[Any]:
    """The garbage collector knows what refers to what, and does not track values that hold no tensor."""
    found, seen = [root], {id(root)}
    for value in found:
        for part in filter(gc.is_tracked, _parts(value, in_functions)):
            if id(part) not in seen:
                seen.add(id(part))
                found.append(part)
    return found


def tensors_in(value: Any, in_functions: bool = False) -> list[torch.Tensor]:
    """With `in_functions`, also find those that its functions and methods have as globals or in closures."""
    return [part for part in _reachable(value, in_functions) if issubclass(type(part), torch.Tensor)]


def with_replaced(value: T, is_chosen: Callable[[Any], bool], replace: Callable[[Any], torch.Tensor]) -> T:
    """Return a value with other tensors for some that it holds. Only the objects that lead to those are copied."""
    objects = _reachable(value)
    leading = [one for one in objects if issubclass(type(one), torch.Tensor) and is_chosen(one)]
    if not leading:
        return value
    memo: dict[int, Any] = {}
    holders: dict[int, list[Any]] = {}
    for holder in objects:
        for part in _parts(holder, False):
            memo[id(part)] = part
            holders.setdefault(id(part), []).append(holder)
    replaced = {id(tensor): replace(tensor) for tensor in leading}
    for part in leading:
        memo.pop(id(part), None)
        leading += holders.pop(id(part), ())
    return copy.deepcopy(value, memo | replaced)


def _with_attributes(clone: torch.Tensor, tensor: torch.Tensor) -> Any:
    """Give a copy all that a tensor has beside its elements."""
    if isinstance(tensor, torch.nn.Parameter):
        clone = torch.nn.Parameter(clone, tensor.requires_grad)
    elif isinstance(tensor, torch.nn.Buffer):
        clone = torch.nn.Buffer(clone)
    vars(clone).update({name: value for name, value in vars(tensor).items() if name not in ("_shard", IS_PARAMETER)})
    return clone.requires_grad_(tensor.requires_grad)


def _check_can_travel(tensor: torch.Tensor) -> None:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
        kind = type(tensor).__name__ if tensor.layout is torch.strided else tensor.layout
        raise NotImplementedError(
            f"A {kind} tensor cannot go to the mesh, for a distributed tensor is plain and dense. Read it inside "
            "`with no_mesh.activate():` and convert it, or read it in a remote() function."
        )
    if tensor.grad_fn:
        raise RuntimeError(
            "Gradients cannot flow from the mesh back to the local tensors that this one was computed from. Detach it, "
            "or make those under the mesh."
        )


class Uploads:
    """Copies some local tensors to the active mesh. Copies of tensors that share a storage do so too.

    Args:
        device_of: Where the copy of a storage goes.
    """

    def __init__(self, tensors: Iterable[torch.Tensor], device_of: Callable[[Any], Any] = lambda one: one.device):
        self._device_of = device_of
        self._extents: dict[Any, list[tuple[int, int]]] = {}
        self._flat: dict[Any, tuple[int, torch.Tensor]] = {}
        for tensor in filter(is_local, tensors):
            _check_can_travel(tensor)
            self._extents.setdefault(tensor.untyped_storage(), []).append(Spec.of(tensor).extent())

    def __call__(self, tensor: torch.Tensor) -> Tensor:
        storage, spec = tensor.untyped_storage(), Spec.of(tensor)
        extents = self._extents[storage]
        if not tensor.numel() or (len(extents) == 1 and tensor.is_contiguous()):
            return _with_attributes(upload(tensor).to(self._device_of(storage)), tensor)
        if storage not in self._flat:  # The rest of the storage stays here, for it may be a whole dataset.
            start = min(extents)[0] // _ALIGNMENT * _ALIGNMENT
            with no_mesh.activate():
                used = local_bytes(storage)[start : max(stop for _, stop in extents)]
            self._flat[storage] = start, upload(used).to(self._device_of(storage))
        start, flat = self._flat[storage]
        clone = view_of_bytes(flat, spec.dtype, spec.offset - start // tensor.itemsize, spec.size, spec.strides)
        return _with_attributes(with_signs(clone, spec).detach(), tensor)


def uploaded(value: T) -> T:
    """Return a value whose local tensors are on the active mesh. The original stays as it is."""
    return with_replaced(value, is_local, Uploads(tensors_in(value)))


def move_to_mesh(value: T, *device_of: Callable[[Any], Any]) -> T:
    """Turn the local tensors of a value that nobody else holds into distributed ones, in place."""
    tensors = list(filter(is_local, tensors_in(value)))
    send = Uploads(tensors, *device_of)
    for tensor in tensors:
        become(tensor, send(tensor))
    return value


class Downloads:
    """Copies distributed tensors on which the ranks agree to the script's CPU, each once, with their sharing."""

    def __init__(self, reader: str) -> None:
        self._reader = reader
        self._flat: dict[Any, torch.Tensor] = {}
        self._copies: dict[Any, torch.Tensor] = {}

    def __call__(self, tensor: Tensor) -> torch.Tensor:
        """Only its own elements travel, so the ranks may differ in the rest of its storage."""
        aliases, spec = key = aliases_of(tensor), spec_of(tensor)
        with no_mesh.activate():
            if spec.has_unknown_offset:
                return _with_attributes(download(tensor, self._reader), tensor)
            if key not in self._copies:
                flat = self._flat.setdefault(aliases, torch.empty(0, dtype=torch.uint8, device="cpu"))
                if (known := len(flat)) < spec.storage_bytes:
                    flat.resize_(spec.storage_bytes)[known:].zero_()
                copied = spec.over(flat.new_empty(0, dtype=spec.dtype).set_(flat.untyped_storage()))
                distinct = (..., *(slice(None if stride else 1) for stride in spec.strides))
                copied[distinct].copy_(download(tensor, self._reader)[distinct])
                self._copies[key] = copied
            return _with_attributes(self._copies[key].detach(), tensor)
