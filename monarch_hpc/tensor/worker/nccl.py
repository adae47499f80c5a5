"""What NCCL needs in order to behave as gloo does.

Its collectives are kernels that spin until their peers come. A lost peer raises nothing, an abort leaves garbage in the
result, and two ranks that launch two collectives in opposite orders can deadlock. So a stream waits for the end of each
collective, and the streams of a worker take turns in the order of their commands, which is the same on all ranks.
"""

from __future__ import annotations

import functools
import os
import threading
from collections import deque
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from monarch_hpc.tensor.worker import shared

# Torch reads these as it makes a group. By default its watchdog ends the process at an error, and polls the store.
_SETTINGS = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_DUMP_ON_TIMEOUT": "0"}


@functools.cache
def is_available() -> bool:
    return dist.is_nccl_available() and torch.cuda.device_count() > 0


def new_backend(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    """Return one that another thread may abort. The program's own groups keep their settings."""
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    options.config.blocking = int(torch.cuda.nccl.version()[:2] == (2, 26))  # That release can hang otherwise.
    with shared.state.nccl_lock:
        before = {name: os.environ.get(name) for name in _SETTINGS}
        os.environ.update(_SETTINGS)
        try:
            return dist.ProcessGroupNCCL(dist.PrefixStore("nccl", store), rank, size, options)
        finally:
            for name, value in before.items():
                os.environ.pop(name) if value is None else os.environ.update({name: value})


class Turn:
    """A place in a worker's one order of launches. `begin` and `end` are items for a stream."""

    def __init__(self, before: threading.Event) -> None:
        self._before, self.over = before, threading.Event()

    def begin(self, _: Any = None) -> None:
        self._before.wait()

    def end(self, _: Any = None) -> None:
        self.over.set()


class Turns:
    def __init__(self) -> None:
        self._last = threading.Event()
        self._last.set()
        self._open: deque[Turn] = deque()

    def take(self) -> Turn:
        turn = Turn(self._last)
        self._last = turn.over
        while self._open and self._open[0].over.is_set():
            self._open.popleft()
        self._open.append(turn)
        return turn

    def close(self) -> None:
        for turn in self._open:
            turn.end()
