"""The functions of `torch.cuda` that, under a mesh, mean each worker's own GPU and not the script's."""

from __future__ import annotations

import functools
from typing import Any

import torch

from monarch_hpc.extension.futures import wait
from monarch_hpc.tensor.api.remote import Remote, inspect
from monarch_hpc.tensor.base.active import active
from monarch_hpc.tensor.base.patches import Changes, wrapping

_ORDERS = ("empty_cache", "reset_peak_memory_stats")
_FIGURES = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")


def _on_workers(name: str, original: Any) -> Any:
    remote = Remote(f"torch.cuda.{name}", "inspect")

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        if active.mesh is None:
            return original(*args, **kwargs)
        if name in _ORDERS or (name == "synchronize" and active.block):
            return remote()
        if name == "synchronize":
            inspect(None)  # The other streams may have more to launch.
        answers = wait(remote.call()).values()
        return max(answer or 0 for answer in answers) if name in _FIGURES else None

    return call


CHANGES = Changes(
    while_active=[wrapping(torch.cuda, name, _on_workers, name) for name in (*_ORDERS, *_FIGURES, "synchronize")]
)
