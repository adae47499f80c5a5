"""Torch's settings for a whole process, such as the default dtype and TF32. The workers' follow the script's."""

from __future__ import annotations

from typing import Any

from monarch_hpc import torch_internals

_TINY = 5e-324
# This one holds for a thread, so each stream of a worker sets it for itself.
_FLUSH = torch_internals.Flag(lambda: _TINY * 1.0 == 0, lambda is_on: None, False)
FLAGS = torch_internals.FLAGS | {"flush_denormal": _FLUSH}

Flags = list[Any]  # The value of each of `FLAGS`.
DEFAULTS: Flags = [flag.default for flag in FLAGS.values()]
_GETTERS = [flag.get for flag in FLAGS.values()]


def current() -> Flags:
    return [get() for get in _GETTERS]


def changes(before: Flags, after: Flags) -> dict[str, Any]:
    """Only these go to the workers, so what a remote function or an actor has set there otherwise stays."""
    return {name: new for name, old, new in zip(FLAGS, before, after, strict=True) if old != new}
