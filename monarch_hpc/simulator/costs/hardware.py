"""Times worked out from a few figures of a GPU and its network."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import torch
from torch.utils.flop_counter import flop_registry

from monarch_hpc.simulator.communication_model import NetworkConfig, estimate_collective_time_us, estimate_send_time_us
from monarch_hpc.simulator.messages import CallFunction, Reduce, RemoteFunction, SendTensor, TensorRef, Work
from monarch_hpc.tensor.commands import layout_of, op_named, peers
from monarch_hpc.torch_internals import tree_leaves, tree_map_only


@dataclass(frozen=True)
class Hardware:
    """An op takes as long as its arithmetic or its memory traffic, whichever is slower, and at least `least_us`.

    The defaults are round guesses at what a recent data-center GPU sustains in bfloat16.
    """

    teraflops: float = 600.0
    memory_bandwidth_gbs: float = 2500.0
    least_us: float = 3.0
    network: NetworkConfig = field(default_factory=NetworkConfig)

    def __post_init__(self) -> None:
        if not (self.teraflops > 0 and self.memory_bandwidth_gbs > 0 and self.least_us >= 0):
            raise ValueError(f"The figures of {self} must be positive.")

    def nanoseconds(self, work: Work) -> int:
        if isinstance(work, Reduce):
            network = self.network if self._is_on_one_host(work) else replace(self.network, gpus_per_node=1)
            time = 1e3 * collective_us(work, work.group_size, network)
        elif isinstance(work, SendTensor):
            time = self._send(work)
        else:
            moved = sum(map(_bytes, tree_leaves((work.args, work.kwargs, work.result, work.mutates))))
            time = max(_flops(work) / (self.teraflops * 1e3), moved / self.memory_bandwidth_gbs)
        return round(max(time, self.least_us * 1e3))

    def _is_on_one_host(self, work: Reduce) -> bool:
        group = peers(layout_of(work.source_mesh), work.dims, work.source_mesh.ndslice.offset)
        return min(group) // self.network.gpus_per_node == max(group) // self.network.gpus_per_node

    def _send(self, work: SendTensor) -> float:
        if work.is_local:
            return 2 * work.factory.nbytes / self.memory_bandwidth_gbs
        network, ends = self.network, (work.from_ranks[0], work.from_ranks[-1], work.to_ranks[0], work.to_ranks[-1])
        hosts = [rank // network.gpus_per_node for rank in ends]
        if hosts[:2] == hosts[2:]:
            network = replace(network, inter_node_bandwidth_gbs=network.intra_node_bandwidth_gbs)
        return 1e3 * estimate_send_time_us([work.factory.nbytes], torch.uint8, network)


def collective_us(work: Reduce, ranks: int, network: NetworkConfig) -> int:
    """Return the time that a collective would take, with the same shards, among some number of ranks."""
    whole = work.factory.nbytes * (ranks if work.collective == "all_gather" else 1)
    return estimate_collective_time_us(work.collective, [whole], torch.uint8, ranks, network)


def _bytes(leaf: object) -> int:
    if not isinstance(leaf, TensorRef):
        return 0
    spec = leaf.spec  # A broadcast dimension is read only once.
    return math.prod(size for size, stride in zip(spec.size, spec.strides, strict=True) if stride) * spec.dtype.itemsize


def _flops(work: CallFunction) -> float:
    """Torch has formulas for products, convolutions and attention."""
    is_op = not isinstance(work.function, RemoteFunction)
    formula = is_op and flop_registry.get(op_named(work.function).overloadpacket)
    if not formula:
        return 0
    parts = (work.args, work.kwargs, work.result)
    args, kwargs, result = tree_map_only(TensorRef, lambda ref: torch.Size(ref.spec.size), parts)
    return formula(*args, **kwargs, out_val=result[0] if len(result) == 1 else result)
