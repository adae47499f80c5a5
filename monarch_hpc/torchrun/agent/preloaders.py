"""An agent's preloaders, which it keeps from one attempt to the next for as long as they fit.

They form trees. A branch is a fork that has gone on from its parent's steps, for all ranks or for one. So a rank, or an
edited script, that needs other steps pays only from where those begin.
"""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import os
import signal
from collections.abc import Mapping, Sequence

from monarch_hpc.extension import modules
from monarch_hpc.torchrun.agent.children import AgentLink, Children, RankCommand
from monarch_hpc.torchrun.agent.environment import VARYING
from monarch_hpc.torchrun.agent.pipes import OutputPipe
from monarch_hpc.torchrun.preload import planner
from monarch_hpc.torchrun.preload.planner import PreloadPlan
from monarch_hpc.torchrun.worker import watch
from monarch_hpc.torchrun.worker.link import Message
from monarch_hpc.torchrun.worker.preloader import IMPORTS

Steps = tuple[str, ...]
_MOST_LOSSES = 3


class PreloaderHandle:
    """`settled` is done once the process waits for requests, or has ended. It may wait before its last steps."""

    def __init__(self, children: Children, command: RankCommand, steps: Steps, parent: PreloaderHandle | None) -> None:
        self._children, self.command, self.steps = children, command, steps
        self.pid, self.step, self.fault = 0, -1, ""
        self.local_rank: int | None = None  # The only one that it is for.
        self.state: Message = {}
        self.branches: list[PreloaderHandle] = []
        self.settled = asyncio.Event()
        self.output: list[bytearray] = list(map(bytearray, parent.output if parent else [b"", b""]))
        self.link, self._pipes = AgentLink(self._on_message), [OutputPipe(data.extend) for data in self.output]

    def start(self, parent: PreloaderHandle | None, **order: object) -> None:
        ends = [pipe.end for pipe in self._pipes]
        try:
            if parent:
                self.step = len(parent.steps) - bool(parent.state["pause"])
                parent.fork(self.link, ends, self.command.env, steps=self.steps, alone=self.local_rank is not None)
            else:
                self._on_start(self._children.start(self.command, self.link, ends, steps=self.steps, **order))
        finally:
            for end in ends:
                os.close(end)

    def _on_start(self, pid: int) -> None:
        self.pid, self.fault = pid, "ends its process"
        self._children.on_exit(pid, self._on_exit)

    def _on_exit(self, _: int) -> None:
        """What a library has started may hold the link open, or a port that the ranks will need."""
        self._signal(signal.SIGKILL)
        self.pid = 0
        self.link.catch_up()
        self.link.close()

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if self.pid:
                os.killpg(self.pid, number)

    def _on_message(self, message: Message | None) -> None:
        if message and "pid" in message:
            self._on_start(message["pid"])
            self.link.send(go=True)
        elif message and "done" not in message:
            self.step, self.fault = message.get("step", self.step), message.get("unsafe", self.fault)
        else:
            for pipe in self._pipes:
                pipe.drain()
                pipe.close()
            if message:
                self.state, self.steps, self.fault = message, self.steps[: message["done"]], ""
            self.settled.set()

    def fork(self, link: AgentLink, streams: Sequence[int], env: Mapping[str, str], **request: object) -> None:
        self._signal(signal.SIGCONT)  # It has the ranks' command line, so it may have been stopped with them.
        self.link.send([link.theirs.fd, *streams], env={name: env.get(name) for name in VARYING}, **request)
        link.theirs.close()

    def leads_to(self, steps: Steps, begun: int, env: Mapping[str, str]) -> bool:
        """Say whether it is on the way to these steps. While it works, only its first import tells."""
        length = len(self.steps)
        if not self.state:
            length = next((at + 1 for at in range(begun, length) if self.steps[at].startswith(IMPORTS)), length)
        same_variables = all(env.get(name) == self.command.env.get(name) for name in self.state.get("read", ()))
        return same_variables and self.steps[:length] == steps[:length]

    def has_same_files(self) -> bool:
        return all(watch.signature(path) == known for path, known in self.state.get("files", {}).items())

    def has_done(self, steps: Steps) -> bool:
        return not self.state["pause"] and set(self.state["needless"]).issuperset(steps[len(self.steps) :])

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        self.link.close()


def _common(command: RankCommand) -> RankCommand:
    return command._replace(env={name: value for name, value in command.env.items() if name not in VARYING})


def _all_in(trees: list[PreloaderHandle]) -> list[PreloaderHandle]:
    return [one for tree in trees for one in (tree, *_all_in(tree.branches))]


class Preloaders:
    def __init__(self, children: Children, program: str, is_module: bool, folder: str) -> None:
        self._children, self._program, self._is_module, self._folder = children, program, is_module, folder
        self._trunks: list[PreloaderHandle] = []
        self._used: set[PreloaderHandle] = set()
        self._warming: list[asyncio.Task[object]] = []
        self._unsafe: dict[Steps, str] = {}  # Steps whose last no preloader may take, and why.
        self._losses = 0
        self._plans: list[tuple[RankCommand, PreloadPlan]] = []
        self._libraries: tuple[str, ...] = ()
        self._steps = self._pause = ""

    def summary(self) -> str:
        """Say what is preloaded, and why no more is."""
        return self._steps + self._pause

    def pids(self) -> set[int]:
        return {one.pid for one in _all_in(self._trunks)}

    def warm_up(self, command: RankCommand, local_rank: int, more: Steps = ()) -> None:
        """Begin on a rank's imports before it is needed."""
        self._warming.append(asyncio.create_task(self._wait_for(command, local_rank, more, [])))

    async def ready_for(self, command: RankCommand, local_rank: int, more: Steps = ()) -> PreloaderHandle | None:
        """Wait for the preloader whose fork is this rank. With none, the rank is a new Python."""
        seen: list[PreloaderHandle] = []
        try:
            return await self._wait_for(command, local_rank, more, seen)
        except asyncio.CancelledError:  # An import may hang, and then the next attempt needs a new try.
            self._drop([one for one in seen if not one.settled.is_set()])
            raise

    def drop_unused(self) -> None:
        """End those that no rank has asked for since the last call."""
        while self._warming:
            self._warming.pop().cancel()
        self._drop([one for one in _all_in(self._trunks) if one not in self._used])
        self._used = set()

    def _drop(self, unwanted: list[PreloaderHandle]) -> None:
        for siblings in [self._trunks, *(one.branches for one in _all_in(self._trunks))] if unwanted else []:
            siblings[:] = [one for one in siblings if one not in unwanted]
        for one in _all_in(unwanted):
            one.close()

    def _drop_dead(self) -> None:
        dead = [one for one in _all_in(self._trunks) if not one.link.is_open]
        self._unsafe.update({one.steps[: one.step + 1]: one.fault for one in dead if one.fault})
        self._losses += any(not one.fault for one in dead)
        if self._losses >= _MOST_LOSSES:
            self._unsafe[()] = "keeps being killed"
        self._drop(dead)

    def plan(self, command: RankCommand) -> PreloadPlan:
        """Ranks that ask together share a plan, if it fits them. A later one has to read the files again."""
        words, env = command.words, command.env
        for other, plan in self._plans:
            if words == other.words and all(env.get(name) == other.env.get(name) for name in plan.variables):
                return plan
        path = modules.import_path(self._program, self._is_module, env)
        self._libraries = self._libraries or modules.library_folders(set(path[1:]) - {os.getcwd()})
        importlib.invalidate_caches()
        argv = list(words[words.index(self._program, 1) :])
        plan = planner.plan(argv, self._is_module, env, path, self._libraries, VARYING)
        self._plans.append((command, plan))
        asyncio.get_running_loop().call_soon(self._plans.clear)
        return plan

    def _safe_part(self, plan: PreloadPlan) -> PreloadPlan:
        for steps, why in self._unsafe.items():
            if plan.steps[: len(steps)] == steps:
                culprit = f"`{steps[-1]}`" if steps else "Python, as it starts or waits,"
                plan = plan.cut(max(len(steps) - 1, 0))._replace(end=f"{culprit} {why}")
        return plan

    async def _wait_for(
        self, command: RankCommand, local_rank: int, more: Steps, seen: list[PreloaderHandle]
    ) -> PreloaderHandle | None:
        """The user may edit the script during any wait, so each is followed by a new plan."""
        while True:
            self._drop_dead()
            plan = self._safe_part(self.plan(command))
            plan = self._safe_part(plan._replace(steps=plan.steps + more)) if plan.steps else plan
            self._steps = "".join(f"{step}\n" for step in plan.steps) + (plan.end and f"# No more, since {plan.end}.\n")
            if not plan.steps:
                return None
            found = self._furthest(command, local_rank, plan.steps, seen)
            if not found.settled.is_set():
                await found.settled.wait()
            elif self._is_sound(found, plan):
                return found

    def _furthest(
        self, command: RankCommand, local_rank: int, steps: Steps, seen: list[PreloaderHandle]
    ) -> PreloaderHandle:
        """Return the preloader that has done these steps, or the one to wait for, which may be new."""
        parent, siblings, owner = None, self._trunks, None
        while True:
            begun = len(parent.steps) if parent else 0
            for found in siblings:
                is_for_rank = found.local_rank == owner and (parent or _common(found.command) == _common(command))
                # A library may change the files that it reads, so one check must do for an attempt.
                if is_for_rank and found.leads_to(steps, begun, command.env):  # noqa: SIM102
                    if found in seen or found.has_same_files():
                        break
            else:
                siblings.append(found := PreloaderHandle(self._children, command, steps, parent))
                found.local_rank = owner
                found.start(parent, varying=sorted(VARYING), libraries=self._libraries, folder=self._folder)
            seen.append(found)
            self._used.add(found)
            if not found.state or found.has_done(steps):
                return found
            if pause := found.state["pause"]:
                self._pause, owner = f"# Each rank has a preloader of its own from where {pause}.\n", local_rank
            parent, siblings = found, found.branches

    def _is_sound(self, found: PreloaderHandle, plan: PreloadPlan) -> bool:
        """The script must not see a library's variable too early, and the planner knows nothing of its value."""
        for name, changed in found.state["changed"].items():
            if name in plan.variables and (step := max(changed, plan.variables[name])) < len(plan.steps):
                self._unsafe[plan.steps[: step + 1]] = f"may depend on {name}, which the script and a library both use"
                return False
        return True
