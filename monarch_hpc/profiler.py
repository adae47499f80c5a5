"""Torch's profiler on the workers of the active mesh."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from monarch_hpc import torch_internals
from monarch_hpc.extension.futures import wait
from monarch_hpc.tensor.api.opaque import OpaqueRef
from monarch_hpc.tensor.api.remote import fetch_shard, remote
from monarch_hpc.tensor.base.active import active, setting
from monarch_hpc.tensor.worker.executor import own_rank


class Schedule(NamedTuple):
    """The arguments of `torch.profiler.schedule`, which count calls of `step()`."""

    wait: int
    warmup: int
    active: int
    repeat: int = 0
    skip_first: int = 0


@remote(propagate=lambda *_: OpaqueRef(None))
def _start_profiler(folder: Path, schedule: Schedule | None, options: dict[str, Any]) -> OpaqueRef:
    folder.mkdir(parents=True, exist_ok=True)
    path = str(folder / f"trace_{own_rank()}.json")
    # Each stream is a thread. Torch can watch all threads, or the memory of the one that starts it, but not both.
    if not options.get("profile_memory"):
        options.setdefault("experimental_config", torch_internals.profiling_all_threads())
    profiler = torch.profiler.profile(
        schedule=schedule and torch.profiler.schedule(**schedule._asdict()),
        on_trace_ready=lambda done: done.export_chrome_trace(path),
        **options,
    )
    return OpaqueRef(profiler.__enter__())


@remote(propagate=lambda *_: OpaqueRef(None))
def _start_range(name: str, args: str | None) -> OpaqueRef:
    return OpaqueRef(torch.profiler.record_function(name, args).__enter__())


@remote(propagate="inspect")
def _step(ref: OpaqueRef) -> None:
    ref.value.step()


@remote(propagate="inspect")
def _end(ref: OpaqueRef) -> None:
    ref.value.__exit__(None, None, None)


class profile:
    """For one `with` block, at whose end each worker has written `trace_RANK.json`.

    Args:
        on_trace_ready: The folder for the traces.
        options: Those of `torch.profiler.profile`.
    """

    def __init__(
        self, *, on_trace_ready: str | os.PathLike[str], schedule: Schedule | None = None, **options: Any
    ) -> None:
        if not isinstance(on_trace_ready, str | os.PathLike):
            raise TypeError(
                f"on_trace_ready is the folder where the workers write their traces, not {on_trace_ready!r}."
            )
        if not (schedule is None or isinstance(schedule, Schedule)):
            raise TypeError("schedule must be a monarch_hpc.profiler.Schedule(wait, warmup, active), or None.")
        self._arguments = (Path(on_trace_ready).absolute(), schedule, options)

    def __enter__(self) -> profile:
        self._ref, self._mesh, self._stream = _start_profiler(*self._arguments), active.mesh, active.stream
        if not active.block:
            wait(fetch_shard(self._ref))  # Or the other streams would begin without it.
        return self

    def step(self) -> None:
        with setting("stream", self._stream):
            _step(self._ref)

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        with self._mesh.activate(), self._stream.activate():
            if kind or active.block:
                return _end(self._ref)
            wait(fetch_shard(None))  # The other streams' work belongs in the trace.
            wait(_end.call(self._ref))


@contextlib.contextmanager
def record_function(name: str, args: str | None = None) -> Iterator[None]:
    """Mark a range of the active stream in the workers' traces."""
    ref, stream = _start_range(name, args), active.stream
    try:
        yield
    finally:
        with setting("stream", stream):
            _end(ref)
