"""Users' spans and meters. Spans go to `monarch trace`; both go to an OpenTelemetry SDK if the process has one."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, overload

from monarch_hpc.runtime.calls import context
from monarch_hpc.runtime.execution import activity, exporting
from monarch_hpc.runtime.execution.wiring import runtime

F = TypeVar("F", bound=Callable[..., Any])
Attributes = Mapping[str, Any] | None


@contextlib.contextmanager
def span(name: str) -> Iterator[None]:
    """Record a block as a span."""
    if not isinstance(name, str):
        raise TypeError(f'A span takes a name, as in span("load"), not {name!r}. To decorate a function, use @traced.')
    with exporting.span(name):
        if owner := context.current_if_started():
            log, key = runtime().log, object()
            log.open[id(key)] = opened = (activity.SPAN, name, activity.thread_key_of(owner), time.monotonic())
        try:
            yield
        finally:
            if owner:
                del log.open[id(key)]
                log.spans.append((*opened, time.monotonic()))


@overload
def traced(fn: F) -> F: ...
@overload
def traced(*, name: str | None = None) -> Callable[[F], F]: ...
def traced(fn: F | None = None, *, name: str | None = None) -> Any:
    """Record each call of a function, sync or async, as a span. By default it has the function's name."""
    if fn is None:
        return functools.partial(traced, name=name)
    if not callable(fn):
        raise TypeError(f'@traced decorates a function, not {fn!r}. Give a name as @traced(name="...").')
    block = functools.partial(span, name or fn.__name__)
    return functools.wraps(fn)(exporting.inside(block, fn, inspect.iscoroutinefunction(fn)))


class TracingForwarder(logging.Handler):
    """Puts records into the trace, even where `MONARCH_PYTHON_LOG_TRACING=0` keeps all others out."""

    def emit(self, record: logging.LogRecord) -> None:
        if (owner := context.current_if_started()) and not runtime().log.traces_logs:
            try:
                runtime().log.trace_log(record.levelname, self.format(record), owner)
            except Exception:
                self.handleError(record)


class Instrument:
    """A counter, a gauge or a histogram. It finds its SDK where it is used, so it can travel with an actor's class."""

    def __init__(self, kind: str, name: str, unit: str, description: str) -> None:
        self._facts = (kind, name, unit, description)

    def _measure(self, verb: str, amount: float, attributes: Attributes, context: Any) -> None:
        if _METRICS in sys.modules:
            getattr(_real_instrument(*self._facts), verb)(amount, attributes, *filter(None, [context]))


class Counter(Instrument):
    def add(self, amount: float, attributes: Attributes = None, context: Any = None) -> None:
        self._measure("add", amount, attributes, context)


class Histogram(Instrument):
    def record(self, amount: float, attributes: Attributes = None, context: Any = None) -> None:
        self._measure("record", amount, attributes, context)


class Gauge(Instrument):
    def set(self, amount: float, attributes: Attributes = None, context: Any = None) -> None:
        self._measure("set", amount, attributes, context)


_METRICS = "opentelemetry.metrics"


@functools.cache
def _real_instrument(kind: str, name: str, unit: str, description: str) -> Any:
    return getattr(sys.modules[_METRICS].get_meter(exporting.SCOPE), f"create_{kind}")(name, unit, description)


class Meter:
    """The part of OpenTelemetry's `Meter` that records values as they come."""

    def create_counter(self, name: str, unit: str = "", description: str = "") -> Counter:
        return Counter("counter", name, unit, description)

    def create_up_down_counter(self, name: str, unit: str = "", description: str = "") -> Counter:
        return Counter("up_down_counter", name, unit, description)

    def create_gauge(self, name: str, unit: str = "", description: str = "") -> Gauge:
        return Gauge("gauge", name, unit, description)

    def create_histogram(self, name: str, unit: str = "", description: str = "") -> Histogram:
        return Histogram("histogram", name, unit, description)


def get_meter() -> Meter:
    """Return a meter whose values go to the OpenTelemetry SDK of the process that records them, if it has one."""
    return Meter()
