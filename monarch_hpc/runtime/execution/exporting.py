"""Spans for the user's OpenTelemetry SDK. We never import OpenTelemetry: a program that has an SDK has done that."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from monarch_hpc.runtime.calls import context
from monarch_hpc.runtime.execution import activity
from monarch_hpc.runtime.protocol import tree

SCOPE = "monarch_hpc"
Block = contextlib.AbstractContextManager[Any]


@functools.lru_cache(maxsize=1)
def _tracer_of(provider: Any) -> Any:
    return None if type(provider).__name__.startswith(("Proxy", "NoOp")) else provider.get_tracer(SCOPE)


def _tracer() -> Any:
    # Another thread may be halfway through importing the module.
    get_provider = getattr(sys.modules.get(activity.TRACING), "get_tracer_provider", None)
    return get_provider and _tracer_of(get_provider())


def span(name: str) -> Block:
    if not (tracer := _tracer()):
        return contextlib.nullcontext()
    attributes = {}
    if owner := context.current_if_started():
        attributes = {"actor_id": owner.path, "rank": tree.point_in(*owner.lineage[-1][2:]).rank}
    return tracer.start_as_current_span(name, attributes=attributes)


def inside(block: Callable[[], Block], function: Callable[..., Any], is_async: bool) -> Callable[..., Any]:
    """Return a function that runs another in a `with` block."""

    def run(*args: Any, **kwargs: Any) -> Any:
        with block():
            return function(*args, **kwargs)

    async def run_async(*args: Any, **kwargs: Any) -> Any:
        with block():
            return await function(*args, **kwargs)

    return run_async if is_async else run


def endpoint(function: Callable[..., Any], name: str, is_async: bool) -> Callable[..., Any]:
    """Return the endpoint, inside a span if there is an SDK."""
    return inside(functools.partial(span, name), function, is_async) if _tracer() else function
