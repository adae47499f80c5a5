"""Time a program's distinct ops and collectives on a small real mesh, and keep the times in a file."""

from __future__ import annotations

import functools
import json
import math
import statistics
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import msgspec
import torch

from monarch_hpc import timer
from monarch_hpc.extension.encoding import summary
from monarch_hpc.extension.futures import wait
from monarch_hpc.simulator.communication_model import NetworkConfig
from monarch_hpc.simulator.costs.hardware import collective_us
from monarch_hpc.simulator.costs.measuring import bind, timed
from monarch_hpc.simulator.costs.scaling import Sample
from monarch_hpc.simulator.messages import CallFunction, Reduce, SendTensor, TensorRef, Work
from monarch_hpc.tensor.api.mesh import DeviceMesh
from monarch_hpc.tensor.api.remote import remote
from monarch_hpc.tensor.base.active import active
from monarch_hpc.torch_internals import tree_leaves

_FORMAT, _VERSION = "monarch-hpc calibration", 2
_AMOUNTS = dict[
    str, tuple[str, Annotated[str, msgspec.Meta(pattern=r"^\S+ \S+ \S+$")], Annotated[float, msgspec.Meta(gt=0)]]
]
_ROUNDS, _REPEATS = 7, 4
_TIMER = "monarch calibration"
_start = remote(timer.execution_timer_start, propagate="inspect")
_stop = remote(timer.execution_timer_stop, propagate="inspect")


def save(path: Path, times: dict[str, int], samples: dict[str, Sample]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    amounts = {key: sample[:3] for key, sample in samples.items()}
    content = {"format": _FORMAT, "version": _VERSION, "nanoseconds": times, "amounts": amounts}
    path.write_text(json.dumps(content, indent=1) + "\n")


def load(path: Path) -> tuple[dict[str, int], dict[str, Sample]]:
    """Return the times and the samples. Version 1 has none of those."""
    advice = "Make one with sim.calibrate(mesh)."
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is cut short, or is no calibration file ({error}). {advice}") from None
    if not isinstance(content, dict) or content.get("format") != _FORMAT:
        raise ValueError(f"{path} is no calibration file. {advice}")
    if content.get("version") not in (1, _VERSION):
        raise ValueError(
            f"{path} has format version {content.get('version')}, and this reads up to {_VERSION}. {advice}"
        )
    times = content.get("nanoseconds")
    if not isinstance(times, dict) or not all(type(time) is int and time >= 0 for time in times.values()):
        raise ValueError(f"{path} is damaged: its times are not all whole nanoseconds. {advice}")
    try:
        amounts = msgspec.convert(content.get("amounts", {}), _AMOUNTS)
        return times, {key: Sample(*amount, times[key]) for key, amount in amounts.items()}
    except (msgspec.ValidationError, KeyError) as error:
        raise ValueError(f"{path} is damaged: its amounts do not fit its times ({error}). {advice}") from None


def measure(mesh: DeviceMesh, program: dict[str, Work], network: NetworkConfig) -> dict[str, int]:
    """Return nanoseconds by signature, and warn of what could not be timed."""
    if not isinstance(mesh, DeviceMesh) or not mesh.client.has_workers:
        raise TypeError(f"calibrate takes a DeviceMesh with real procs, such as python_local_mesh(), not {mesh!r}.")
    line, calls = mesh.flatten("rank"), {key: work for key, work in program.items() if isinstance(work, CallFunction)}
    with line.activate():
        wants_gpu = any(isinstance(x, TensorRef) and x.spec.device == "cuda" for x in tree_leaves(program))
        if wants_gpu and not all(wait(remote(torch.cuda.is_available).call()).values()):
            raise RuntimeError("The program has CUDA tensors, but the workers have no GPU. Calibrate where they do.")
        by_rank = wait(remote(_time_calls).call(calls, line.process_group("rank"))).values()
    found: dict[str, int | str] = {}
    for key in calls:
        errors = [times[key] for times in by_rank if isinstance(times[key], str)]
        slowest = (max(round_) for round_ in zip(*(times[key] for times in by_rank), strict=False))
        found[key] = errors[0] if errors else round(statistics.median(slowest))
    for key, work in program.items():
        if not isinstance(work, CallFunction):
            found[key] = _time_reduce(line, work, network) if isinstance(work, Reduce) else _time_send(line, work)
    if skipped := [f"  {key[:120]}: {why}" for key, why in found.items() if isinstance(why, str)]:
        listed = "\n".join(skipped[:5])
        warnings.warn(
            f"{len(skipped)} of {len(found)} could not be timed, and keep their defaults:\n{listed}", stacklevel=3
        )
    return {key: time for key, time in found.items() if isinstance(time, int)}


def _time_calls(calls: dict[str, CallFunction], everyone: Any) -> dict[str, Any]:
    """Take the ops in turn and on all ranks at once, as a program does: caches and shared cores change their times."""
    registry = active.worker.shards.registry
    idle, times = registry.idle_group((registry.rank,)), dict[str, Any]({key: [] for key in calls})
    with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_available() else []):
        for key, work in list(calls.items()) * (1 + _ROUNDS):
            try:
                try:
                    run = bind(work, [idle] * len(work.remote_process_groups))
                finally:
                    torch.distributed.all_reduce(torch.zeros(1), group=everyone)
                if not isinstance(times[key], str):
                    times[key].append(timed(functools.partial(_run_and_free, run))[1])
            except Exception as error:
                times[key] = summary(error)
    registry.unregister(idle)
    return {key: found if isinstance(found, str) else found[1:] for key, found in times.items()}


def _run_and_free(run: Callable[[], Any]) -> None:
    """A worker frees each result sooner or later, which takes time if it is large."""
    run()


def _zeros(like: TensorRef, size: Any = None) -> Any:
    return torch.zeros(size or like.spec.size, dtype=like.spec.dtype, device=like.spec.device)


def _time_moves(mesh: DeviceMesh, move: Callable[[], Any], device: str) -> int:
    """Return the slowest rank's time for one move, when all are ready for it."""
    samples = []
    with mesh.activate():
        for _ in range(1 + _ROUNDS):
            barrier: Any = torch.zeros(1, device=device)
            barrier.reduce(())
            _start(_TIMER, device == "cpu")
            for _ in range(_REPEATS):
                move()
            _stop(_TIMER)
            samples.append(max(wait(remote(timer.ExecutionTimer.get_latest_measurement).call(_TIMER)).values()))
    return round(statistics.median(samples[1:]) * 1e6 / _REPEATS)


def _time_reduce(line: DeviceMesh, work: Reduce, network: NetworkConfig) -> int | str:
    """A group that is larger than the mesh is timed among fewer ranks, and scaled by the communication model."""
    count = min(work.group_size, len(line))
    if count == 1 < work.group_size:
        return "a collective needs a mesh of two ranks"
    group = line.slice(rank=slice(count))
    with group.activate():
        tensor = _zeros(work.local_tensor, (count, math.prod(work.factory.size) // count) if work.scatter else None)
    move = functools.partial(tensor.reduce, "rank", work.reduction, work.scatter, out=tensor if work.inplace else None)
    scale = max(collective_us(work, work.group_size, network), 1) / max(collective_us(work, count, network), 1)
    return round(_time_moves(group, move, work.factory.device) * scale)


def _time_send(line: DeviceMesh, work: SendTensor) -> int | str:
    target = 0 if work.is_local else 1
    if target >= len(line):
        return "a transfer needs a mesh of two ranks"
    with line.slice(rank=0).activate():
        tensor = _zeros(work.tensor)
    move = functools.partial(tensor.to_mesh, line.slice(rank=target))
    return _time_moves(line.slice(rank=slice(target + 1)), move, work.factory.device)
