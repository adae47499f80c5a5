"""The time of an op that was not calibrated, from calibrated ones of the same kind and other sizes."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from monarch_hpc.simulator.costs.work import bytes_touched, flops, name_of
from monarch_hpc.simulator.messages import CallFunction, TensorRef
from monarch_hpc.torch_internals import tree_leaves

_NEAREST = 3
_NEAR = math.log(2.5)  # Farther samples count only if there are no others.


class Sample(NamedTuple):
    op: str
    kind: str  # The device and dtype of its largest tensor, and whether `amount` counts flops or bytes.
    amount: float
    nanoseconds: int = 0


def sample_of(work: CallFunction, nanoseconds: int = 0) -> Sample | None:
    specs = [leaf.spec for leaf in tree_leaves((work.result, work.args)) if isinstance(leaf, TensorRef)]
    if not (name_of(work) and specs):
        return None
    largest, count = max(specs, key=lambda spec: math.prod(spec.size)), flops(work)
    kind = f"{largest.device} {largest.dtype} {'flops' if count else 'bytes'}"
    return Sample(name_of(work), kind, max(count or bytes_touched(work), 1), nanoseconds)


class Scaling:
    def __init__(self) -> None:
        self.samples: dict[str, Sample] = {}  # By signature.
        self._alike: defaultdict[tuple[str, str], list[Sample]] = defaultdict(list)

    def update(self, samples: Iterable[tuple[str, Sample]]) -> None:
        self.samples.update(samples)
        self._alike.clear()
        for sample in self.samples.values():
            self._alike[sample.kind, sample.op].append(sample)
            self._alike[sample.kind, ""].append(sample)

    def nanoseconds(self, work: CallFunction) -> int | None:
        """Go by the same op, or else by any. Return nothing if none was timed with this device and dtype."""
        if not (self.samples and (wanted := sample_of(work))):
            return None
        if not (alike := self._alike.get((wanted.kind, wanted.op)) or self._alike.get((wanted.kind, ""))):
            return None

        def distance(sample: Sample) -> float:
            return abs(math.log(sample.amount / wanted.amount))

        first, *others = sorted(alike, key=distance)[:_NEAREST]
        near = [first, *(one for one in others if distance(one) < max(_NEAR, distance(first) + 0.1))]
        least = min(one.nanoseconds for one in self.samples.values())  # What any op takes.
        return round(least + statistics.median((one.nanoseconds - least) / one.amount for one in near) * wanted.amount)
