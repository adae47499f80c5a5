"""A Python that imports a script's libraries once, and then forks for each rank of each attempt.

If a library asks for something that differs among ranks, such as `RANK`, the preloader pauses in the middle of that
import. Its forks are then preloaders for one rank each, which finish the imports. If a library does what no fork may
follow, the preloader exits, and the agent starts one that stops short of that library.
"""

from __future__ import annotations

import gc
import importlib
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable
from typing import NoReturn

from monarch_hpc.extension import system
from monarch_hpc.torchrun.worker.fork_safety import ForkCheck, ForkSeeds, fork
from monarch_hpc.torchrun.worker.link import Message, RankLink
from monarch_hpc.torchrun.worker.watch import ImportWatch

IMPORTS = ("import ", "from ")  # How the steps that import begin. The others do as the script does between its imports.
WROTE_FILES = "# The script may have written files."
_TOGETHER, _MOST_TOGETHER = 0.002, 32


class Preloader:
    def __init__(self, link: RankLink, order: Message, handlers: dict[str, Callable[..., object]]) -> None:
        self._link, self._steps, self._agent = link, order["steps"], os.getppid()
        self._watch = ImportWatch(order, handlers, self._pause, self._give_up)
        self._check, self._seeds = ForkCheck(), ForkSeeds()
        self._originals: dict[str, str | None] = {}  # Of the variables that the script sets.
        self._added: list[str] = []  # What the script adds to the import path.
        self._changed: dict[str, int] = {}  # The step in which a library has set each variable.

    def run(self, program: str) -> tuple[RankLink, Message]:
        """Return only in a new rank, with its link and the request for it."""
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, system.WARNINGS)  # SLURM may send them to every process.
        main = vars(sys.modules["__main__"])
        if sys.argv[0] != "-m":
            main["__file__"] = program
        gc.disable()
        with self._watch:
            done = 0
            while done < len(self._steps):
                self._take(done)
                done += 1
                if done == len(self._steps):
                    self._steps += (request := self._serve())["steps"]
        main.pop("__file__", None)
        self._undo_script(request["env"])
        importlib.invalidate_caches()
        gc.enable()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return self._link, request

    def _take(self, index: int) -> None:
        self._link.send(step=index)
        step, path, modules = self._steps[index], list(sys.path), len(sys.modules)
        env = self._watch.environment()
        self._watch.is_on = step.startswith(IMPORTS)
        self._watch.may_read_files &= step != WROTE_FILES
        try:
            exec(step, {"__name__": "__main__", "os": os, "sys": sys, "warnings": warnings})
        except BaseException as error:  # Each rank will meet this itself, and show it.
            self._give_up(f"raises {type(error).__name__}")
        self._watch.is_on, now = False, self._watch.environment()
        changed = {name for name, _ in env.items() ^ now.items()} - self._watch.varying
        if step.startswith(IMPORTS):
            self._changed = dict.fromkeys(changed, index) | self._changed
            if len(sys.modules) > modules and (fault := self._check.fault()):
                self._give_up(fault)
        else:
            self._originals = {name: env.get(name) for name in changed} | self._originals
            self._added += [entry for entry in sys.path if sys.path.count(entry) > path.count(entry)][:1]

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
        if fault := self._check.fault():
            self._give_up(fault)
        self._serve(why)

    def _serve(self, pause: str = "") -> Message:
        """Fork for each request, and return it in the new process."""
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        gc.freeze()  # Or the first collection in each rank would copy every page of the heap.
        self._seeds.note_seeded()
        self._link.send(ready=True, pause=pause, changed=self._changed, **self._watch.findings())
        while requests := self._receive_all():
            if not (middle := fork()):
                for request in requests:
                    if not fork():
                        _close_all([other for other in requests if other is not request])
                        return self._become(request)
                os._exit(0)
            _close_all(requests)
            os.waitpid(middle, 0)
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
