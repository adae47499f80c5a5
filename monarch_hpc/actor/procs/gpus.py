"""Which of a host's GPUs each proc of a mesh gets, and the notice when they are too few."""

from __future__ import annotations

import sys

from monarch_hpc.actor.procs.hosts import Host
from monarch_hpc.runtime.base import system
from monarch_hpc.runtime.base.future import gather, on_done, outcome, wait
from monarch_hpc.runtime.execution.wiring import runtime
from monarch_hpc.runtime.protocol import wire
from monarch_hpc.shape import Extent


def _gpu_dimension(extent: Extent, per_host: int) -> tuple[int, int] | None:
    """Return the size and the stride of the dimension within a host that is named after GPUs."""
    stride = 1
    for label, size in reversed(list(extent.items())):
        if label in ("gpus", "gpu") and per_host % (stride * size) == 0:
            return size, stride
        stride *= size
    return None


def places(extent: Extent, per_host: int) -> list[int]:
    """Number the procs of a host, with that dimension counting fastest, so that its coordinate k means GPU k."""
    size, stride = _gpu_dimension(extent, per_host) or (1, 1)
    return [
        (rank // (size * stride) * stride + rank % stride) * size + rank // stride % size for rank in range(per_host)
    ]


def warn_of_sharing(spawn: wire.Spawn, extent: Extent, hosts: list[Host]) -> None:
    """Wait for no host. One with no GPU at all is a laptop, or a job that has asked for none."""
    per_host = spawn.group.per_host
    if per_host == 1 or not _gpu_dimension(extent, per_host):
        return

    def warn(counts: list[int]) -> None:
        if (count := min(filter(None, counts), default=per_host)) < per_host:
            print(
                f"monarch: the proc mesh {spawn.name} has {per_host} procs on a host with {count} "
                f"GPU{'s' * (count > 1)}, so they share in turn, which NCCL refuses. "
                "Ask for more GPUs, or size the mesh by hosts.gpus_per_host.",
                file=sys.stderr,
            )

    messenger = runtime().messenger
    if messenger.is_controller and all(host.id == messenger.host for host in hosts):
        return warn([system.gpu_count()])
    facts = gather(host.facts() for host in hosts if not host.lost)
    on_done(facts, lambda: None if outcome(facts)[1] else warn([one.gpus for one in wait(facts)]))
