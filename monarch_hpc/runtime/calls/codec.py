"""Values to bytes and back. Nothing else unpickles, and only bytes from a peer that holds the key get here."""

from __future__ import annotations

import ctypes
import functools
import io
import marshal
import pickle
import sys
from types import CodeType
from typing import Any

import cloudpickle

from monarch_hpc import config
from monarch_hpc.runtime.calls.node import NODE
from monarch_hpc.runtime.sockets import bulk

Body = bytes | bulk.Cargo
NONE = pickle.dumps(None, 5)

_ATOMS = frozenset({int, float, str, bytes, bool, type(None)})
_SMALL_TENSOR = 1 << 14
_IN_BAND = 1 << 18  # Buffers past this total travel in shared memory.
_LONGEST_PICKLE = (4 << 30) - (1 << 20)
_pool = bulk.Pool(NODE.later)
_memory_from = (ctypes.c_char * sys.maxsize).from_address  # Copies to and from this need no foreign call.


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is CodeType:  # cloudpickle drops the file name, which tracebacks and pdb need.
            return marshal.loads, (marshal.dumps(value),)
        if value is _rebuild_tensor:
            return NotImplemented
        torch = sys.modules.get("torch")
        if torch and type(value) is getattr(torch, "Tensor", None) and _is_plain(torch, value):
            return _reduce_tensor(torch, value)
        return super().reducer_override(value)


def _is_plain(torch: Any, tensor: Any) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)


def _reduce_tensor(torch: Any, tensor: Any) -> tuple[Any, ...]:
    """A tensor travels as its own elements, on the CPU, with its dimensions in the same order in memory."""
    _check_size(size := tensor.nbytes)
    dense, strides = tensor, None
    if not (tensor.is_cpu and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg():
        with torch._C._DisableTorchDispatch():
            dense = torch.empty_like(tensor, device="cpu", requires_grad=False).copy_(tensor.detach())
        strides = dense.stride()
    address = dense.data_ptr()
    small = size < _SMALL_TENSOR
    data = _memory_from(address)[:size] if small else pickle.PickleBuffer(bulk.memory_at(address, size, dense))
    made = _rebuild_tensor, (data, _name_of(tensor.dtype), tuple(tensor.shape), strides, tensor.requires_grad)
    return (*made, attributes, None, None, _set_attributes) if (attributes := vars(tensor)) else made


@functools.cache
def _name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def _rebuild_tensor(data: Any, dtype: str, shape: tuple[int, ...], strides: Any, requires_grad: bool) -> Any:
    torch, options = _torch_and_options(dtype)
    if torch._C._len_torch_dispatch_stack():  # Such as an active mesh. The guard is slow, so it is used only then.
        with torch._C._DisableTorchDispatch():
            tensor = _filled(torch, options, data, shape, strides)
    else:
        tensor = _filled(torch, options, data, shape, strides)
    return tensor.requires_grad_() if requires_grad else tensor


@functools.cache
def _torch_and_options(dtype: str) -> tuple[Any, dict[str, Any]]:
    import torch

    return torch, {"dtype": getattr(torch, dtype), "device": torch.device("cpu")}


def _filled(torch: Any, options: dict[str, Any], data: Any, shape: tuple[int, ...], strides: Any) -> Any:
    if isinstance(data, memoryview):
        storage = torch.frombuffer(data, dtype=torch.uint8).untyped_storage()
        return torch.empty(0, **options).set_(storage, 0, shape, strides or ())
    tensor = torch.empty_strided(shape, strides, **options) if strides else torch.empty(size=shape, **options)
    _memory_from(tensor.data_ptr()).raw = data
    return tensor


def dumps(value: Any) -> Body:
    """Take a snapshot of a value, for a message's body."""
    if type(value) in _ATOMS:
        return _checked(pickle.dumps(value, 5))
    file, buffers, total = io.BytesIO(), [], 0

    def stays_in_band(buffer: pickle.PickleBuffer) -> bool:
        nonlocal total
        total += (size := buffer.raw().nbytes)
        if total <= _IN_BAND or not size:
            return True
        buffers.append(buffer)
        return False

    _Pickler(file, 5, stays_in_band).dump(value)
    body = _checked(file.getvalue())
    if not buffers:
        return body
    _check_size(len(body) + total)
    return bulk.Cargo.pack(body, buffers, _pool)


def dump_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Body:
    if not kwargs and _ATOMS.issuperset(map(type, args)):
        return _checked(pickle.dumps((args, kwargs), 5))
    return dumps((args, kwargs))


def dumps_in_band(value: Any) -> bytes:
    """Like `dumps`, for a value that is a part of a header."""
    file = io.BytesIO()
    _Pickler(file, 5).dump(value)
    return _checked(file.getvalue())


def _checked(body: bytes) -> bytes:
    if len(body) > _LONGEST_PICKLE:
        raise ValueError("A message can hold 4 GiB outside its tensors and arrays. Send it as those, or in parts.")
    if len(body) > config.current["codec_max_frame_length"]:
        _check_size(len(body))
    return body


def _check_size(size: int) -> None:
    if size > (limit := config.current["codec_max_frame_length"]):
        raise ValueError(
            f"A message of {size:,} bytes is over the limit of {limit:,}. "
            "Send it in parts, or raise the setting codec_max_frame_length."
        )


def loads(body: Body) -> Any:
    if isinstance(body, bytes):
        return pickle.loads(body)
    return pickle.loads(body.manifest.pickle, buffers=body.buffers())
