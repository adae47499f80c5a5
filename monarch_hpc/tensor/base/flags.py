"""Torch's settings for a whole process, such as the default dtype and TF32. The workers' follow the script's."""

from __future__ import annotations

import os
import weakref
from typing import Any

import torch

from monarch_hpc import torch_internals
from monarch_hpc.extension.libraries import forget_torch_settings
from monarch_hpc.tensor.base.patches import while_running

_TINY = 5e-324
_of_threads: dict[str, bool] = {}  # On a worker, what each stream sets for itself.
_FLUSH = torch_internals.Flag(lambda: _TINY * 1.0 == 0, lambda is_on: _of_threads.update(flushes=is_on), False)
FLAGS = torch_internals.FLAGS | {"flush_denormal": _FLUSH}
engines: weakref.WeakSet[Any] = weakref.WeakSet()  # Those with workers.

Flags = list[Any]  # The value of each of `FLAGS`.
DEFAULTS: Flags = [flag.default for flag in FLAGS.values()]
_applied: set[str] = set()
_GETTERS = [flag.get for flag in FLAGS.values()]


def current() -> Flags:
    return [get() for get in _GETTERS]


def changes(before: Flags, after: Flags) -> dict[str, Any]:
    """Only these go to the workers, so what a remote function or an actor has set there otherwise stays."""
    return {name: new for name, old, new in zip(FLAGS, before, after, strict=True) if old != new}


def start(values: dict[str, Any]) -> None:
    """Apply an engine's first changes, in place of what the script had set when it spawned the proc or since."""
    forget_torch_settings(torch)
    apply({**{name: FLAGS[name].default for name in _applied}, **values})


def apply(values: dict[str, Any]) -> None:
    for name, value in values.items():
        FLAGS[name].set(value)
        _applied.add(name)
    if torch.are_deterministic_algorithms_enabled():
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Without it, cuBLAS refuses to run in this mode.


def apply_to_thread() -> None:
    if _of_threads:
        torch.set_flush_denormal(_of_threads["flushes"])


def _noticed(setter: Any) -> Any:
    """Pointwise ops check only the default dtype, unless the engine does not know that."""

    def set_flush_denormal(mode: bool) -> bool:
        for engine in list(engines):
            engine.default_dtype = None
        return setter(mode)

    return set_flush_denormal


while_running.wrap(torch, "set_flush_denormal", _noticed)
