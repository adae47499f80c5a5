"""The agent's endpoints. It has the main thread of its proc, and so the proc's signals."""

from __future__ import annotations

import asyncio
import math
import os
import pickle
import re
import signal
import socket
import tempfile
import time
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from monarch_hpc.actor import Actor, ProcMesh, concurrent_endpoint
from monarch_hpc.errors import UsageError
from monarch_hpc.extension import process, system
from monarch_hpc.extension.inspection import ProcStats
from monarch_hpc.spmd import hosting
from monarch_hpc.spmd.variables import HostRanks
from monarch_hpc.torchrun.agent import children, environment
from monarch_hpc.torchrun.agent.attempt import NodeAttempt
from monarch_hpc.torchrun.agent.late_import import LateImports
from monarch_hpc.torchrun.agent.output import AttemptOutput
from monarch_hpc.torchrun.agent.preloaders import Preloaders
from monarch_hpc.torchrun.agent.timers import FileTimers
from monarch_hpc.torchrun.messages import (
    TASK_VARIABLE,
    AttemptOrder,
    Launcher,
    NodeSample,
    OutputChunk,
    RankEvent,
    RunSetup,
)
from monarch_hpc.torchrun.options import Streams

_SAME_SIGNAL = 5  # The seconds within which a signal that this proc has got is the one that is passed on to it.
_STACKS_PATIENCE = 0.3


class NodeFacts(NamedTuple):
    hostname: str
    size: int  # How many ranks it runs.
    cores: int
    sets_threads: bool


def _own_launcher(first: Launcher) -> Launcher:
    """Under srun, each node's ranks inherit from the task that is there, as they do with torchrun."""
    if not (path := os.environ.pop(TASK_VARIABLE, "")):
        return first
    own: Launcher = pickle.loads(Path(path).read_bytes())
    return replace(own, options=replace(own.options, run_id=first.options.run_id))


class RankAgent(Actor):
    _attempt: NodeAttempt

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()

    def __stacks__(self) -> Future[list[ProcStats]]:
        async def of_ranks() -> list[ProcStats]:
            living = [rank for rank in self._attempt.ranks if not rank.exited.is_set()]
            samples = await asyncio.gather(*(rank.sample(patience=_STACKS_PATIENCE) for rank in living))
            return [sample.as_proc(self._setup.launcher.options.program.script) for sample in samples]

        return asyncio.run_coroutine_threadsafe(of_ranks(), self._loop)

    @concurrent_endpoint
    async def prepare(self, setup: RunSetup, host: int, hosts: int) -> NodeFacts:
        """Check this node, and begin on the imports. `host` is its likely place, for a spare too."""
        self._setup = setup = setup._replace(launcher=_own_launcher(setup.launcher))
        launcher, options, loop = setup.launcher, setup.launcher.options, self._loop
        if os.path.isdir(launcher.cwd):
            os.chdir(launcher.cwd)
        self._environment = node = environment.NodeEnvironment(launcher)
        self._private = os.path.join(process.folder(), f"torchrun-{os.getpid()}")
        os.mkdir(self._private)
        self._children = children.Children(environment.open_stdin(launcher), options.signals)
        self._preloaders = Preloaders(self._children, options.program.script, options.program.is_module, self._private)
        self._late = LateImports(self._preloaders) if setup.may_restart else None
        self._signalled: dict[int, float] = {}
        for number in system.WARNINGS if "SLURM_JOB_ID" in os.environ else ():
            loop.add_signal_handler(number, lambda one: self._signalled.update({one: time.monotonic()}), number)
        self._timers = None
        if node.env.get("TORCHELASTIC_ENABLE_FILE_TIMER") == "1":
            path = node.env.setdefault("TORCHELASTIC_TIMER_FILE", f"{self._private}/timers")
            self._timers = FileTimers(path, lambda *expired: self._attempt.on_timer(*expired))
        self._log_dir = self._choose_log_dir()
        if node.may_preload:
            ranks = HostRanks(host * node.size, node.size, hosts * node.size, host, hosts)
            guess = AttemptOrder(0, ranks, hosting.RendezvousInfo("127.0.0.1", 0, "", True))
            for local_rank in range(node.size):
                self._preloaders.warm_up(node.command(guess, local_rank, ""), local_rank)
            await asyncio.sleep(0)  # The first preloader starts before the answer goes.
        return NodeFacts(socket.gethostname(), node.size, len(os.sched_getaffinity(0)), node.sets_threads)

    def _choose_log_dir(self) -> str:
        """Return this node's folder in torchrun's layout, if the user has asked for files."""
        options = self._setup.launcher.options
        wants_files = options.log_dir or (options.redirects, options.tee) != (Streams(), Streams())
        if not wants_files or options.log_dir == os.devnull:
            return ""
        parent = options.log_dir or self._setup.logs or tempfile.gettempdir()
        try:
            os.makedirs(parent, exist_ok=True)
            tempfile.TemporaryFile(dir=parent).close()
        except OSError as error:
            raise UsageError(
                f"Cannot write logs in {parent} on {socket.gethostname()}: {error.strerror}. Give another --log-dir."
            ) from None
        name = re.sub(r"[^\w.-]", "_", options.run_id)[:100]
        return os.path.join(parent, f"{name}_{os.urandom(4).hex()}")

    @concurrent_endpoint
    async def ping(self) -> None:
        """Show that this agent lives."""

    @concurrent_endpoint
    async def serve_store(self, others: list[ProcMesh]) -> hosting.RendezvousInfo:
        return await asyncio.to_thread(hosting.serve_store, others, self._setup.launcher.options.master_port)

    @concurrent_endpoint
    async def start(self, order: AttemptOrder) -> None:
        output = AttemptOutput(self._setup, order, self._log_dir, self._private)
        self._attempt = NodeAttempt(output, self._environment, self._children, self._preloaders, self._late)

    @concurrent_endpoint
    async def events(self) -> list[RankEvent]:
        return await self._attempt.events()

    @concurrent_endpoint
    async def output(self) -> list[OutputChunk]:
        return await self._attempt.output.take()

    @concurrent_endpoint
    async def sample(self, insist: bool) -> NodeSample:
        return await self._attempt.sample(insist)

    def _has_had(self, number: int) -> bool:
        """Some sites signal every process of a job. Then the ranks have had this one, and a second may spoil a save."""
        return time.monotonic() - self._signalled.get(number, -math.inf) < _SAME_SIGNAL

    @concurrent_endpoint
    async def pass_on(self, number: int, is_last_call: bool, only_if_caught: bool) -> None:
        """Signal the ranks, and not their DataLoaders' workers, which they need to go on.

        Args:
            is_last_call: The job is about to end, so ranks that have not started never do.
        """
        if is_last_call:
            self._attempt.start_no_more()
        if "SLURM_JOB_ID" in os.environ:
            await asyncio.sleep(0.05)  # SLURM signals one process after another.
        for rank in [] if self._has_had(number) else self._attempt.ranks:
            if not only_if_caught or children.catches(rank.pid, number):
                rank.signal(number)

    @concurrent_endpoint
    async def kill(self) -> None:
        self._attempt.start_no_more()
        for rank in self._attempt.ranks:
            rank.signal(signal.SIGKILL, whole_group=True)

    @concurrent_endpoint
    async def finish(self, number: int, grace: float, finishing: int | None, are_peers_lost: bool) -> None:
        """See `NodeAttempt.stop`. The signal 0 is none."""
        try:
            await self._attempt.stop(0 if self._has_had(number) else number, grace, finishing, are_peers_lost)
        finally:
            await self._attempt.close()
        if self._timers:
            self._timers.clear()
