"""Copies between the script's ordinary tensors and distributed ones."""

from __future__ import annotations

import torch

from monarch_hpc.tensor import sites
from monarch_hpc.tensor.checks import lane_for
from monarch_hpc.tensor.client import active, lane_of
from monarch_hpc.tensor.commands import Call
from monarch_hpc.tensor.dispatch import Tensor, _lift, zeros_for
from monarch_hpc.tensor.payload import Packer
from monarch_hpc.tensor.plans import locally


def upload(local: torch.Tensor) -> Tensor:
    """Return a copy on each rank of the active mesh. It does not require grad."""
    return _lift(local, lane_of(active.mesh, active.stream), sites.here())


def download(tensor: Tensor, reader: str) -> torch.Tensor:
    """Wait for a copy on the script's CPU, if all ranks agree. `reader` names what needs it, for the error."""
    call = Call(reader, Packer((torch.clone, (tensor,), {})).data)
    lane = lane_for(reader, [tensor])
    first, *others = lane.engine.ask(lane, [tensor._shard], call, lambda: zeros_for(tensor))._result()
    with locally():
        if not all(((first == other) | (first != first)).all() for other in others):
            raise RuntimeError(f"The ranks disagree on the tensor that {reader} reads. Read one with inspect(tensor).")
    return first
