"""Whether the forks of a process would each be like a process that had done the same imports itself."""

from __future__ import annotations

import contextlib
import os
import random
import re
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from monarch_hpc.extension import system

# NVML, which only counts GPUs, opens the last ones. CUDA itself also opens nvidia-uvm.
_SHAREABLE = re.compile(r"/dev/(null|zero|u?random|nvidiactl|nvidia[0-9]+|nvidia-caps/.*)")
_FORK_SAFE_THREADS = ("jemalloc_bg_thd",)


def _descriptors() -> set[str]:
    found = set()
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            found.add(f"{fd} {os.readlink(f'/proc/self/fd/{fd}')}")
    return found


def _count_threads() -> int:
    names = []
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/comm", "rb") as file:
            names.append(os.fsdecode(file.read().strip()))
    return sum(name not in _FORK_SAFE_THREADS for name in names)


def fork() -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python warns of any thread, and the harmless ones are known here.
        return os.fork()


def _keeps_threads() -> bool:
    """OpenBLAS ends its threads at a fork, and starts them again when it needs them."""
    if _count_threads() == 1:
        return False
    if not (child := fork()):
        os._exit(0)
    os.waitpid(child, 0)
    for _ in range(20):
        if _count_threads() == 1:
            return False
        time.sleep(0.001)
    return True


def _has_children() -> bool:
    with contextlib.suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return True
    return False


def _shares_memory() -> bool:
    with open("/proc/self/maps", "rb") as file:
        return b" rw-s " in file.read()


class ForkCheck:
    def __init__(self) -> None:
        self.note_descriptors()

    def note_descriptors(self) -> None:
        self._own = _descriptors()

    def fault(self) -> str:
        """Return what the imports have done that rules a fork out, or nothing."""
        is_initialized = getattr(sys.modules.get("torch.cuda"), "is_initialized", None)
        if is_initialized and is_initialized():
            return "starts CUDA"
        for opened in sorted(_descriptors() - self._own):
            if not _SHAREABLE.fullmatch(path := opened.partition(" ")[2]):
                return f"leaves {path} open"
        if _has_children():
            return "starts a process"
        if _shares_memory():
            return "maps shared memory"
        return "starts a thread" if _keeps_threads() else ""


class _Generator:
    """A library's global generator. Its `mark` stays the same for hundreds of draws, and changes with a seed."""

    def __init__(self, seed: Callable[[], object], mark: Callable[[], object]) -> None:
        self._seed, self._mark = seed, mark
        self.reseed()

    def reseed(self) -> None:
        self._seed()
        self._unseeded = self._mark()

    def is_seeded(self) -> bool:
        return self._mark() != self._unseeded


class ForkSeeds:
    """Gives each fork random numbers of its own, except where an import has chosen a seed."""

    def __init__(self) -> None:
        self._python = _Generator(lambda: _seed_twister(random), lambda: random.getstate()[1][:-1])
        self._all = [self._python]
        system.when_imported("numpy.random", self._add_numpy)
        system.when_imported("torch", self._add_torch)

    def _add_numpy(self, module: Any) -> None:
        self._all.append(_Generator(partial(_seed_twister, module), lambda: module.get_state()[1].tobytes()))

    def _add_torch(self, module: Any) -> None:
        self._all.append(_Generator(module.default_generator.seed, module.initial_seed))

    def note_seeded(self) -> None:
        self._unseeded = [one for one in self._all if not one.is_seeded()]
        self._state = random.getstate()

    def reseed(self) -> None:
        """Call this after the fork, at which Python's generator has lost its state."""
        random.setstate(self._state)
        for one in self._unseeded:
            one.reseed()


def _seed_twister(module: Any) -> None:
    """The first draw of a Mersenne Twister replaces its key."""
    module.seed()
    module.random()
