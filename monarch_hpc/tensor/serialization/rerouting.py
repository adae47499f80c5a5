"""Patches that do not depend on how, or when, a script has imported a library."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import FunctionType
from typing import Any

from monarch_hpc.extension.system import when_imported
from monarch_hpc.tensor.base.patches import replacing
from monarch_hpc.tensor.dispatch.activation import no_mesh


def _detour(*args: Any, _route: Any, **kwargs: Any) -> Any:
    return _route(*args, **kwargs)


@contextlib.contextmanager
def rerouting(function: Any, route: Callable[..., Any]) -> Iterator[None]:
    """Have a function run `route(original, ...)`. This changes its code, and so holds under all its names."""
    code, defaults = function.__code__, function.__kwdefaults__
    original = FunctionType(code, function.__globals__, function.__name__, function.__defaults__)
    original.__kwdefaults__ = defaults
    with replacing(function, "__wrapped__", original):  # For `inspect.signature`.
        function.__kwdefaults__ = {**(defaults or {}), "_route": functools.partial(route, original)}
        function.__code__ = _detour.__code__
        try:
            yield
        finally:
            function.__code__, function.__kwdefaults__ = code, defaults


@contextlib.contextmanager
def patching_library(name: str, change: Callable[[Any], AbstractContextManager[Any]]) -> Iterator[None]:
    """Apply `change(module)` to a module that the script has imported, or imports meanwhile."""
    is_wanted = True

    def apply(module: Any) -> None:
        if is_wanted:
            undo.enter_context(change(module))

    with contextlib.ExitStack() as undo:
        when_imported(name, apply, during=no_mesh.activate)
        yield
        is_wanted = False
