"""Named timers for any process. On a GPU they use CUDA events, and so do not wait until they are read."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch


class _Moment:
    """The CPU's counterpart of a CUDA event."""

    def __init__(self) -> None:
        self._seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: _Moment) -> float:
        return (end._seconds - self._seconds) * 1000


def _now(on_cpu: bool) -> Any:
    return _Moment() if on_cpu else torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))


@dataclass
class _Series:
    """Milliseconds."""

    count: int = 0
    total: float = 0.0
    least: float = float("inf")
    most: float = 0.0
    latest: float = 0.0
    pending: deque[tuple[Any, Any]] = field(default_factory=deque)

    def settle(self, wait: bool) -> _Series:
        while self.pending and (wait or self.pending[0][1].query()):
            start, end = self.pending.popleft()
            end.synchronize()
            self.latest = took = start.elapsed_time(end)
            self.count, self.total = self.count + 1, self.total + took
            self.least, self.most = min(self.least, took), max(self.most, took)
        return self


class ExecutionTimer:
    """The timers of this process. Each thread starts and stops its own, and all add to one series per name."""

    _series: ClassVar[dict[str, _Series]] = {}
    _started: ClassVar[dict[tuple[int, str], list[Any]]] = {}
    _lock = threading.Lock()

    @classmethod
    @contextlib.contextmanager
    def time(cls, name: str | None = None, use_cpu: bool = False) -> Iterator[None]:
        cls.start(name, use_cpu)
        try:
            yield
        finally:
            cls.stop(name)

    @classmethod
    def start(cls, name: str | None = None, use_cpu: bool = False) -> None:
        key = (threading.get_ident(), name or "default")
        cls._started.setdefault(key, []).append(_now(use_cpu or not torch.cuda.is_available()))

    @classmethod
    def stop(cls, name: str | None = None, use_cpu: bool = False) -> None:
        """End the latest `start` of this name, on the clock that it chose."""
        key = (threading.get_ident(), name or "default")
        if key not in cls._started:
            raise RuntimeError(f"The timer {key[1]!r} is not running on this thread. Call start() first.")
        start = cls._started[key].pop()
        end = _now(isinstance(start, _Moment))
        if not cls._started[key]:
            del cls._started[key]
        with cls._lock:
            series = cls._series.setdefault(key[1], _Series())
            series.pending.append((start, end))
            series.settle(wait=False)

    @classmethod
    def reset(cls) -> None:
        """Forget the measurements. Running timers go on."""
        with cls._lock:
            cls._series.clear()

    @classmethod
    def get_latest_measurement(cls, name: str | None = None) -> float:
        """Return milliseconds, or 0.0 if there is none."""
        with cls._lock:
            return cls._series.get(name or "default", _Series()).settle(wait=True).latest

    @classmethod
    def summary(cls) -> dict[str, dict[str, float]]:
        with cls._lock:
            return {
                name: {
                    "count": series.settle(wait=True).count,
                    "mean_ms": series.total / series.count,
                    "total_ms": series.total,
                    "min_ms": series.least,
                    "max_ms": series.most,
                }
                for name, series in cls._series.items()
            }


def execution_timer_start(name: str | None = None, use_cpu: bool = False) -> None:
    """Wrap this and the next in `remote(..., propagate="inspect")`, so that they run only once."""
    ExecutionTimer.start(name, use_cpu)


def execution_timer_stop(name: str | None = None, use_cpu: bool = False) -> None:
    ExecutionTimer.stop(name)


def get_execution_timer_average_ms(name: str = "default") -> torch.Tensor:
    return torch.tensor(ExecutionTimer.summary().get(name, {}).get("mean_ms", 0.0), dtype=torch.float64)


def get_latest_timer_measurement(name: str | None = None) -> torch.Tensor:
    return torch.tensor(ExecutionTimer.get_latest_measurement(name), dtype=torch.float64)
