"""What reaches for the memory of a distributed tensor, which is on the workers.

Torch would answer from the data-free wrapper, whose address is null. These answers show the same ties and overlaps
as local tensors would, and none of them is a pointer that C code could follow.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.utils import dlpack

from monarch_hpc import torch_internals
from monarch_hpc.tensor.base.patches import Changes, wrapping
from monarch_hpc.tensor.commands import Spec
from monarch_hpc.tensor.dispatch import activation
from monarch_hpc.tensor.engine.checks import check_offset, is_recorded
from monarch_hpc.tensor.engine.shards import aliases_of, shard_of, spec_of
from monarch_hpc.tensor.values.local import as_array, count_references, download, upload
from monarch_hpc.tensor.values.tensor import Tensor, wrap

_SPACING = 1 << 48  # Between the addresses of storages. It is more than any is long.


def _no_memory(name: str) -> str:
    return (
        f"{name} needs the memory of a distributed tensor, which is on the workers. Fetch a copy with inspect(tensor), "
        "or do this inside a remote() function."
    )


@functools.total_ordering
class Address:
    """The `data_ptr()` of a distributed tensor. It compares, hashes and adds as a number, but never becomes one."""

    def __init__(self, place: int) -> None:
        self._place = place

    def __hash__(self) -> int:
        return hash(self._place)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Address) and self._place == other._place

    def __lt__(self, other: Address | int) -> bool:
        return self._place < (other._place if isinstance(other, Address) else other)

    def __add__(self, count: int) -> Address:
        return Address(self._place + count)

    __radd__ = __add__

    def __sub__(self, other: Address | int) -> Address | int:
        return self._place - other._place if isinstance(other, Address) else self + -other

    def __mod__(self, alignment: int) -> int:
        return self._place % alignment

    def __index__(self) -> NoReturn:
        raise TypeError(_no_memory("Using data_ptr() as a number"))

    _as_parameter_ = property(__index__)  # What ctypes asks for.

    def __repr__(self) -> str:
        return "<data_ptr() of a distributed tensor: storage {}, byte {}>".format(*divmod(self._place, _SPACING))


def view_of_bytes(flat: Any, dtype: torch.dtype, offset: int, size: Sequence[int], strides: Sequence[int]) -> Any:
    return flat[: len(flat) - len(flat) % dtype.itemsize].view(dtype).as_strided(size, strides, offset)


def with_signs(tensor: torch.Tensor, spec: Spec) -> torch.Tensor:
    """Return a view that is lazily conjugated or negated, if the spec is. Doing so again undoes it."""
    tensor = tensor.conj() if spec.conj else tensor
    return torch_internals.neg_view(tensor) if spec.neg else tensor


def local_bytes(storage: Any) -> torch.Tensor:
    with activation.no_mesh.activate():
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage.untyped())


class Storage:
    """The storage of a distributed tensor. It is no `torch.UntypedStorage`, so C code refuses it."""

    def __init__(self, tensor: Tensor, dtype: torch.dtype) -> None:
        self._tensor: Any = tensor.detach()
        self.dtype, self.device, self.is_cuda = dtype, tensor.device, tensor.is_cuda

    def _elements(self) -> Any:
        tensor = with_signs(self._tensor.data, spec_of(self._tensor))
        flat = tensor.as_strided([self.nbytes() // tensor.itemsize], [1], 0).view(torch.uint8)
        return view_of_bytes(flat, self.dtype, 0, [len(self)], [1])

    def nbytes(self) -> int:
        return spec_of(self._tensor).storage_bytes

    def element_size(self) -> int:
        return self.dtype.itemsize

    def size(self) -> int:
        return self.nbytes() // self.dtype.itemsize

    __len__ = size

    def data_ptr(self) -> Address | int:
        aliases = aliases_of(self._tensor)
        return Address(aliases.storage * _SPACING) if self.nbytes() or aliases.is_fixed else 0

    def untyped(self) -> Storage:
        return _storage_of(self._tensor, torch.uint8)

    _untyped_storage = property(untyped)  # Torch rebuilds a pickled tensor from this.

    def is_shared(self) -> bool:
        return self.is_cuda

    def tolist(self) -> list[Any]:
        return self._elements().tolist()

    def __iter__(self) -> NoReturn:
        raise RuntimeError(_no_memory("Iterating over a storage, or making a tensor of it other than with set_(),"))

    def __getitem__(self, index: int) -> Any:
        if isinstance(index, slice):
            raise TypeError(_no_memory("A slice of a storage"))
        return self._elements()[index].item()

    def __setitem__(self, index: int | slice, value: Any) -> None:
        self._elements()[index] = value

    def fill_(self, value: Any) -> Storage:
        self[:] = value
        return self

    def copy_(self, source: Any, non_blocking: bool = False) -> Storage:
        if source.nbytes() != self.nbytes():
            raise RuntimeError(f"size does not match, self was {self.nbytes()} bytes but src was {source.nbytes()}")
        self.untyped()._elements().copy_(_bytes_in(source))
        return self

    def clone(self) -> Storage:
        return _storage_of(self._elements().clone(), self.dtype)

    def resize_(self, size: int) -> Storage:
        if size != len(self):
            raise RuntimeError(
                "resize_() cannot change the storage of a distributed tensor. Free it with tensor.drop(), or do this "
                "inside a remote() function."
            )
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(_no_memory("Saving or copying a storage"))

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_no_memory(f"storage.{name}"))

    def __repr__(self) -> str:
        return f"<storage of a distributed tensor: {self.nbytes()} bytes on {self.device}>"


def _storage_of(tensor: Tensor, dtype: torch.dtype) -> Storage:
    check_offset(tensor, "untyped_storage()")
    key = (aliases_of(tensor), spec_of(tensor).storage_bytes, dtype)
    return tensor.mesh.client.storages.setdefault(key, Storage(tensor, dtype))


def _bytes_in(storage: Any) -> torch.Tensor:
    return storage.untyped()._elements() if isinstance(storage, Storage) else local_bytes(storage)


def upload_storage(storage: Any, device_of: Callable[[Any], Any]) -> Storage:
    untyped = torch_internals.untyped(storage)
    flat: Any = upload(local_bytes(untyped)).to(device_of(untyped))
    return _storage_of(flat, getattr(storage, "dtype", torch.uint8))


def _data_ptr(tensor: Tensor) -> Address | int:
    check_offset(tensor, "data_ptr()")
    shard, spec = shard_of(tensor), spec_of(tensor)
    return 0 if 0 in spec.size else Address(shard.aliases.storage * _SPACING + spec.offset * spec.dtype.itemsize)


def _is_set_to(self: Tensor, tensor: torch.Tensor) -> bool:
    if not isinstance(tensor, Tensor) or aliases_of(self).storage != aliases_of(tensor).storage:
        return False
    one, other = spec_of(self), spec_of(tensor)
    check_offset(self, "is_set_to()")
    return one[:3] == other[:3] and not (one.conj or one.neg or other.conj or other.neg)  # Torch compares copies then.


def _storage_offset(self: Tensor) -> int:
    check_offset(self, "storage_offset()")
    return spec_of(self).offset


def _signing(set_signs: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    """Unpickling sets a tensor's lazy conjugation, of which the workers must hear."""

    def set_on_ranks(tensor: Any, signs: dict[str, bool]) -> None:
        if type(tensor) is not Tensor:
            return set_signs(tensor, signs)
        spec = spec_of(tensor)._replace(conj=signs.get("conj", False), neg=signs.get("neg", False))
        tensor.data = with_signs(tensor.detach(), spec)

    return set_on_ranks


def _set_(self: Tensor, source: Any = None, storage_offset: int = 0, size: Any = None, stride: Any = None) -> Tensor:
    if type(source) is Tensor and source.dtype is not self.dtype:
        raise RuntimeError(f"Could not set tensor of type {source.dtype} to a tensor of type {self.dtype}")
    if source is not None and not isinstance(source, Tensor | Storage):
        raise TypeError(
            "set_() cannot make a distributed tensor share the memory of the script. Use copy_(), or do this inside "
            "`with no_mesh.activate():`."
        )
    if isinstance(source, Tensor) and is_recorded(source):
        raise RuntimeError(
            "set_() has no gradient, and would break the views of a distributed tensor. detach() the source."
        )
    if isinstance(source, Tensor) and size is not None:
        source, storage_offset = source.untyped_storage(), storage_offset + int(source.storage_offset())
    if not isinstance(source, Storage):
        return torch.ops.aten.set_(self) if source is None else torch.ops.aten.set_.source_Tensor(self, source)
    size = [source.nbytes() // self.itemsize] if size is None else size
    with activation.no_mesh.activate():
        stride = stride or torch.empty(size, device="meta").stride()
    with torch.no_grad():
        return _set_(self, view_of_bytes(_bytes_in(source), self.dtype, storage_offset, size, stride))


def _mapping(name: str) -> Callable[..., Any]:
    """These call a Python function for each element, which may have side effects. So it runs here, on copies."""

    def method(self: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        def fetched(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if value.is_cuda:
                raise TypeError(f"{name} is only implemented on CPU tensors")
            return download(value, f"{name}()").requires_grad_(value.requires_grad)

        with activation.no_mesh.activate():
            result = getattr(fetched(self), name)(*map(fetched, args), **{k: fetched(v) for k, v in kwargs.items()})
            result = result.detach()
        if isinstance(self, Tensor):
            self.data.copy_(result)
        return self

    return method


def _pin_memory(self: Tensor, device: Any = None) -> torch.Tensor:
    """Pinning changes only the speed of copies, so the workers do without."""
    if self.is_cuda:
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    pinned: Any = self if self.is_pinned() else self.clone()
    aliases_of(pinned).is_pinned = True
    return pinned


def _copy(self: Tensor) -> Tensor:
    clone: Any = wrap(shard_of(self)).requires_grad_(self.requires_grad)
    vars(clone).update({**vars(self), **vars(clone)})
    return clone


def _refusing(name: str, kind: type[Exception] = RuntimeError) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise kind(_no_memory(name))

    return refuse


_METHODS: dict[str, Callable[..., Any]] = {
    "data_ptr": _data_ptr,
    "const_data_ptr": _data_ptr,
    "untyped_storage": lambda self: _storage_of(self, torch.uint8),
    "storage": lambda self: _storage_of(self, self.dtype),
    "is_set_to": _is_set_to,
    "storage_offset": _storage_offset,
    "set_": _set_,
    "pin_memory": _pin_memory,
    "is_pinned": lambda self, device=None: aliases_of(self).is_pinned,
    "is_shared": lambda self: self.is_cuda,
    "record_stream": lambda self, stream: None,  # No work of the engine is on the script's CUDA streams.
    "share_memory_": lambda self: self if self.is_cuda else _refusing("share_memory_()")(),
    "storage_type": _refusing("storage_type()"),
    "__dlpack__": _refusing("__dlpack__()"),
    **{name: _mapping(name) for name in ("apply_", "map_", "map2_")},
}
_METHODS = {name: method for name, method in _METHODS.items() if hasattr(torch.Tensor, name)}
_REPLACED = {getattr(torch.Tensor, name): method for name, method in _METHODS.items()}
_REPLACED |= {torch.Tensor.tolist: lambda self: self.tolist(), torch.Tensor.numpy: as_array}


def _rewrite(function: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """Cover the calls that pass by the methods of `Tensor`, such as `torch.Tensor.data_ptr(tensor)`."""
    if function in _REPLACED and Tensor in map(type, args if function.__name__.startswith("map") else args[:1]):
        function = _REPLACED[function]
    return function, args, kwargs


def _lifting(frombuffer: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Do what `torch.from_numpy` does with the memory that it is given."""

    def lifted(buffer: Any, *, requires_grad: bool = False, **options: Any) -> torch.Tensor:
        tensor = torch.ops.aten.lift_fresh.default(frombuffer(buffer, **options))
        if type(buffer) in (bytes, bytearray):
            count_references(tensor, buffer)
        return tensor.requires_grad_(requires_grad)

    return lifted


def _guarding(export: Callable[..., Any]) -> Callable[..., Any]:
    return lambda data, **options: (_refusing("to_dlpack()") if isinstance(data, Tensor) else export)(data, **options)


_NO_INTERFACE = property(_refusing("__cuda_array_interface__", AttributeError))
CHANGES = Changes(
    methods={**_METHODS, "__copy__": _copy, "__cuda_array_interface__": _NO_INTERFACE},
    rewrite=_rewrite,
    rewritten=_REPLACED,
    while_active=[wrapping(*torch_internals.SET_SIGNS, _signing), wrapping(torch, "frombuffer", _lifting)],
    while_running=[wrapping(module, "to_dlpack", _guarding) for module in (torch, dlpack)],
)
