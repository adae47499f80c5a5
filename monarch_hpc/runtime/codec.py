"""Values to bytes and back. Nothing else unpickles, and only bytes from a peer that holds the key get here."""

from __future__ import annotations

import ctypes
import io
import marshal
import pickle
import sys
from types import CodeType
from typing import Any

import cloudpickle

from monarch_hpc import config

_ATOMS = frozenset({int, float, str, bytes, bool, type(None)})
NONE = pickle.dumps(None, 5)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is CodeType:  # cloudpickle drops the file name, which tracebacks and pdb need.
            return marshal.loads, (marshal.dumps(value),)
        torch = sys.modules.get("torch")
        if torch and type(value) is torch.Tensor and _is_plain(torch, value):
            return _reduce_tensor(torch, value)
        return super().reducer_override(value)


def _is_plain(torch: Any, tensor: Any) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)


def _reduce_tensor(torch: Any, tensor: Any) -> tuple[Any, ...]:
    """A tensor travels as its own elements, on the CPU, with its dimensions in the same order in memory."""
    with torch._C._DisableTorchDispatch():
        dense, strides = tensor, None
        if not (tensor.is_cpu and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg():
            dense = torch.empty_like(tensor, device="cpu", requires_grad=False).copy_(tensor.detach())
            strides = dense.stride()
    data = ctypes.string_at(dense.data_ptr(), dense.nbytes)
    facts = (str(tensor.dtype)[6:], tuple(tensor.shape), strides, tensor.requires_grad)
    return _rebuild_tensor, (data, *facts), vars(tensor) or None


def _rebuild_tensor(data: bytes, dtype: str, shape: tuple[int, ...], strides: Any, requires_grad: bool) -> Any:
    import torch

    with torch._C._DisableTorchDispatch():
        options = {"dtype": getattr(torch, dtype), "device": "cpu", "requires_grad": requires_grad}
        tensor = torch.empty(shape, **options) if strides is None else torch.empty_strided(shape, strides, **options)
    ctypes.memmove(tensor.data_ptr(), data, len(data))
    return tensor


def dumps(value: Any) -> bytes:
    if type(value) in _ATOMS:
        return _within_limit(pickle.dumps(value, 5))
    file = io.BytesIO()
    _Pickler(file, 5).dump(value)
    return _within_limit(file.getvalue())


def dump_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
    if not kwargs and _ATOMS.issuperset(map(type, args)):
        return _within_limit(pickle.dumps((args, kwargs), 5))
    return dumps((args, kwargs))


def _within_limit(body: bytes) -> bytes:
    if len(body) > (limit := config.current["codec_max_frame_length"]):
        raise ValueError(
            f"A message of {len(body):,} bytes is over the limit of {limit:,}. "
            "Send it in parts, or raise the setting codec_max_frame_length."
        )
    return body


loads = pickle.loads
