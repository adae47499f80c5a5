"""How long each piece of work takes."""

from __future__ import annotations

import enum
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from monarch_hpc.keywords import aliases
from monarch_hpc.simulator.communication_model import USUAL_GPUS
from monarch_hpc.simulator.costs.hardware import Hardware
from monarch_hpc.simulator.costs.measuring import bind, ref_to, timed
from monarch_hpc.simulator.costs.scaling import Scaling
from monarch_hpc.simulator.messages import CallFunction, Reduce, SendTensor, first_signature, signature
from monarch_hpc.tensor.dispatch.activation import no_mesh
from monarch_hpc.torch_internals import tree_map_only


class TimingType(enum.Enum):
    CALL_FUNCTION = "call_function"
    REDUCE = "reduce"
    SEND_TENSOR = "send_tensor"
    KERNEL_LAUNCH = "kernel_launch"
    WAIT_EVENT = "wait_event"


_OF_MESSAGE = {CallFunction: TimingType.CALL_FUNCTION, Reduce: TimingType.REDUCE, SendTensor: TimingType.SEND_TENSOR}
_DEFAULTS = {TimingType.CALL_FUNCTION: 10_000, TimingType.REDUCE: 100_000, TimingType.SEND_TENSOR: 100_000}
_LOCAL_SEND, _OVERHEAD = 1_000, 500


class RuntimeEstimator:
    """The first that knows gives the time: a custom timing, `calibration`, `scaling`, `hardware`, a flat default."""

    def __init__(self, hardware: Hardware | None = None, gpus_per_host: int = USUAL_GPUS) -> None:
        self.hardware, self._gpus, self.scaling = hardware, gpus_per_host, Scaling()
        self.calibration: dict[str, int] = {}  # Nanoseconds, by signature.
        self._custom: dict[TimingType, int | Callable[..., int]] = {}

    @aliases(timings="func_or_time")
    def set_custom_timing(self, func_or_time: Mapping[TimingType, int | Callable[..., int]]) -> None:
        """Give nanoseconds, or a function for them. It gets the message, if the type has one."""
        for kind, timing in func_or_time.items():
            if not isinstance(kind, TimingType) or not (callable(timing) or isinstance(timing, int | float)):
                raise TypeError(
                    f"A custom timing maps a TimingType to nanoseconds or a function, not {kind}: {timing!r}."
                )
        self._custom.update(func_or_time)

    @aliases(work="msg")
    def get_runtime(self, msg: Any) -> int:
        """Return the nanoseconds of a message, "kernel_launch" or "wait_event"."""
        return self.estimate(msg)[0]

    def estimate(self, work: Any) -> tuple[int, str]:
        """Return the nanoseconds, and where they come from."""
        is_overhead = isinstance(work, str) and work in ("kernel_launch", "wait_event")
        kind = TimingType(work) if is_overhead else _OF_MESSAGE.get(type(work))
        if kind is None:
            raise ValueError(
                f'Only a CallFunction, Reduce, SendTensor, "kernel_launch" or "wait_event" has a time: {work!r}.'
            )
        if (custom := self._custom.get(kind)) is not None:
            time = (custom() if is_overhead else custom(work)) if callable(custom) else custom
            if not (isinstance(time, int | float) and 0 <= time < float("inf")):
                raise ValueError(f"The custom timing for {kind} gave {time!r}, which is no number of nanoseconds.")
            return round(time), "custom timings"
        for key in (signature(work), first_signature(work)) if self.calibration and not is_overhead else ():
            if key in self.calibration:
                return self.calibration[key], "calibration"
        if isinstance(work, CallFunction) and (scaled := self.scaling.nanoseconds(work)) is not None:
            return scaled, "calibrated ops of other sizes"
        if not is_overhead and self.hardware:
            return self.hardware.with_hosts_of(self._gpus).nanoseconds(work), "hardware figures"
        is_local = isinstance(work, SendTensor) and work.is_local
        return _LOCAL_SEND if is_local else _DEFAULTS.get(kind, _OVERHEAD), "flat defaults"


class RuntimeProfiler:
    """Times ops in this process. It starts no workers, so it has no use for Monarch's `port`."""

    def __init__(self, world_size: int = 8, port: int = -1) -> None:
        self.world_size = world_size
        self.cached: dict[tuple[str, tuple[int, ...]], list[tuple[Any, float]]] = {}

    @aliases(call_function="cmd")
    def profile_cmd(self, cmd: CallFunction, ranks: Sequence[int]) -> list[tuple[Any, float]]:
        """Return, for each rank, the result as `TensorRef`s, and the mean microseconds of 3 runs after 2 warm-ups."""
        if not all(0 <= rank < self.world_size for rank in ranks):
            raise ValueError(f"The ranks {list(ranks)} are not all in a world of size {self.world_size}.")
        args, kwargs = tree_map_only(torch.Tensor, ref_to, (cmd.args, cmd.kwargs))
        work = cmd._replace(args=args, kwargs=kwargs)
        key = (signature(work), tuple(ranks))
        if key not in self.cached:
            with no_mesh.activate():
                self.cached[key] = [_profile(work) for _ in ranks]
        return self.cached[key]


def _profile(work: CallFunction) -> tuple[Any, float]:
    times = []
    for _ in range(5):
        result, nanoseconds = timed(bind(work, []))
        result = tree_map_only(torch.Tensor, ref_to, result)
        times.append(nanoseconds / 1e3)
    return result, statistics.mean(times[2:])
