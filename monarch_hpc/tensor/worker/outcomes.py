"""On a worker: running a function, and describing what it has returned and mutated."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from monarch_hpc import torch_internals
from monarch_hpc.tensor.base.active import active
from monarch_hpc.tensor.commands import Ref, Spec, describe
from monarch_hpc.tensor.payload import Packer, unpack
from monarch_hpc.torch_internals import aten_ops_with_kernel

_aten = torch.ops.aten
_READING = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class CallOutcome(NamedTuple):
    outputs: list[tuple[Spec, int]]  # As `describe` gives them.
    mutated: list[int]
    reshaped: list[int]  # The inputs whose layout has changed. They are the last outputs.
    skeleton: bytes  # The result, with slots for its tensors.
    reads_data: bool = False  # Values, and not only shapes, may have decided it.

    def value(self) -> Any:
        """Return the result, with a text in place of each tensor."""
        return unpack(self.skeleton, [f"{str(spec.dtype)[6:]}{list(spec.size)}" for spec, _ in self.outputs])

    def difference(self, other: CallOutcome) -> str | None:
        """Say how two outcomes differ, if the script could tell."""
        if _shapes(self) != _shapes(other) or (self.skeleton != other.skeleton and not _equal(self, other)):
            return f"{self.value()!r:.300} against {other.value()!r:.300}"
        if [source for _, source in self.outputs] != [source for _, source in other.outputs]:
            return "its tensors are views of different ones"
        return "it changes the shapes of different arguments" if self.reshaped != other.reshaped else None


def _shapes(outcome: CallOutcome) -> list[Any]:
    """A worker lays out a new tensor as the script expects it, but cannot do so for a view."""
    return [
        spec._replace(strides=spec.strides if source >= 0 else (), offset=0, storage_bytes=0)
        for spec, source in outcome.outputs
    ]


def _equal(one: CallOutcome, other: CallOutcome) -> bool:
    """Equal values may pickle differently, as sets do."""
    try:
        return bool(one.value() == other.value())
    except ValueError:  # An array has no truth value.
        return False


def agreed(name: str, outcomes: list[CallOutcome]) -> CallOutcome:
    """Return the outcome of all ranks."""
    for rank, other in enumerate(outcomes):
        if difference := outcomes[0].difference(other):
            raise RuntimeError(
                f"The ranks disagree on the result of {name}. On ranks 0 and {rank} of the mesh: {difference}. "
                "Read one rank's tensor with inspect(), or get each rank's result with remote(function).call()."
            )
    mutated = sorted({index for one in outcomes for index in one.mutated})
    return outcomes[0]._replace(mutated=mutated, reads_data=any(one.reads_data for one in outcomes))


@functools.cache
def _watch() -> torch_internals.OpWatcher:
    """It sees the ops that turn values into shapes or Python numbers, and those that bring in data from outside."""
    ops = {*aten_ops_with_kernel("CPU"), *aten_ops_with_kernel("CompositeExplicitAutograd")}
    ops = {op for op in ops if not _READING.isdisjoint(op.tags) or op.overloadpacket in (_aten.set_, _aten.lift_fresh)}
    return torch_internals.OpWatcher(ops)


def _reads_data(op: Any, args: Any) -> bool:
    if op is _aten.index.Tensor:
        return any(index is not None and index.dtype.itemsize == 1 for index in args[1])
    return op is not _aten.lift_fresh.default or args[0].dim() > 0


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else torch_internals.version_of(tensor)


def observe(
    payload: bytes, inputs: list[torch.Tensor], groups: Sequence[Any], watches: bool = False
) -> tuple[list[torch.Tensor], CallOutcome]:
    """Run a function, and return the tensors that are anywhere in its result."""
    before = [tensor.detach() for tensor in inputs]
    versions = list(map(version_of, inputs))
    function, args, kwargs = unpack(payload, inputs, groups)
    made: list[torch.Tensor] = []

    def slot_of(tensor: torch.Tensor) -> int:
        made.append(tensor)
        return len(made) - 1

    reads: set[bool] = set()
    with _watch().calling(lambda *call: reads.add(_reads_data(*call))) if watches else contextlib.nullcontext():
        result = function(*args, **kwargs)
    skeleton = Packer(result, slot_of).data
    reshaped = [index for index, tensor in enumerate(inputs) if _place(tensor) != _place(before[index])]
    mutated = [index for index, tensor in enumerate(inputs) if version_of(tensor) != versions[index]]
    made += [inputs[index] for index in reshaped]
    return made, CallOutcome(describe(made, before), mutated, reshaped, skeleton, any(reads))


def _place(tensor: torch.Tensor) -> Any:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.data_ptr()


def verified(
    payload: bytes, inputs: list[torch.Tensor], groups: Sequence[Any], name: str, expected: CallOutcome
) -> Any:
    """Run a function whose outcome the script has taken from an earlier call."""
    made, outcome = observe(payload, inputs, groups)
    difference = outcome.difference(expected)
    if difference or not set(outcome.mutated) <= set(expected.mutated):
        raise RuntimeError(
            f"{name} has another result than at its first call with such arguments, which the script has gone on with: "
            f"{difference or 'it mutates other arguments'}. Predict it with propagate=, or get it with .call()."
        )
    return made


def park(payload: bytes, inputs: list[torch.Tensor], groups: Sequence[Any], place: Ref, watches: bool) -> CallOutcome:
    active.worker.shards.values[place], outcome = observe(payload, inputs, groups, watches)
    return outcome


def parked(place: Ref) -> list[torch.Tensor]:
    return active.worker.shards.values[place]
