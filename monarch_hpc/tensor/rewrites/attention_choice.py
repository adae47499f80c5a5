"""Which kernel the workers' GPUs have for a call of attention. Torch itself says, on the workers."""

from __future__ import annotations

import contextlib
import math
from typing import Any, NamedTuple

import torch
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from monarch_hpc import torch_internals
from monarch_hpc.extension.futures import wait
from monarch_hpc.tensor.base.active import setting
from monarch_hpc.tensor.commands import Call, Spec
from monarch_hpc.tensor.engine.shards import MeshStream, aliases_of, spec_of
from monarch_hpc.tensor.payload import Packer
from monarch_hpc.tensor.worker import shared
from monarch_hpc.torch_internals import TorchDispatchMode

FLASH, EFFICIENT = SDPBackend.FLASH_ATTENTION.value, SDPBackend.EFFICIENT_ATTENTION.value
MATH, CUDNN = SDPBackend.MATH.value, SDPBackend.CUDNN_ATTENTION.value
_SWITCHES = {  # In torch's first order of priority.
    FLASH: cuda.flash_sdp_enabled,
    EFFICIENT: cuda.mem_efficient_sdp_enabled,
    MATH: cuda.math_sdp_enabled,
    CUDNN: cuda.cudnn_sdp_enabled,
}


class KernelChoice(NamedTuple):
    kernel: int | None
    masked: float = -math.inf  # What False in a mask becomes. For cuDNN, that depends on the version of torch.


class KernelQuery(NamedTuple):
    inputs: tuple[tuple[Any, bool], ...]  # Of the query, key, value and any mask: a `Spec`, and `requires_grad`.
    dropout_p: float
    is_causal: bool
    enable_gqa: bool
    allowed: tuple[int, ...]
    is_ordered: bool  # Otherwise the workers keep their own order, which depends on the GPU.
    flags: tuple[bool, ...]  # They reach the workers by themselves, and may change the answer.


def choose(tensors: list[Any], dropout_p: float, is_causal: bool, enable_gqa: bool) -> KernelChoice:
    order = [kernel for kernel in dict.fromkeys(torch_internals.attention_order()) if kernel in _SWITCHES]
    allowed = tuple(kernel for kernel in order if _SWITCHES[kernel]())
    inputs = tuple((spec_of(tensor), tensor.requires_grad) for tensor in tensors)
    flags = (torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled())
    flags += (torch.is_deterministic_algorithms_warn_only_enabled(), torch.backends.cudnn.enabled)  # type: ignore[assignment]
    question = KernelQuery(inputs, dropout_p, is_causal, enable_gqa, allowed, order != list(_SWITCHES), flags)
    mesh_stream = aliases_of(tensors[0]).mesh_stream
    if not mesh_stream.engine.has_workers:
        return _guess(question)
    known, key = mesh_stream.engine.attention_kernels, (mesh_stream.id[0], _in_outline(question))
    if key not in known:
        known[key] = _ask(mesh_stream, question)
    return known[key]


def _in_outline(question: KernelQuery) -> KernelQuery:
    """Leave out what torch's rules never read, so that few new lengths wait.

    They compare sizes with each other and with powers of two, and test sizes, strides and offsets for alignment.
    """
    sizes = [size for spec, _ in question.inputs for size in spec.size]

    def outline(spec: Spec, is_mask: bool) -> Any:
        kinds = [(sizes.index(size), size.bit_length(), size % 64 == 0, size.bit_count() == 1) for size in spec.size]
        aligned = [(step == 0, step == 1, step % 8 == 0) for step in (*spec.strides, spec.offset)]
        heads = None if is_mask else (spec.size[-1], spec.size[1:-2])
        return spec.dtype, heads, *kinds, *aligned

    inputs = tuple((outline(spec, index == 3), grad) for index, (spec, grad) in enumerate(question.inputs))
    return question._replace(inputs=inputs)


def _ask(mesh_stream: MeshStream, question: KernelQuery) -> KernelChoice:
    """If the GPUs differ, leave out the most demanding kernel until they agree."""
    with setting("block", None):
        call = Call("scaled_dot_product_attention", Packer((_answer, (question,), {})).data)
        choices = wait(mesh_stream.ask([], call, list))
    kernels = {choice.kernel for choice in choices}
    if len(kernels) == 1:
        return choices[0]
    rarest = next(kernel for kernel in (CUDNN, FLASH, EFFICIENT, MATH) if kernel in kernels)
    allowed = tuple(kernel for kernel in question.allowed if kernel != rarest)
    return _ask(mesh_stream, question._replace(allowed=allowed))


def _answer(question: KernelQuery) -> KernelChoice:
    tensors = [spec.zeros().detach().requires_grad_(grad) for spec, grad in question.inputs]
    options = {name: getattr(question, name) for name in ("dropout_p", "is_causal", "enable_gqa")}
    allowed = list(map(SDPBackend, question.allowed))
    with shared.state.attention_lock, torch.set_grad_enabled(question.flags[0]):
        with sdpa_kernel(SDPBackend.MATH):  # Torch sets the GPU's own order at its first choice, over any other.
            torch_internals.attention_choice(*tensors, **options)
        with sdpa_kernel(allowed, set_priority=question.is_ordered):
            try:
                kernel = torch_internals.attention_choice(*tensors, **options)
            except RuntimeError:  # It has printed its reasons.
                return KernelChoice(None)
            watch = _MaskWatch()
            if kernel == CUDNN and tensors[-1].dtype is torch.bool:
                with contextlib.suppress(StopIteration), watch:
                    torch.nn.functional.scaled_dot_product_attention(*tensors, **options)
            return KernelChoice(kernel, watch.masked)


class _MaskWatch(TorchDispatchMode):
    """Stops attention once it has made the value for masked places."""

    masked = -math.inf

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.scalar_tensor.default and args[0] < 0:
            self.masked = args[0]
            raise StopIteration
        return op(*args, **(kwargs or {}))


def _guess(question: KernelQuery) -> KernelChoice:
    """With no workers to ask, choose as torch does for an A100."""
    query, key, value, *mask = specs = [spec for spec, _ in question.inputs]
    suits = {MATH: True}
    if all(len(spec.size) == 4 and spec.size[0] == query.size[0] and spec.strides[3] == 1 for spec in specs[:3]):
        (_, heads, length, size), (_, key_heads, key_length, _), bytes_each = query.size, key.size, query.dtype.itemsize
        is_grouped = question.enable_gqa and heads % key_heads == 0
        is_half = bytes_each == 2 and key_heads == value.size[1] and (heads == key_heads or is_grouped)
        is_aligned = not (size * bytes_each % 16 or value.size[3] * bytes_each % 16)
        is_skewed = question.is_causal and length != key_length  # Flash attention would mask from the lower right.
        suits[FLASH] = is_half and not mask and not is_skewed and size == value.size[3] <= 256
        suits[EFFICIENT] = bytes_each <= 4 and is_aligned and heads == key_heads == value.size[1]
        suits[CUDNN] = is_half and is_aligned and max(size, value.size[3]) <= 128 and key_length > 1
    return KernelChoice(next((kernel for kernel in question.allowed if suits.get(kernel)), None))
