"""The time of an op that was not calibrated, from calibrated ones of the same kind and other sizes."""

from __future__ import annotations

import heapq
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
_LARGE = 2e6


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


def _groups(sample: Sample) -> list[tuple[str, ...]]:
    """Return the keys of the samples that are like it, the most alike first."""
    device, dtype, unit = sample.kind.split()
    return [(device, unit, dtype, sample.op), (device, unit, dtype), (device, unit)]


class Scaling:
    def __init__(self) -> None:
        self.samples: dict[str, Sample] = {}  # By signature.
        self._alike: defaultdict[tuple[str, ...], list[Sample]] = defaultdict(list)
        self._least = 0  # The nanoseconds that any op takes.

    def update(self, samples: Iterable[tuple[str, Sample]]) -> None:
        self.samples.update(samples)
        self._alike.clear()
        for sample in self.samples.values():
            for group in _groups(sample):
                self._alike[group].append(sample)
        self._least = min((sample.nanoseconds for sample in self.samples.values()), default=0)

    def nanoseconds(self, work: CallFunction) -> int | None:
        """Return nothing if no op of a telling size was timed on this device."""
        if not (self.samples and (wanted := sample_of(work))):
            return None

        def distance(sample: Sample) -> float:
            return abs(math.log(sample.amount / wanted.amount))

        for group in _groups(wanted):
            # The time of a small op is mostly overhead, and says nothing of a much larger one.
            telling = [one for one in self._alike[group] if one.amount >= min(wanted.amount / 4, _LARGE)]
            if nearest := heapq.nsmallest(_NEAREST, telling, key=distance):
                near = [one for one in nearest if distance(one) < max(_NEAR, distance(nearest[0]) + 0.1)]
                rate = statistics.median((one.nanoseconds - self._least) / one.amount for one in near)
                return round(self._least + rate * wanted.amount)
        return None
