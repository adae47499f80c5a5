"""Installs what the other modules change in torch, at the start of the first engine. Importing them changes nothing."""

from __future__ import annotations

import functools
import os
from multiprocessing.reduction import ForkingPickler

from monarch_hpc import torch_internals
from monarch_hpc.tensor.api import streams
from monarch_hpc.tensor.base.active import ActiveState
from monarch_hpc.tensor.base.patches import hooks
from monarch_hpc.tensor.dispatch import activation, dispatch
from monarch_hpc.tensor.engine import client
from monarch_hpc.tensor.engine.fakes import CUDA
from monarch_hpc.tensor.fusion import linear, optimizers
from monarch_hpc.tensor.rewrites import composites, conversions, cuda_calls, encoders, idioms, interrupts, storages
from monarch_hpc.tensor.serialization import dataloader, loading, saving
from monarch_hpc.tensor.values import generators
from monarch_hpc.tensor.values.tensor import Tensor
from monarch_hpc.tensor.without_gpu import autocast, devices, scaling

# The modules that have `CHANGES`. Their rewrites apply in this order, each to what the one before has returned.
MODULES = (
    *(client, generators, dispatch, activation),
    *(idioms, storages, dataloader, composites, conversions, cuda_calls, encoders, interrupts, loading, saving),
    *(linear, optimizers),
    *((autocast, devices, scaling) if CUDA.type == "meta" else ()),
)
_FORKED = (
    "A forked child cannot use a distributed tensor. Give it the copy from inspect(tensor). The workers of a "
    "DataLoader get copies of the tensors that its dataset holds, but only of those on which all ranks agree."
)


@functools.cache
def install() -> None:
    """Running this twice does no harm, as when Ctrl-C has cut it short or two threads start engines."""
    torch_internals.load_dynamo()
    changes = [module.CHANGES for module in MODULES]
    for one in changes:
        for name, method in one.methods.items():
            setattr(Tensor, name, method)
    hooks.rewrites = [one.rewrite for one in changes if one.rewrite]
    functions = {function for one in changes for function in one.rewritten}
    hooks.rewritten = {
        key: [one.rewrite for one in changes if one.rewrite and key in one.rewritten] for key in functions
    }
    hooks.per_thread = [one.per_thread for one in changes if one.per_thread]
    hooks.while_active.patches = [patch for one in changes for patch in one.while_active]
    hooks.while_running.patches = [patch for one in changes for patch in one.while_running]
    hooks.once_started.patches = [patch for one in changes for patch in one.once_started]
    ActiveState.stream = streams.MAIN
    ForkingPickler.register(Tensor, saving.reduce_for_child)
    os.register_at_fork(after_in_child=_after_fork)
    # Under a mesh, torch.compile runs its function as it is. It must not trace the engine instead.
    for entry in (dispatch.dispatch, activation.call, Tensor.__torch_dispatch__, Tensor.__add__):
        torch_internals.never_compile(entry.__code__)


def _after_fork() -> None:
    """In a forked child, torch is local, and nothing waits for the parent's workers."""
    generators.script.reset()
    dataloader.take_copies()
    if client.engines.running:
        activation.no_mesh.activate()
    while client.engines.running:
        client.engines.running.pop().abandon(_FORKED)
