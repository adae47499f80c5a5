"""What is in force around a call of a remote function, and so must be around its run."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from monarch_hpc import torch_internals
from monarch_hpc.extension.system import frames
from monarch_hpc.tensor.api import bytecode

_PLAIN = (bool, int, float, str, type(None))
_first_seen: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


def autocasts() -> tuple[tuple[str, torch.dtype], ...]:
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind))


def default_device() -> str | None:
    """Any GPU is the worker's own."""
    return device.type if (device := torch_internals.default_device()) else None


def changed_globals(function: Any) -> tuple[tuple[str, str, Any], ...]:
    """Return the module, name and value of each plain global of a function that differs since it was first here."""
    if frames.is_installed(function.__code__.co_filename):
        return ()
    values = function.__globals__
    names = bytecode.facts_of(function.__code__).read_only
    now = {name: values[name] for name in names if name in values and type(values[name]) in _PLAIN}
    first = _first_seen.setdefault(function, now)
    return tuple((values["__name__"], key, now[key]) for key in now if repr(first.get(key, now[key])) != repr(now[key]))


class Surrounded(NamedTuple):
    function: Callable[..., Any]
    autocasts: tuple[tuple[str, torch.dtype], ...]
    device: str | None
    changed: tuple[tuple[str, str, Any], ...]  # As `changed_globals` gives them.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        for module, name, value in self.changed:
            if repr(own := getattr(importlib.import_module(module), name, None)) != repr(value):
                raise RuntimeError(
                    f"The script has set {module}.{name} to {value!r}, but workers import {module} themselves and have "
                    f"{own!r}. Pass the value as an argument, or set it there too with a remote function."
                )
        with contextlib.ExitStack() as modes:
            for kind, dtype in self.autocasts:
                modes.enter_context(torch.autocast(kind, dtype))
            if self.device:
                modes.enter_context(torch.device(self.device))
            return self.function(*args, **kwargs)
