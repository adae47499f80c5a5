"""How much arithmetic an op does, and how much memory it touches."""

from __future__ import annotations

import contextlib
import math
import re

import torch
from torch.utils.flop_counter import FlopCounterMode, flop_registry

from monarch_hpc import torch_internals
from monarch_hpc.simulator.messages import CallFunction, RemoteFunction, TensorRef
from monarch_hpc.tensor.base.active import locally
from monarch_hpc.tensor.commands import op_named
from monarch_hpc.torch_internals import schema_of, tree_leaves, tree_map_only

_TOUCH_NOTHING = re.compile(r"(new_)?empty.*|resize_(as_)?|set_")
_TAKE_ONLY_A_SHAPE = re.compile(
    r".*_like|new_.*|(fill|zero|copy|normal|uniform|random|bernoulli|_foreach_(zero|copy))_"
)
_GATHER = re.compile(r"embedding|_?embedding_bag.*|index|index_select|gather|take|nll_loss(2d)?_forward|searchsorted")
_SCATTER = re.compile(r"_?(index_(copy|put|put_impl|add|fill|reduce)|scatter(_add|_reduce)?|put)_")


def name_of(work: CallFunction) -> str:
    """Return an op's name without its namespace and overload, and nothing for a remote function."""
    return "" if isinstance(work.function, RemoteFunction) else work.function.split(".")[1]


def _bytes(value: object) -> int:
    specs = [leaf.spec for leaf in tree_leaves(value) if isinstance(leaf, TensorRef)]
    # A broadcast dimension is read only once.
    counts = [math.prod(n for n, step in zip(spec.size, spec.strides, strict=True) if step or not n) for spec in specs]
    return sum(count * spec.dtype.itemsize for count, spec in zip(counts, specs, strict=True))


def bytes_touched(work: CallFunction) -> int:
    name, written = name_of(work), _bytes((work.result, work.mutates))
    first, rest = _bytes(work.args[:1]), _bytes((work.args[1:], {**work.kwargs, "out": None}))
    if _TOUCH_NOTHING.fullmatch(name):
        return 0
    if _TAKE_ONLY_A_SHAPE.fullmatch(name):
        first = 0
    elif _GATHER.fullmatch(name):
        first = min(first, max(written, rest))
    elif name == "nll_loss_backward":  # It takes its input's shape.
        rest -= _bytes(work.args[1])
    elif _SCATTER.fullmatch(name):
        first = written = min(first, _scattered(name, work) + rest)
    return first + rest + written


def _scattered(name: str, work: CallFunction) -> int:
    """Return the bytes that get one value, which count though no argument has as many."""
    spec, index = work.args[0].spec, work.args[1]
    if name == "index_fill_":
        return _bytes(work.args[0]) // max(spec.size[index] if spec.size else 1, 1) * math.prod(work.args[2].spec.size)
    if "index_put" not in name:
        return 0
    given = [one.spec for one in index if one is not None]
    if any(one.dtype is torch.bool for one in given):
        return _bytes(work.args[0])
    whole = [size for dim, size in enumerate(spec.size) if dim >= len(index) or index[dim] is None]
    return math.prod([*torch.broadcast_shapes(*(one.size for one in given)), *whole]) * spec.dtype.itemsize


def flops(work: CallFunction) -> float:
    """Torch has formulas for products, convolutions and attention."""
    if not (name := name_of(work)):
        return 0
    op, parts = op_named(work.function), (work.args, work.kwargs, work.result)
    if formula := flop_registry.get(getattr(torch.ops.aten, name.replace("_for_cpu", ""), None) or op.overloadpacket):
        args, kwargs, result = tree_map_only(TensorRef, lambda ref: torch.Size(ref.spec.size), parts)
        if name == "convolution_backward":  # A message has no place for the gradients that were not asked for.
            result = args[1:3]
        count = formula(*args, **kwargs, out_val=result[0] if len(result) == 1 else result)
    elif torch_internals.composite_kernel(op):  # In inference mode, ops such as linear and einsum stay whole.
        with locally(), FlopCounterMode(display=False) as counter, contextlib.suppress(Exception):
            args, kwargs, _ = tree_map_only(TensorRef, lambda ref: ref.spec.on_meta(), parts)
            torch_internals.decomposed(op, *args, **kwargs)
        count = counter.get_total_flops()
    else:
        return 0
    named = {**dict(zip((one.name for one in schema_of(op).arguments), work.args, strict=False)), **work.kwargs}
    return count / 2 if named.get("is_causal") else count  # The kernels skip what is masked.
