"""Makes "cuda" mean a proc's own GPU.

CUDA's current device belongs to a thread, and begins as GPU 0. Setting it starts CUDA, which takes memory, fixes the
visible devices and spoils forks. So nothing is set until the program has torch start CUDA, on whichever thread. Then
each thread sets its device before it goes on, and each later thread as it begins.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from monarch_hpc.runtime.base import imports
from monarch_hpc.runtime.proc import threads

_VISIBLE = "CUDA_VISIBLE_DEVICES"


class _Placement:
    def __init__(self) -> None:
        self.place = 0  # Among the procs of the host. With more procs than GPUs, it wraps around.
        self.is_left_to_program = self.has_started = False
        self.lock = threading.Lock()
        self.waiting: dict[int, list[Callable[[], None]]] = {}  # By thread.


_state = _Placement()  # CUDA's own state is the whole process's too.


def assign(place: int, per_host: int) -> None:
    """Call this in a new proc, before it has other threads."""
    devices = os.environ.get(_VISIBLE, "").split(",")
    if per_host > 1 and any(device.strip().startswith("MIG-") for device in devices):
        os.environ[_VISIBLE] = devices[place % len(devices)].strip()  # CUDA shows a process only its first slice.
    elif place:
        _state.place = place
        _add_action(_select_own)
        thread: Any = threading.Thread
        begin = thread._bootstrap_inner

        def begin_on_own_gpu(self: threading.Thread) -> None:
            with once_cuda_runs(_select_own):
                begin(self)

        thread._bootstrap_inner = begin_on_own_gpu


def leave_to_program() -> None:
    """Let threads begin on GPU 0 from now on, as they do under `torchrun`."""
    _state.is_left_to_program = True


def own_place() -> int:
    """Return this proc's place among those of its host, which chooses its GPU."""
    return _state.place


def select(place: int) -> None:
    """Set this thread's device, unless the program has done so through another library."""
    cuda = sys.modules["torch.cuda"]
    if place and cuda.current_device() == 0:
        cuda.set_device(place % cuda.device_count())


def _select_own() -> None:
    if not _state.is_left_to_program:
        select(_state.place)


@contextlib.contextmanager
def once_cuda_runs(action: Callable[[], None]) -> Iterator[None]:
    """Within this block, have this thread do something before its first use of CUDA."""
    _add_action(action)
    try:
        yield
    finally:
        with _state.lock:
            _state.waiting.pop(threads.handle(), None)


def _add_action(action: Callable[[], None]) -> None:
    _watch_torch()
    with _state.lock:
        _state.waiting.setdefault(threads.handle(), []).append(action)
        is_due = _state.has_started
    if is_due:
        _catch_up_quietly()


@functools.cache
def _watch_torch() -> None:
    os.register_at_fork(after_in_child=_on_fork)
    # Torch runs this as it starts CUDA, and before the seeds that it has put off, which go to the current device.
    imports.when_imported("torch.cuda", lambda cuda: cuda._lazy_call(_on_start))


def _on_start() -> None:
    with _state.lock:
        if not _state.has_started:  # Torch tries again after a failure.
            _state.has_started = True
            threads.summon([other for other in _state.waiting if other != threads.handle()], _catch_up_quietly)
    _catch_up()


def _catch_up() -> None:
    for action in _state.waiting.get(threads.handle(), ()):
        action()
    _state.waiting.pop(threads.handle(), None)


def _catch_up_quietly() -> None:
    """This runs amid code that may have nothing to do with CUDA. If the GPU is broken, its real users will hear."""
    with contextlib.suppress(Exception):
        _catch_up()


def _on_fork() -> None:
    """A child has no other threads, and cannot use a CUDA that its parent has started."""
    own = threads.handle()
    _state.lock, _state.has_started = threading.Lock(), False
    _state.waiting = {own: _state.waiting.get(own, [])}
