"""When several ops may become one command."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from monarch_hpc import torch_internals
from monarch_hpc.tensor.base.active import active
from monarch_hpc.tensor.engine.shards import MeshStream, Shard


def fusing_on(shards: Sequence[Shard]) -> MeshStream | None:
    """Return the mesh stream of some shards, unless an op on them would be refused, or something must see each op."""
    mesh_stream = shards[0].aliases.mesh_stream
    if mesh_stream.stream is not active.stream or not mesh_stream.engine.has_workers or active.stand_in:
        return None
    for shard in shards:
        if (aliases := shard.aliases).mesh_stream is not mesh_stream or aliases.no_read or aliases.has_inference:
            return None
    return None if torch.is_inference_mode_enabled() or torch_internals.is_observed() else mesh_stream
