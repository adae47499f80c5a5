"""How long data takes to move, from the latency and bandwidth of the network."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from monarch_hpc.keywords import aliases


class _Usual(int):
    """A number that nobody has chosen."""

    def __reduce__(self) -> str:
        return "USUAL_GPUS"


USUAL_GPUS = _Usual(8)


@dataclass(frozen=True)
class NetworkConfig:
    """Bandwidths are in GB/s for each GPU. An all-to-all gets `contention_factor` of that.

    `gpus_per_node` is how many share the faster links. In a simulator it is by default the GPUs of each host.
    """

    intra_node_bandwidth_gbs: float = 900.0
    inter_node_bandwidth_gbs: float = 50.0
    single_hop_latency_us: float = 2.0
    gpus_per_node: int = USUAL_GPUS
    contention_factor: float = 0.5

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not (value > 0 or (value == 0 and name == "single_hop_latency_us")):
                raise ValueError(f"{name} must be positive, not {value}.")


def tensor_size_bytes(shape: Sequence[int], dtype: str | torch.dtype = "float32") -> int:
    """An unknown dtype counts 4 bytes."""
    known = getattr(torch, str(dtype).removeprefix("torch."), None)
    return math.prod(shape) * (known.itemsize if isinstance(known, torch.dtype) else 4)


@aliases(shape="tensor_shape", dtype="dtype_str")
def estimate_send_time_us(
    tensor_shape: Sequence[int], dtype_str: str | torch.dtype, config: NetworkConfig | None = None
) -> int:
    config, size = config or NetworkConfig(), tensor_size_bytes(tensor_shape, dtype_str)
    if not tensor_shape or not size:
        return 0
    return math.ceil(config.single_hop_latency_us + size / (config.inter_node_bandwidth_gbs * 1e3))


@aliases(kind="reduce_type", shape="tensor_shape", dtype="dtype_str", n="num_devices")
def estimate_collective_time_us(
    reduce_type: str,
    tensor_shape: Sequence[int],
    dtype_str: str | torch.dtype,
    num_devices: int,
    config: NetworkConfig | None = None,
) -> int:
    """For `num_devices` ranks. The shape is that of the whole: before a scatter, or after a gather."""
    config, size = config or NetworkConfig(), tensor_size_bytes(tensor_shape, dtype_str)
    if num_devices <= 1 or not tensor_shape or not size:
        return 0
    bandwidth = (
        config.intra_node_bandwidth_gbs if num_devices <= config.gpus_per_node else config.inter_node_bandwidth_gbs
    )
    one_pass, hop = size * (num_devices - 1) / num_devices / (bandwidth * 1e3), config.single_hop_latency_us
    if reduce_type in ("reduce_scatter", "all_gather"):
        return math.ceil(max((num_devices - 1) * hop, one_pass))
    if reduce_type == "all_to_all":
        return math.ceil(max(hop, one_pass / config.contention_factor))
    return math.ceil(max(num_devices // 2 * hop, 2 * one_pass))
