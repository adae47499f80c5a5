"""The plans of ops, by the shapes of their arguments, so that each is inferred only once."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from monarch_hpc.tensor.commands import Effect
from monarch_hpc.tensor.dispatch import pointwise
from monarch_hpc.tensor.dispatch.inference import OpFacts, OpPlan, Unpredictable, infer
from monarch_hpc.tensor.engine.fakes import Meta
from monarch_hpc.tensor.values.tensor import Tensor

_MOST_PLANS = 16384
_PLAIN = {bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}
_INTS = frozenset({int})
_UNSUPPORTED = object()
op_facts: dict[int, OpFacts] = {}  # By the id of an op.
plans: dict[tuple[Any, ...], OpPlan] = {}
WAITS = OpPlan(b"", [], [], (), [], False, Effect.FLAGS)  # For an op whose result only the workers can tell.


def scan(values: Iterable[Any], key: list[Any], tensors: list[Any], numbers: list[Any], ignores_numbers: bool) -> None:
    """Sort the arguments of an op into what its plan depends on, and what goes in the plan's slots."""
    for value in values:
        kind = type(value)
        if kind is Tensor:
            tensors.append(value)
            key.append(value._shard.meta)
        elif kind is int:
            if ignores_numbers:
                numbers.append(value)
                key += (kind, value.bit_length(), value < 0)
            else:
                key += (kind, value)
        elif kind is list or kind is tuple:
            if value and type(value[0]) is int and _INTS.issuperset(map(type, value)):
                key.append(tuple(value))
            else:
                key += (list, len(value))
                scan(value, key, tensors, numbers, False if value and type(value[0]) is int else ignores_numbers)
        elif kind in _PLAIN:
            key.append(value)
        elif kind is float or kind is complex:
            numbers.append(value)
            key += (kind, None if ignores_numbers else value)
        elif isinstance(value, torch.Tensor):
            tensors.append(value)
        else:
            key.append(_UNSUPPORTED)
            numbers.append(value)


def new_plan(facts: OpFacts, key: tuple[Any, ...], args: Any, kwargs: Any, tensors: Any, numbers: Any) -> OpPlan:
    """Infer the plan for a key that `scan` has made, and keep it."""
    if _UNSUPPORTED in key:
        return WAITS
    metas = [tensor._shard.meta for tensor in tensors]
    family = ("family", *pointwise.family_of(key)) if facts.is_pointwise and metas else None
    if not (plan := family and (known := plans.get(family)) and pointwise.resized(known, metas)):
        plan = _inferred(facts, args, kwargs, metas, numbers)
        if family and pointwise.is_typical(plan, metas):
            plans[family] = plan
    if len(plans) >= _MOST_PLANS:
        for old in list(plans)[::2]:
            plans.pop(old, None)
    plans[key] = plan
    return plan


def _inferred(facts: OpFacts, args: Any, kwargs: Any, metas: list[Meta], numbers: Any) -> OpPlan:
    slots = [0, len(metas)]

    def template(value: Any, ignores_numbers: bool) -> Any:
        if isinstance(value, list | tuple):
            return [template(item, ignores_numbers and type(value[0]) is not int) for item in value]
        is_number = type(value) in (float, complex) or (ignores_numbers and type(value) is int)
        if not (is_number or isinstance(value, Tensor)):
            return value
        slots[is_number] += 1
        return (slots[is_number] - 1,)

    args = [template(value, facts.ignores_numbers) for value in args]
    kwargs = {name: template(value, facts.ignores_numbers) for name, value in (kwargs or {}).items()}
    try:
        return infer(facts, args, kwargs, metas, numbers)
    except Unpredictable:
        return WAITS
