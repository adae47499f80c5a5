"""A Python that imports a script's libraries once, and then forks for each rank of each attempt.

If a library asks for something that differs among ranks, such as `RANK`, the preloader pauses in the middle of that
import. Its forks are then preloaders for one rank each, which finish the imports. If a library does what no fork may
follow, the preloader exits, and the agent goes on from an earlier one, short of that library.
"""

from __future__ import annotations

import atexit
import contextlib
import gc
import importlib.util
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable
from typing import NoReturn

from monarch_hpc.extension import system
from monarch_hpc.torchrun.worker.fork_safety import ForkCheck, ForkSeeds, fork, wait_for
from monarch_hpc.torchrun.worker.link import Message, RankLink
from monarch_hpc.torchrun.worker.probe import lacks_late_module
from monarch_hpc.torchrun.worker.watch import ImportWatch

IMPORTS = ("import ", "from ")  # How the steps that import begin. The others do as the script does between its imports.
WROTE_FILES = "# The script may have written files."
_TOGETHER, _MOST_TOGETHER = 0.002, 32
_MANY_MODULES = 300


class Preloader:
    def __init__(self, link: RankLink, order: Message, handlers: dict[str, Callable[..., object]]) -> None:
        self._link, self._steps, self._agent = link, order["steps"], os.getppid()
        self._check, self._seeds = ForkCheck(), ForkSeeds()
        self._watch = ImportWatch(order, handlers, self._seeds, self._pause, self._give_up)
        self._begun = 0  # The number of steps that have begun.
        self._modules = len(sys.modules)  # Their number when this process was forked or started.
        self._originals: dict[str, str | None] = {}  # Of the variables that the script sets.
        self._added: list[str] = []  # What the script adds to the import path.
        self._changed: dict[str, int] = {}  # The step in which a library has set each variable.

    def watch_start(self) -> None:
        """The rest of Python's start is like an import, since it may run the user's `sitecustomize`."""
        # SLURM may send these to every process.
        self._blocked = set(system.WARNINGS) - signal.pthread_sigmask(signal.SIG_BLOCK, system.WARNINGS)
        gc.disable()
        self._watch.install()
        self._first_env = self._watch.environment()
        self._watch.begin_step(is_import=True)

    def run(self, program: str) -> tuple[RankLink, Message]:
        """Return only in a new rank, with its link and the request for it."""
        self._watch.is_on = self._watch.is_starting = False
        self._changed = dict.fromkeys(self._changes(self._first_env), -1)
        self._require_safety()
        main = vars(sys.modules["__main__"])
        if sys.argv[0] != "-m":
            main["__file__"] = program
        while True:
            self._take(self._steps[self._begun])
            if self._should_wait() and not (request := self._serve())["steps"]:
                break
        self._watch.remove()
        self._seeds.close()
        main.pop("__file__", None)
        self._undo_script(request["env"])
        importlib.invalidate_caches()
        gc.enable()
        atexit.register(gc.unfreeze)  # Or `__main__` is never collected, and a file that it holds is never flushed.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, self._blocked)
        return self._link, request

    def _should_wait(self) -> bool:
        """Leave the rest to a fork where this process's work is worth keeping, and where ranks are likely to differ."""
        last, *rest = self._steps[self._begun - 1 :]
        is_worth_keeping = len(sys.modules) - self._modules >= _MANY_MODULES
        return not rest or (last.startswith(IMPORTS) and (is_worth_keeping or rest[0].startswith("os.environ")))

    def _take(self, step: str) -> None:
        self._link.send(step=self._begun)
        self._begun += 1
        path, modules, env = list(sys.path), len(sys.modules), self._watch.environment()
        self._watch.may_read_files &= step != WROTE_FILES
        self._watch.begin_step(is_import := step.startswith(IMPORTS))
        try:
            exec(step, {"__name__": "__main__", "importlib": importlib, "os": os, "sys": sys, "warnings": warnings})
        except BaseException as error:  # Each rank will meet this itself, and show it.
            self._give_up(f"raises {type(error).__name__}")
        self._watch.is_on = False
        if not is_import:
            self._originals = {name: env.get(name) for name in self._changes(env)} | self._originals
            self._added += [entry for entry in sys.path if sys.path.count(entry) > path.count(entry)][:1]
            return
        self._changed = dict.fromkeys(self._changes(env), self._begun - 1) | self._changed
        if self._added and sys.path[0] != path[0]:
            self._give_up("changes the order of the import path, as the script does")
        if len(sys.modules) > modules:
            self._require_safety()

    def _changes(self, before: dict[str, str]) -> set[str]:
        return {name for name, _ in before.items() ^ self._watch.environment().items()} - self._watch.varying

    def _require_safety(self) -> None:
        if fault := self._seeds.fault() or self._watch.fault() or self._check.fault():
            self._give_up(fault)

    def _undo_script(self, env: dict[str, str | None]) -> None:
        """The script will do all that again, and may look first."""
        _set(self._originals | env)
        for entry in self._added:
            if entry in sys.path:
                sys.path.remove(entry)

    def _give_up(self, why: str) -> NoReturn:
        self._link.send(unsafe=why)
        os._exit(0)

    def _pause(self, why: str) -> None:
        self._require_safety()
        self._serve(why)

    def _serve(self, pause: str = "") -> Message:
        """Fork for each request, and return it in the new process."""
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):  # A library may have replaced it.
                stream.flush()
        gc.freeze()  # Or the first collection in each rank would copy every page of the heap.
        needless = [step for step in self._steps[self._begun :] if _is_needless(step)]
        state = {"done": self._begun, "pause": pause, "needless": needless, "lacks_late": lacks_late_module()}
        if not self._link.send((), changed=self._changed, **state, **self._watch.findings()):
            self._give_up("reads too many files")
        while requests := self._receive_all():
            if not (middle := fork()):
                for request in requests:
                    if not fork():
                        _close_all([other for other in requests if other is not request])
                        return self._become(request)
                os._exit(0)
            _close_all(requests)
            wait_for(middle)
        os._exit(0)

    def _receive_all(self) -> list[Message]:
        """A node's requests come together, and can share the fork in the middle."""
        requests: list[Message] = []
        while (not requests or self._link.is_readable(_TOGETHER)) and (request := self._link.receive()):
            requests.append(request)
            if len(requests) == _MOST_TOGETHER:
                break
        return requests

    def _become(self, request: Message) -> Message:
        """The process in the middle leaves this one to the agent, which so gets its status."""
        self._link.close()
        link, *streams = request["fds"]
        self._link = RankLink(link)
        for target, fd in enumerate(streams, 1):
            os.dup2(fd, target)
            os.close(fd)
        os.setsid()
        _set({name: value for name, value in request["env"].items() if name in self._watch.varying})
        self._steps, self._modules = request["steps"], len(sys.modules)
        if request.get("alone"):
            self._watch.split()
        self._seeds.reseed()
        self._check.note_descriptors()
        deadline = time.monotonic() + 60
        while os.getppid() != self._agent and time.monotonic() < deadline:
            time.sleep(0.0005)
        system.die_with_parent()
        self._link.send(pid=os.getpid())
        if os.getppid() != self._agent or not self._link.receive():  # The attempt may be over already.
            os._exit(0)
        return request


def _is_needless(step: str) -> bool:
    """Say whether a step only imports what is there already."""
    words = step.replace(",", "").split()
    module = sys.modules.get(words[1]) if step.startswith(IMPORTS) else None
    return module is not None and all(name in getattr(module, "__dict__", ()) for name in words[3:])


def _close_all(requests: list[Message]) -> None:
    for request in requests:
        for fd in request["fds"]:
            os.close(fd)


def _set(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
