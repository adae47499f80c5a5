"""The update of a stock optimizer, which each rank runs with torch's own function."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from monarch_hpc import torch_internals
from monarch_hpc.tensor.base.active import active, locally
from monarch_hpc.tensor.base.patches import Changes, replacing
from monarch_hpc.tensor.commands import CALL, Call, Effect
from monarch_hpc.tensor.engine.shards import Shard, shards_of
from monarch_hpc.tensor.fusion.checks import fusing_on
from monarch_hpc.tensor.payload import Packer, Slots
from monarch_hpc.tensor.values.tensor import Tensor

_PLAIN = {bool, int, float, type(None)}
_KIND = operator.attrgetter("meta.kind")


def _on_rank(module: str, name: str, args: list[Any], kwargs: dict[str, Any]) -> None:
    getattr(sys.modules[module], name)(*args, **kwargs)


def _fit(lists: list[list[Shard]]) -> bool:
    """Say whether each list has a tensor like each parameter, or a number for each. Then the update cannot raise."""
    kinds = list(map(_KIND, lists[0]))
    return all(
        (found := list(map(_KIND, shards))) == kinds or (len(found) == len(kinds) and not any(one[0] for one in found))
        for shards in lists[1:]
        if shards
    )


def _update(module: str, name: str, usual: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Its lists hold the parameters, their gradients and the kinds of state, of which counts of steps come last."""
    lists = [arg for arg in args if type(arg) is list]
    tensors, options = list(itertools.chain(*lists)), [*kwargs.values(), *(a for a in args if type(a) is not list)]
    is_usual = _PLAIN.issuperset(map(type, options)) and not (kwargs.get("capturable") or torch.is_grad_enabled())
    if not (is_usual and set(map(type, tensors)) == {Tensor}):
        return usual(*args, **kwargs)
    parts = list(map(shards_of, lists))
    shards = list(itertools.chain(*parts))
    if not (mesh_stream := fusing_on(shards)) or any(shard.aliases.no_write for shard in shards) or not _fit(parts):
        return usual(*args, **kwargs)
    starts = itertools.accumulate(map(len, lists), initial=0)
    slots = [Slots(next(starts), len(arg)) if type(arg) is list else arg for arg in args]
    payload = Packer((_on_rank, (module, name, slots, kwargs), {})).data
    steps = [shard.aliases for shard in parts[-1] if shard.aliases.constant is not None and not active.block]
    counts = [aliases.constant for aliases in steps if _counts_steps(usual)]
    written = shards if "multi" in name else [*parts[0], *shards[2 * len(parts[0]) :]]  # It may reuse the gradients.
    mesh_stream.engine.room -= len(shards)
    mesh_stream.issue(CALL, shards, (), written, Call("optimizer.step()", payload, effect=Effect.FLAGS))
    with locally():
        torch.autograd.graph.increment_version([*lists[0], *tensors[2 * len(lists[0]) :]])
        for aliases, count in zip(steps, torch_internals.add_to_each(counts, 1) if counts else (), strict=False):
            aliases.constant = count


@functools.cache
def _counts_steps(usual: Callable[..., None]) -> bool:
    code = getattr(usual, "__wrapped__", usual).__code__
    return "state_steps" in code.co_varnames[: code.co_argcount]


@contextlib.contextmanager
def _patched() -> Iterator[None]:
    with contextlib.ExitStack() as patches:
        for module, name in torch_internals.optimizer_updates():
            update = functools.partial(_update, module.__name__, name, getattr(module, name))
            patches.enter_context(replacing(module, name, update))
        yield


CHANGES = Changes(while_running=[_patched])
