"""Run one op or remote function on random inputs, in this process, and time it."""

from __future__ import annotations

import contextlib
import functools
import pkgutil
import time
from collections.abc import Callable
from typing import Any

import torch

from monarch_hpc.simulator.messages import CallFunction, RemoteFunction, TensorRef
from monarch_hpc.simulator.stored_names import for_loading
from monarch_hpc.tensor.commands import Spec, op_named
from monarch_hpc.tensor.payload import unpack
from monarch_hpc.torch_internals import OP_TYPES, tree_map_only


def random_tensor(ref: TensorRef) -> torch.Tensor:
    """Whole numbers are zeros, for they are often indices. The others are positive, and not tiny."""
    spec = ref.spec
    if spec.device == "cuda" and not torch.cuda.is_available():
        raise RuntimeError(f"Timing an op on {ref} needs a GPU, and this process has none.")
    span = 1 + sum((size - 1) * stride for size, stride in zip(spec.size, spec.strides, strict=True) if size)
    storage = torch.zeros(span, dtype=spec.dtype, device=spec.device)
    if spec.dtype.is_floating_point:
        storage.copy_(torch.empty(span, device=spec.device).uniform_(0.1, 1, generator=_generator(spec.device)))
    return spec._replace(offset=0).over(storage)


@functools.cache
def _generator(device: str) -> torch.Generator:
    return torch.Generator(device)


def ref_to(tensor: torch.Tensor) -> TensorRef:
    device = "cpu" if tensor.is_meta else tensor.device.type
    return TensorRef(Spec(tuple(tensor.shape), tensor.stride(), 0, tensor.dtype, device, tensor.nbytes))


def _callable(function: Any) -> Callable[..., Any]:
    if callable(function):
        return function
    with contextlib.suppress(AttributeError):
        if isinstance(op := op_named(function), OP_TYPES):
            return op
    return pkgutil.resolve_name(function)


def bind(work: CallFunction, groups: list[Any]) -> Callable[[], Any]:
    """Return the work with new inputs, ready to run."""
    args, kwargs = tree_map_only(TensorRef, random_tensor, (work.args, work.kwargs))
    if not isinstance(work.function, RemoteFunction):
        return functools.partial(_callable(work.function), *args, **kwargs)
    function, args, kwargs = unpack(for_loading(work.function.payload), args, groups)
    return functools.partial(function, *args, *work.function.raw, **kwargs)


def timed(run: Callable[[], Any]) -> tuple[Any, int]:
    """Return the result and the nanoseconds."""
    synchronize = torch.cuda.synchronize if torch.cuda.is_initialized() else int
    synchronize()
    start = time.perf_counter_ns()
    result = run()
    synchronize()
    return result, time.perf_counter_ns() - start
