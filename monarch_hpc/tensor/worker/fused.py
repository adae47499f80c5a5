"""Ops of our own, each of which stands for several of torch's and runs just those."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any

import torch

from monarch_hpc.tensor.commands import Recipe, Spec


def recipe_of(name: str, count: int, constants: tuple[Any, ...], specs: tuple[Spec, ...]) -> bytes:
    """Return the recipe for a function here, which takes `count` tensors after its constants."""
    args = [*map(list, constants), *((slot,) for slot in range(count))]
    return pickle.dumps(Recipe(name, __name__, args, {}, tuple(range(len(specs))), (), specs, None), 5)


linear = torch.nn.functional.linear


def linear_backward(size: Sequence[int], needs: Sequence[bool], grad: Any, *saved: Any) -> list[Any]:
    """Return the gradients that are needed. `saved` has the weight for the input's, and the input for the weight's."""
    rows, made = grad.reshape(-1, grad.shape[-1]), []
    if needs[0]:
        made.append(rows.mm(saved[0]).view(size))
    if needs[1]:
        made.append(rows.t().mm(saved[-1].reshape(-1, size[-1])))
    if any(needs[2:]):
        made.append(rows.sum(0))
    return made
