"""How long data takes to move, from the latency and bandwidth of the network."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class NetworkConfig:
    """Bandwidths are in GB/s for each GPU. An all-to-all gets `contention_factor` of that."""

    intra_node_bandwidth_gbs: float = 900.0
    inter_node_bandwidth_gbs: float = 50.0
    single_hop_latency_us: float = 2.0
    gpus_per_node: int = 8
    contention_factor: float = 0.5

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not (value > 0 or (value == 0 and name == "single_hop_latency_us")):
                raise ValueError(f"{name} must be positive, not {value}.")


def tensor_size_bytes(shape: Sequence[int], dtype: str | torch.dtype = "float32") -> int:
    """An unknown dtype counts 4 bytes."""
    known = getattr(torch, str(dtype).removeprefix("torch."), None)
    return math.prod(shape) * (known.itemsize if isinstance(known, torch.dtype) else 4)


def estimate_send_time_us(shape: Sequence[int], dtype: str | torch.dtype, config: NetworkConfig | None = None) -> int:
    config, size = config or NetworkConfig(), tensor_size_bytes(shape, dtype)
    if not shape or not size:
        return 0
    return math.ceil(config.single_hop_latency_us + size / (config.inter_node_bandwidth_gbs * 1e3))


def estimate_collective_time_us(
    kind: str, shape: Sequence[int], dtype: str | torch.dtype, n: int, config: NetworkConfig | None = None
) -> int:
    """For `n` ranks. The shape is that of the whole: before a scatter, or after a gather."""
    config, size = config or NetworkConfig(), tensor_size_bytes(shape, dtype)
    if n <= 1 or not shape or not size:
        return 0
    bandwidth = config.intra_node_bandwidth_gbs if n <= config.gpus_per_node else config.inter_node_bandwidth_gbs
    one_pass, hop = size * (n - 1) / n / (bandwidth * 1e3), config.single_hop_latency_us
    if kind in ("reduce_scatter", "all_gather"):
        return math.ceil(max((n - 1) * hop, one_pass))
    if kind == "all_to_all":
        return math.ceil(max(hop, one_pass / config.contention_factor))
    return math.ceil(max(n // 2 * hop, 2 * one_pass))
