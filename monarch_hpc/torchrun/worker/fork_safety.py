"""Whether the forks of a process would each be like a process that had done the same imports itself."""

from __future__ import annotations

import contextlib
import os
import random
import re
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from monarch_hpc.extension import system

# NVML, which only counts GPUs, opens the last ones. CUDA itself also opens nvidia-uvm.
_SHAREABLE = re.compile(r"/dev/(null|zero|u?random|nvidiactl|nvidia[0-9]+|nvidia-caps/.*)")
_FORK_SAFE_THREADS = ("jemalloc_bg_thd",)
_HARMLESS_DRAWER = "rich.style"  # It draws the first id for links in a terminal. Lightning imports it.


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


def wait_for(child: int) -> None:
    with contextlib.suppress(ChildProcessError):  # A library may ignore SIGCHLD, or reap every child.
        os.waitpid(child, 0)


def _keeps_threads() -> bool:
    """OpenBLAS ends its threads at a fork, and starts them again when it needs them."""
    if _count_threads() == 1:
        return False
    if not (child := fork()):
        os._exit(0)
    wait_for(child)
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
        self._folder, self._argv = os.stat(".").st_ino, list(sys.argv)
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
        if os.stat(".").st_ino != self._folder:
            return "changes the working directory"
        if sys.argv != self._argv:
            return "changes the arguments"
        if any(any(signal.getitimer(kind)) for kind in (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)):
            return "sets a timer"
        if _has_children():
            return "starts a process"
        if _shares_memory():
            return "maps shared memory"
        return "starts a thread" if _keeps_threads() else ""


class ForkSeeds:
    """Gives each fork random numbers of its own. That is right only for generators that no import has used."""

    def __init__(self) -> None:
        # For each generator: what seeds it, what returns its state, and the state that it should have.
        self._all: dict[object, tuple[Callable[[], object], Callable[[], object], object]] = {}
        self._add(random, random.seed, random.getstate)
        system.when_imported("numpy.random", self._add_numpy)
        system.when_imported("torch", self._add_torch)
        system.when_imported(_HARMLESS_DRAWER, lambda _: None, self._excusing)

    @contextlib.contextmanager
    def _excusing(self) -> Iterator[None]:
        was_unused = not self.fault()
        yield
        if was_unused:
            self._add(random, random.seed, random.getstate)

    def _add(self, owner: object, seed: Callable[[], object], state: Callable[[], object]) -> None:
        self._all[owner] = seed, state, state()

    def _add_numpy(self, module: Any) -> None:
        self._add(module, module.seed, lambda: (bytes((state := module.get_state())[1]), state[2]))

    def _add_torch(self, module: Any) -> None:
        self._add(module, module.default_generator.seed, lambda: module.default_generator.get_state().tolist())

    def on_seed(self, generator: random.Random, is_unseeded: bool, may_draw: bool) -> None:
        """Hear that a library has seeded a generator of its own, from the system or with a number."""
        self._all.pop(generator, None)
        if is_unseeded:
            self._add(generator, generator.seed, tuple if may_draw else generator.getstate)

    def fault(self) -> str:
        is_used = any(state() != before for _, state, before in self._all.values())
        return "seeds or draws random numbers" if is_used else ""

    def reseed(self) -> None:
        for owner, (seed, state, _) in list(self._all.items()):
            seed()
            self._add(owner, seed, state)

    def close(self) -> None:
        self._all.clear()
