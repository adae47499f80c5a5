"""How a tensor is pickled: as its own elements, on the CPU, with its gradient. And short ways for messages."""

from __future__ import annotations

import functools
import pickle
import sys
from collections.abc import Callable
from typing import Any

from monarch_hpc import config
from monarch_hpc.runtime.sockets.memory import EVERYTHING, memory_at

_SMALL_TENSOR, _TINY_TENSOR = 1 << 14, 1 << 11


def check_size(size: int) -> None:
    if size > (limit := config.current["codec_max_frame_length"]):
        raise ValueError(
            f"A message of {size:,} bytes is over the limit of {limit:,}. "
            "Send it in parts, or raise the setting codec_max_frame_length."
        )


def reduce_tensor(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    if is_plain and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested):
        made = _reduce_plain(torch, tensor)
    else:
        made = getattr(tensor, "_reduce_in_message", tensor.__reduce_ex__)(5)  # A distributed one goes as shards.
    if (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not None:
        return _with_grad, (made[0], made[1], tensor.grad), *made[2:]
    return made


def _with_grad(make: Any, args: tuple[Any, ...], grad: Any) -> Any:
    tensor = make(*args)
    if tensor.dtype != grad.dtype:  # Torch allows this only where it was asked for.
        tensor.grad_dtype = grad.dtype
    tensor.grad = grad
    return tensor


def _reduce_plain(torch: Any, tensor: Any) -> tuple[Any, ...]:
    """Its dimensions keep their order in memory."""
    check_size(size := tensor.nbytes)
    dense, strides = tensor, None
    has_memory = tensor.is_cpu and tensor.data_ptr()  # Autograd makes tensors of zeros that have none.
    if not (has_memory and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg():
        with torch._C._DisableTorchDispatch():
            dense = torch.empty_like(tensor, device="cpu", requires_grad=False).copy_(tensor.detach())
        strides = dense.stride()
    address = dense.data_ptr()
    small = size < _SMALL_TENSOR
    data = (
        bytes(EVERYTHING[address : address + size]) if small else pickle.PickleBuffer(memory_at(address, size, dense))
    )
    made = rebuild, (data, _name_of(tensor.dtype), tuple(tensor.shape), strides, tensor.requires_grad)
    return (*made, attributes, None, None, _set_attributes) if (attributes := vars(tensor)) else made


@functools.cache
def _name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def rebuild(data: Any, dtype: str, shape: tuple[int, ...], strides: Any, requires_grad: bool) -> Any:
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
    address = tensor.data_ptr()
    EVERYTHING[address : address + len(data)] = data
    return tensor


def _reduce_dense(tensor: Any) -> Any:
    """The pickle must be copied while its pickler lives, which keeps the tensor alive."""
    try:
        size, address, shape, name = tensor.nbytes, tensor.data_ptr(), tensor.shape, _real_name_of(tensor.dtype)
    except RuntimeError:  # It is sparse or nested, or has no storage.
        return None
    if not (name and address and tensor.is_cpu and tensor.is_contiguous()):
        return None
    if tensor.requires_grad or tensor.is_neg() or tensor.grad is not None or tensor.__dict__:
        return None
    data = EVERYTHING[address : address + size]
    return tensor_of, (data.tobytes() if size < _TINY_TENSOR else pickle.PickleBuffer(data), name, tuple(shape))


@functools.cache
def _real_name_of(dtype: Any) -> str:
    """Return nothing for a type whose tensors may be conjugated or quantized."""
    return "" if dtype.is_complex or (name := _name_of(dtype)).startswith("q") else name


def tensor_of(data: Any, dtype: str, shape: tuple[int, ...]) -> Any:
    """Memory that cannot be written is only lent."""
    count_modes, new_empty = _makers(dtype)
    if type(data) is memoryview and not data.readonly:
        return rebuild(data, dtype, shape, None, False)
    if count_modes():
        return rebuild(bytes(data), dtype, shape, None, False)
    address = (tensor := new_empty(shape)).data_ptr()
    EVERYTHING[address : address + len(data)] = data
    return tensor


@functools.cache
def _makers(dtype: str) -> tuple[Callable[[], int], Callable[..., Any]]:
    with _torch_and_options(dtype)[0].inference_mode(False):
        example = rebuild(b"", dtype, (0,), None, False)
    return sys.modules["torch"]._C._len_torch_dispatch_stack, example.new_empty


def _reduce_array(array: Any) -> Any:
    dtype = array.dtype
    if dtype.isbuiltin != 1 or dtype.kind not in "biufc" or not (array.flags.c_contiguous and array.size):
        return None
    return array_on, (pickle.PickleBuffer(array), dtype.char, array.shape)


def array_on(data: Any, dtype: str, shape: tuple[int, ...]) -> Any:
    import numpy

    return numpy.frombuffer(data, dtype).reshape(shape)


@functools.lru_cache(1024)
def short_way(kind: type) -> Callable[[Any], Any] | None:
    """Return a quick reducer for a message, which itself returns None where the usual way is needed."""
    if kind is getattr(sys.modules.get("torch"), "Tensor", None):
        return _reduce_dense
    return _reduce_array if kind is getattr(sys.modules.get("numpy"), "ndarray", None) else None
