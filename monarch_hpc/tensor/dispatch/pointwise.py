"""The plan of a pointwise op for new sizes, from its plan for others. Sequences of a new length need dozens."""

from __future__ import annotations

import dataclasses
import itertools
import math
import pickle
from collections.abc import Sequence
from typing import Any

from monarch_hpc.tensor.commands import Spec, load_recipe
from monarch_hpc.tensor.dispatch.inference import OpPlan
from monarch_hpc.tensor.engine.fakes import Meta, OutputMeta, meta_of


def family_of(key: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the key of a plan with only that of each input which decides the result's dtype and order in memory."""
    return tuple(_layout(part.spec) if type(part) is Meta else part for part in key)


def _layout(spec: Spec) -> tuple[Any, ...]:
    ranks = sorted({0, *spec.strides}).index
    is_packed = _laid_out(spec, spec.size).strides == spec.strides
    dims = tuple((min(size, 2), ranks(stride)) for size, stride in zip(spec.size, spec.strides, strict=True))
    return dims, is_packed, spec.dtype, spec.device, spec.conj, spec.neg


def _laid_out(like: Spec, size: tuple[int, ...]) -> Spec:
    """Return a new tensor's spec, with its dimensions in the same order as another's."""
    strides, step = list(size), 1
    for dim in sorted(range(len(size)), key=lambda dim: (like.strides[dim], like.size[dim], -dim)):
        strides[dim], step = step, step * size[dim]
    return Spec(size, tuple(strides), 0, like.dtype, like.device, math.prod(size) * like.dtype.itemsize)


def _broadcast(metas: Sequence[Meta]) -> tuple[int, ...] | None:
    columns = [set(sizes) - {1} for sizes in itertools.zip_longest(*(m.spec.size[::-1] for m in metas), fillvalue=1)]
    is_valid = all(len(sizes) < 2 and 0 not in sizes for sizes in columns)
    return tuple(max(sizes, default=1) for sizes in reversed(columns)) if is_valid else None


def is_typical(plan: OpPlan, metas: Sequence[Meta]) -> bool:
    """Say whether a plan is what `resized` would make of it."""
    if not (plan.is_simple and plan.outputs[0].source < 0) or (size := _broadcast(metas)) is None:
        return False
    return (spec := plan.outputs[0].meta.spec).size == size and _laid_out(spec, size) == spec


def resized(plan: OpPlan, metas: Sequence[Meta]) -> OpPlan | None:
    """Return nothing if the inputs do not broadcast."""
    if (size := _broadcast(metas)) is None:
        return None
    spec = _laid_out(plan.outputs[0].meta.spec, size)
    recipe = pickle.dumps(load_recipe(plan.recipe)._replace(specs=(spec,)), 5)
    return dataclasses.replace(plan, recipe=recipe, outputs=[OutputMeta(meta_of(spec), -1)])
