"""On a worker: running a function, and describing what it has returned and mutated."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from monarch_hpc.tensor import plans
from monarch_hpc.tensor.client import active
from monarch_hpc.tensor.commands import Ref, Spec
from monarch_hpc.tensor.payload import Packer, unpack


class Outcome(NamedTuple):
    outputs: list[tuple[Spec, int]]  # As `plans.describe` gives them.
    mutated: list[int]
    reshaped: list[int]  # The inputs whose layout has changed. They are the last outputs.
    skeleton: bytes  # The result, with slots for its tensors.

    def value(self) -> Any:
        """Return the result, with a text in place of each tensor."""
        return unpack(self.skeleton, [f"{str(spec.dtype)[6:]}{list(spec.size)}" for spec, _ in self.outputs])

    def difference(self, other: Outcome) -> str | None:
        """Say how two outcomes differ, if the script could tell."""
        if _shapes(self) != _shapes(other) or (self.skeleton != other.skeleton and not _equal(self, other)):
            return f"{self.value()!r:.300} against {other.value()!r:.300}"
        if [source for _, source in self.outputs] != [source for _, source in other.outputs]:
            return "its tensors are views of different ones"
        return "it changes the shapes of different arguments" if self.reshaped != other.reshaped else None


def _shapes(outcome: Outcome) -> list[Any]:
    return [(spec.size, spec.dtype, spec.device, spec.conj, spec.neg) for spec, _ in outcome.outputs]


def _equal(one: Outcome, other: Outcome) -> bool:
    """Equal values may pickle differently, as sets do."""
    try:
        return bool(one.value() == other.value())
    except ValueError:  # An array has no truth value.
        return False


def agreed(name: str, outcomes: list[Outcome]) -> Outcome:
    """Return the outcome of all ranks."""
    for rank, other in enumerate(outcomes):
        if difference := outcomes[0].difference(other):
            raise RuntimeError(
                f"The ranks disagree on the result of {name}. On ranks 0 and {rank} of the mesh: {difference}. "
                "Read one rank's tensor with inspect(), or get each rank's result with remote(function).call()."
            )
    return outcomes[0]._replace(mutated=sorted({index for one in outcomes for index in one.mutated}))


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def observe(payload: bytes, inputs: list[torch.Tensor], groups: Sequence[Any]) -> tuple[list[torch.Tensor], Outcome]:
    """Run a function, and return the tensors that are anywhere in its result."""
    before = [tensor.detach() for tensor in inputs]
    versions = list(map(_version, inputs))
    function, args, kwargs = unpack(payload, inputs, groups)
    made: list[torch.Tensor] = []

    def slot_of(tensor: torch.Tensor) -> int:
        made.append(tensor)
        return len(made) - 1

    skeleton = Packer(function(*args, **kwargs), slot_of).data
    reshaped = [index for index, tensor in enumerate(inputs) if _place(tensor) != _place(before[index])]
    mutated = [index for index, tensor in enumerate(inputs) if _version(tensor) != versions[index]]
    made += [inputs[index] for index in reshaped]
    return made, Outcome(plans.describe(made, before), mutated, reshaped, skeleton)


def _place(tensor: torch.Tensor) -> Any:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.data_ptr()


def park(payload: bytes, inputs: list[torch.Tensor], groups: Sequence[Any], place: Ref) -> Outcome:
    active.worker.shards.values[place], outcome = observe(payload, inputs, groups)
    return outcome


def parked(place: Ref) -> list[torch.Tensor]:
    return active.worker.shards.values[place]
