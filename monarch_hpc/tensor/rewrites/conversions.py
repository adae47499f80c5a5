"""A distributed tensor as a number, a list, an array or a text. Each waits, and needs the ranks to agree."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from monarch_hpc import torch_internals
from monarch_hpc.tensor.base.active import active, locally
from monarch_hpc.tensor.base.patches import Changes
from monarch_hpc.tensor.dispatch.dispatch import dispatch
from monarch_hpc.tensor.values import local
from monarch_hpc.tensor.values.tensor import Tensor


def _tolist(tensor: Tensor) -> Any:
    if not tensor.dim():
        return tensor.item()
    with locally():
        return local.download(tensor, "tolist()").tolist()


def _as_array(tensor: Tensor, dtype: Any = None, copy: bool | None = None) -> Any:
    array = local.as_array(tensor)
    return array if dtype is None and not copy else array.astype(dtype or array.dtype, copy=bool(copy))


def _format(tensor: Tensor, format_spec: str) -> str:
    is_parameter = isinstance(tensor, torch.nn.Parameter)  # Torch never formats one as a number.
    if not (tensor.dim() or is_parameter) and format_spec:
        return format(tensor.item(), format_spec)
    if not (tensor.dim() or active.block or tensor.dropped) and tensor.mesh.client.has_workers:
        with contextlib.suppress(local.Disagreement):
            if not is_parameter:
                return format(tensor.item())
            with locally():
                return format(torch.nn.Parameter(local.download(tensor, "format()"), tensor.requires_grad), format_spec)
    return object.__format__(tensor, format_spec)


def _as_number(kind: type, method: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    """`torch.tensor([loss, ...])` reads each tensor with dispatch turned off."""

    def convert(tensor: Tensor) -> Any:
        if not torch_internals.skips_subclasses() or tensor.numel() != 1:
            return method(tensor)
        with locally():
            return kind(dispatch(None, torch_internals.item, (Tensor,), (tensor,)))

    return convert


def _no_subclass(tensor: Tensor, kind: type) -> Any:
    if kind not in (Tensor, torch.Tensor):
        raise TypeError(f"A distributed tensor cannot become a {kind.__name__}. Do this inside a remote() function.")
    return tensor.view_as(tensor)


_NUMBERS = {"__float__": float, "__int__": int, "__index__": int, "__bool__": bool, "__complex__": complex}
CHANGES = Changes(
    methods={
        **{name: _as_number(kind, getattr(torch.Tensor, name)) for name, kind in _NUMBERS.items()},
        "tolist": _tolist,
        "numpy": local.as_array,
        "__array__": _as_array,
        "__format__": _format,
        "as_subclass": _no_subclass,
    }
)
