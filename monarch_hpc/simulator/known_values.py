"""The values of small tensors that follow from the program alone, such as positions and masks.

Models branch on these, so zeros in their place would simulate another program than the one that workers would run.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from monarch_hpc.tensor import commands as kinds
from monarch_hpc.tensor import payload
from monarch_hpc.tensor.base.active import locally
from monarch_hpc.tensor.commands import Command, Ref, Spec
from monarch_hpc.torch_internals import tree_map_only

_LARGEST, _LARGEST_OF_FLOATS = 16 << 20, 256 << 10
_CPU = torch.device("cpu")


def _is_small(spec: Spec) -> bool:
    return spec.storage_bytes <= (_LARGEST_OF_FLOATS if spec.dtype.is_floating_point else _LARGEST)


class KnownValues:
    """Runs the commands that it can on this process's CPU, and forgets what the others write."""

    def __init__(self) -> None:
        self._storages: dict[Any, dict[Ref, torch.Tensor]] = {}

    def get(self, ref: Ref) -> torch.Tensor | None:
        return self._storages.get(ref[1], {}).get(ref)

    def follow(self, command: Command) -> None:
        kind, _, _, _, inputs, outputs, mutated, _ = command
        if kind == kinds.FREE:
            for ref in inputs:
                if (known := self._storages.get(ref[1])) and known.pop(ref, None) is not None and not known:
                    del self._storages[ref[1]]
            return
        values, made = list(map(self.get, inputs)), None
        if not any(value is None for value in values):
            with contextlib.suppress(Exception), locally(), torch.inference_mode(False), torch.no_grad():
                made = _run(command, values)  # Only a GPU may have its kernel.
        for ref in mutated if made is None else ():
            self._storages.pop(ref[1], None)
        for ref, value in zip(outputs, made or (), strict=False):
            self._storages.setdefault(ref[1], {})[ref] = value


def _run(command: Command, values: list[Any]) -> list[torch.Tensor] | None:
    """Return the outputs, or None if they cannot be known."""
    kind, outputs, detail = command[0], command[5], command[7]
    if kind in (kinds.ALIAS, kinds.HANDOVER):
        return values[len(values) - len(outputs) :]
    if kind == kinds.SEND and detail.senders:
        return [values[0].clone(memory_format=torch.contiguous_format)]
    if kind == kinds.CALL and detail.name == "torch.tensor" and _is_small(detail.specs[0]):
        function, args, _ = payload.unpack(detail.payload, [])
        return [function(*args, *detail.raw)]
    if kind != kinds.OP:
        return None
    recipe = kinds.load_recipe(detail[0])
    if not (recipe.name.startswith("aten.") and all(map(_is_small, recipe.specs))) or recipe.reshaped:
        return None
    op = kinds.op_named(recipe.name)
    if torch.Tag.nondeterministic_seeded in op.tags or "empty" in recipe.name:
        return None
    filled = kinds.fill_both(recipe.args, recipe.kwargs, [*values, *detail[1]])
    args, kwargs = tree_map_only(torch.device, lambda _: _CPU, filled)
    with torch.autocast("cpu", enabled=False):
        made = list(map(kinds.leaves(op(*args, **kwargs)).__getitem__, recipe.picks))
    return [one.to(spec.dtype) for one, spec in zip(made, recipe.specs, strict=True)]
