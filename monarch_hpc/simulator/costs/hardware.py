"""Times worked out from a few figures of a GPU and its network."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field, replace

import torch

from monarch_hpc.simulator.communication_model import (
    USUAL_GPUS,
    NetworkConfig,
    estimate_collective_time_us,
    estimate_send_time_us,
)
from monarch_hpc.simulator.costs.work import bytes_touched, flops
from monarch_hpc.simulator.messages import Reduce, SendTensor, Work
from monarch_hpc.tensor.commands import Layout, layout_of, peers, ranks_of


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
            crosses = _crosses_hosts(layout_of(work.source_mesh), work.dims, self.network.gpus_per_node)
            network = replace(self.network, gpus_per_node=1) if crosses else self.network
            time = 1e3 * collective_us(work, work.group_size, network)
        elif isinstance(work, SendTensor):
            time = self._send(work)
        else:
            time = max(flops(work) / (self.teraflops * 1e3), bytes_touched(work) / self.memory_bandwidth_gbs)
        return round(max(time, self.least_us * 1e3))

    def with_hosts_of(self, gpus: int) -> Hardware:
        """Return these figures for hosts with so many GPUs, unless the network was given a number of its own."""
        if self.network.gpus_per_node is not USUAL_GPUS:
            return self
        return replace(self, network=replace(self.network, gpus_per_node=gpus))

    def _send(self, work: SendTensor) -> float:
        if work.is_local:
            return 2 * work.factory.nbytes / self.memory_bandwidth_gbs
        network, ends = self.network, (work.from_ranks[0], work.from_ranks[-1], work.to_ranks[0], work.to_ranks[-1])
        hosts = [rank // network.gpus_per_node for rank in ends]
        if hosts[:2] == hosts[2:]:
            network = replace(network, inter_node_bandwidth_gbs=network.intra_node_bandwidth_gbs)
        return 1e3 * estimate_send_time_us([work.factory.nbytes], torch.uint8, network)


@functools.lru_cache(256)
def _crosses_hosts(mesh: Layout, dims: tuple[str, ...], gpus: int) -> bool:
    """Say whether any group of a collective does. The slowest sets the pace."""
    left = set(ranks_of(mesh))
    while left:
        group = peers(mesh, dims, left.pop())
        if min(group) // gpus != max(group) // gpus:
            return True
        left.difference_update(group)
    return False


def collective_us(work: Reduce, ranks: int, network: NetworkConfig) -> int:
    """Return the time that a collective would take, with the same shards, among some number of ranks."""
    whole = work.factory.nbytes * (ranks if work.collective == "all_gather" else 1)
    return estimate_collective_time_us(work.collective, [whole], torch.uint8, ranks, network)
