"""An agent's preloaders, which it keeps from one attempt to the next for as long as they fit."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import os
import signal
import sys
from collections.abc import Mapping, Sequence

from monarch_hpc.torchrun.agent.children import AgentLink, Children, RankCommand
from monarch_hpc.torchrun.agent.environment import VARYING
from monarch_hpc.torchrun.agent.pipes import OutputPipe
from monarch_hpc.torchrun.preload import modules, planner
from monarch_hpc.torchrun.preload.planner import PreloadPlan
from monarch_hpc.torchrun.worker import watch
from monarch_hpc.torchrun.worker.link import Message


class PreloaderHandle:
    """`settled` is done once the process waits for requests, or has ended."""

    def __init__(self, steps: tuple[str, ...], parent: PreloaderHandle | None = None) -> None:
        self.steps, self.pid, self.step, self.fault = steps, 0, 0, "ends its process"
        self.state: Message = {}
        self.settled = asyncio.Event()
        self.output: list[bytearray] = list(map(bytearray, parent.output if parent else [b"", b""]))
        self.link, self._pipes = AgentLink(self._on_message), [OutputPipe(data.extend) for data in self.output]
        self.ends = [pipe.end for pipe in self._pipes]
        self.branches: dict[int | str, PreloaderHandle] = {}  # By local rank if it has paused, or else by module.

    def _on_message(self, message: Message | None) -> None:
        if message and "pid" in message:
            self.pid = message["pid"]
            self.link.send(go=True)
        elif message and "ready" not in message:
            self.step, self.fault = message.get("step", self.step), message.get("unsafe", self.fault)
        else:
            for pipe in self._pipes:
                pipe.drain()
                pipe.close()
            self.state = message or self.state
            self.settled.set()

    def started(self) -> None:
        while self.ends:
            os.close(self.ends.pop())

    def fork(self, link: AgentLink, streams: Sequence[int], env: Mapping[str, str], **request: object) -> None:
        self.link.send([link.theirs.fd, *streams], env={name: env.get(name) for name in VARYING}, **request)
        link.theirs.close()

    def branch(self, env: Mapping[str, str], *more: str) -> PreloaderHandle:
        new = PreloaderHandle((*self.steps, *more), self)
        new.step = self.step
        self.fork(new.link, new.ends, env, steps=more)
        new.started()
        return new

    def has_read_only(self, env: Mapping[str, str]) -> bool:
        return all(env.get(name) == value for name, value in self.state.get("read", {}).items())

    def fits(self, env: Mapping[str, str]) -> bool:
        """Say whether it lives, and all that its imports have read so far is as it was."""
        same_files = all(watch.signature(path) == known for path, known in self.state.get("files", {}).items())
        return self.link.is_open and self.has_read_only(env) and same_files

    def family(self) -> list[PreloaderHandle]:
        return [self, *(one for branch in self.branches.values() for one in branch.family())]

    def close(self) -> None:
        for one in self.family():
            if one.link.is_open and one.pid:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(one.pid, signal.SIGKILL)
            one.fault = ""
            one.link.close()


class Preloaders:
    def __init__(self, children: Children, program: str, is_module: bool, folder: str) -> None:
        self._children, self._program, self._is_module, self._folder = children, program, is_module, folder
        self._trunks: list[tuple[object, PreloaderHandle]] = []  # Each with what its ranks must have in common.
        self._used: set[PreloaderHandle] = set()
        self._unsafe: dict[tuple[str, ...], str] = {}  # Steps whose last no preloader may take, and why.
        self._libraries: tuple[str, ...] = ()
        self._steps = self._pause = ""

    def summary(self) -> str:
        """Say what is preloaded, and why no more is."""
        return self._steps + self._pause

    def pids(self) -> set[int]:
        return {one.pid for _, trunk in self._trunks for one in trunk.family() if one.link.is_open}

    def plan(self, env: Mapping[str, str]) -> PreloadPlan:
        first = os.getcwd() if self._is_module else os.path.dirname(os.path.realpath(self._program))
        given = [os.path.abspath(entry) for entry in env.get("PYTHONPATH", "").split(os.pathsep) if entry]
        path = [*given, *sys.path]
        self._libraries = self._libraries or modules.library_folders(set(path) - {first, os.getcwd()})
        importlib.invalidate_caches()
        return planner.plan(self._program, self._is_module, env, [first, *path], self._libraries, VARYING)

    def drop_unused(self) -> None:
        """End those that no rank has asked for since the last call."""
        for entry in [entry for entry in self._trunks if entry[1] not in self._used]:
            self._trunks.remove(entry)
            entry[1].close()
        self._used = set()

    def trunk_for(self, command: RankCommand, plan: PreloadPlan) -> PreloaderHandle | None:
        """Return the preloader that starts on the rank's imports, if any may."""
        refused = [len(steps) - 1 for steps in self._unsafe if plan.steps[: len(steps)] == steps]
        steps = plan.cut(min(refused, default=len(plan.steps))).steps
        ends = [f"`{known[-1]}` {why}" for known, why in self._unsafe.items() if plan.steps[: len(known)] == known]
        end = ends[-1] if ends else plan.end and f"{plan.end} may affect the imports that follow"
        self._steps = "".join(f"{step}\n" for step in steps) + (f"# No more, since {end}.\n" if end else "")
        if not steps:
            return None
        key = command._replace(env={name: value for name, value in command.env.items() if name not in VARYING})
        for common, trunk in self._trunks:
            if common == key and trunk.steps == steps[: len(trunk.steps)] and trunk.fits(command.env):
                break
        else:
            self._trunks.append((key, trunk := PreloaderHandle(steps)))
            order = {"steps": steps, "varying": sorted(VARYING), "libraries": self._libraries, "folder": self._folder}
            try:
                trunk.pid = self._children.start(command, trunk.link, trunk.ends, **order)
            finally:
                trunk.started()
        self._used.add(trunk)
        return trunk

    async def ready_for(self, command: RankCommand, plan: PreloadPlan, local_rank: int) -> PreloaderHandle | None:
        """Wait for the preloader whose fork is this rank. With none, the rank is a new Python."""
        while found := (trunk := self.trunk_for(command, plan)):
            await trunk.settled.wait()
            if trunk.link.is_open and trunk.state["pause"]:
                self._pause = f"# Each rank has a preloader of its own from where {trunk.state['pause']}.\n"
                if not (found := trunk.branches.get(local_rank)) or not found.fits(command.env):
                    if found:
                        found.close()
                    found = trunk.branches[local_rank] = trunk.branch(command.env)
                await found.settled.wait()
                if not found.has_read_only(command.env):  # It was begun for another attempt.
                    continue
            if self._is_sound(found, plan):
                return found
            trunk.close()
        return None

    def _is_sound(self, found: PreloaderHandle, plan: PreloadPlan) -> bool:
        if not found.state and found.fault:
            self._unsafe[found.steps[: found.step + 1]] = found.fault
        for name in plan.variables.intersection(changed := found.state.get("changed", {})):
            self._unsafe[found.steps[: changed[name] + 1]] = f"sets {name}, which the script uses"
            return False
        return found.link.is_open
