"""One attempt on one node: from the start of its ranks until nothing of them is left."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket

import psutil

from monarch_hpc.extension import system
from monarch_hpc.spmd import hosting
from monarch_hpc.torchrun.agent import children
from monarch_hpc.torchrun.agent.activity import ActivityMeter
from monarch_hpc.torchrun.agent.children import Children
from monarch_hpc.torchrun.agent.environment import NodeEnvironment
from monarch_hpc.torchrun.agent.late_import import LateImports
from monarch_hpc.torchrun.agent.output import AttemptOutput, RankOutput
from monarch_hpc.torchrun.agent.preloaders import Preloaders
from monarch_hpc.torchrun.agent.ranks import RankProcess
from monarch_hpc.torchrun.messages import NodeSample, RankEvent

_TICK = 0.5
_BLOCKED_SECONDS = 1  # For a rank in a collective to begin its handler of SIGTERM.
_STRAY_SECONDS = 2  # From SIGTERM to SIGKILL, for what the ranks have left behind.
_UNKILLABLE_SECONDS = 120


class NodeAttempt:
    def __init__(
        self,
        output: AttemptOutput,
        environment: NodeEnvironment,
        parents: Children,
        preloaders: Preloaders,
        late: LateImports | None,
    ) -> None:
        self.output, self._children, self._preloaders, self._late = output, parents, preloaders, late
        self._may_preload, self._meter = environment.may_preload, ActivityMeter()
        self._events: list[RankEvent] = []
        self._has_news, self._is_over = asyncio.Event(), False
        order, template = output.order, environment.env.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE", "")
        self.ranks = [
            RankProcess(
                order.ranks.first + local_rank,
                local_rank,
                environment.command(order, local_rank, output.error_file(local_rank)),
                RankOutput(output, local_rank, template),
                (parents, late),
                self._tell,
            )
            for local_rank in range(environment.size)
        ]
        self._starting = asyncio.create_task(self._start())
        self._ticking = asyncio.create_task(self._tick())

    async def _start(self) -> None:
        try:
            await asyncio.gather(*map(self._start_one, self.ranks))
        except Exception as error:  # Or the controller would wait for these ranks for ever.
            for rank in self.ranks:
                rank.refuse(error)
        self._preloaders.drop_unused()
        if self.output.logs and self._may_preload and not self.output.order.ranks.host:
            self.output.write(os.path.join(self.output.logs, "preloaded.txt"), os.fsencode(self._preloaders.summary()))

    async def _start_one(self, rank: RankProcess) -> None:
        parent, env = None, rank.command.env
        if self._may_preload:
            parent = await self._preloaders.ready_for(rank.command, rank.local_rank)
        if parent and self._late:
            parent = await self._late.best_of(parent, rank.command, rank.local_rank)
        if error_file := env["TORCHELASTIC_ERROR_FILE"]:
            with contextlib.suppress(OSError):  # A full disk must not keep the rank from starting.
                await asyncio.to_thread(os.makedirs, os.path.dirname(error_file), exist_ok=True)
        rank.start(parent, self.output.order.rendezvous.port)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(_TICK)
            for rank in self.ranks:
                rank.tick(_TICK)

    def _tell(self, event: RankEvent) -> None:
        self._events.append(event)
        self._has_news.set()

    async def events(self) -> list[RankEvent]:
        """Wait for news. There is none once the attempt is over."""
        if not self._is_over:
            await self._has_news.wait()
        self._has_news.clear()
        events, self._events = self._events, []
        return events

    def _processes(self) -> list[psutil.Process]:
        return children.descendants(but_for=self._preloaders.pids() | hosting.gate_pids())

    async def sample(self, insist: bool) -> NodeSample:
        living = [rank for rank in self.ranks if not rank.exited.is_set()]
        samples = await asyncio.gather(*(rank.sample(insist) for rank in living))
        loaders = set() if self._starting.done() else self._preloaders.pids()
        processes = children.descendants(hosting.gate_pids()) if loaders else self._processes()
        computing, has_moved_data = self._meter.measure(processes, sum(rank.output.printed for rank in self.ranks))
        computing -= {rank.pid for rank in living if rank.is_spinning}
        has_moved_data |= sum(map(self._meter.has_written, loaders)) > 0
        for rank, sample in zip(living, samples, strict=True):
            sample.has_written = self._meter.has_written(sample.pid) | rank.has_printed_as_wrapper()
            sample.has_computed = sample.pid in computing
            sample.is_paused |= self.output.waits_for_reader
        return NodeSample(socket.gethostname(), samples, bool(computing), has_moved_data)

    def on_timer(self, pid: int, name: str, number: int) -> None:
        """As with torchrun, the process that has set the timer gets the signal, and may handle it."""
        rank = next((rank for rank in self.ranks if rank.pid == pid), None)
        if rank and not children.catches(pid, number):
            rank.condemn(f"has passed the deadline of its timer {name!r}", number)
        elif pid in {process.pid for process in self._processes()}:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def start_no_more(self) -> None:
        self._starting.cancel()
        for rank in self.ranks:
            rank.abandon()

    async def stop(self, number: int, grace: float, finishing: int | None, are_peers_lost: bool) -> None:
        """Signal each rank's group, kill those that are left after `grace`, and return when nothing is left.

        Args:
            finishing: A rank that is on its way out, and gets no signal but the last.
            are_peers_lost: No collective can finish, so a rank that is in one will never handle the signal.
        """
        self.start_no_more()
        for rank in self.ranks:
            if rank.rank != finishing:
                rank.signal(signal.SIGKILL if rank.is_stopped() else number, whole_group=True)
        exits = asyncio.gather(*(rank.exited.wait() for rank in self.ranks))
        killing = asyncio.create_task(self._kill_blocked()) if are_peers_lost else None
        await asyncio.wait([exits], timeout=min(grace, 1e9))
        if killing:
            killing.cancel()
        await self._end_all(signal.SIGTERM if exits.done() else signal.SIGKILL)
        await exits

    async def _kill_blocked(self) -> None:
        """A handler runs only when the main thread comes back to Python."""

        async def place(rank: RankProcess) -> object:
            stack = (sample.threads[0].frames if (sample := await rank.sample()).threads else []) or [("", 0, "")]
            return system.frames.is_reported_collective(stack[-1][0]) and (stack, sample.collectives)

        await asyncio.sleep(_TICK)
        while living := [rank for rank in self.ranks if rank.is_running]:
            before = await asyncio.gather(*map(place, living))
            for rank in living:
                self._meter.has_written(rank.pid)
            await asyncio.sleep(_BLOCKED_SECONDS)
            for rank, old, new in zip(living, before, await asyncio.gather(*map(place, living)), strict=True):
                if old and old == new and not self._meter.has_written(rank.pid):
                    rank.signal(signal.SIGKILL)

    async def _end_all(self, first: int) -> None:
        """A process gives up its GPU as it ends, which is before it can be reaped."""
        loop = asyncio.get_running_loop()
        began, warned = loop.time(), set[int]()
        self._children.reap()
        while left := self._processes():
            waited = loop.time() - began
            if waited > _UNKILLABLE_SECONDS:
                raise RuntimeError(f"The process {left[0].pid} is still there {waited:.0f} s after SIGKILL.")
            for process in left:
                if waited > _STRAY_SECONDS or process.pid not in warned:
                    warned.add(process.pid)
                    with contextlib.suppress(psutil.Error):
                        process.send_signal(signal.SIGKILL if waited > _STRAY_SECONDS else first)
            await asyncio.sleep(min(0.005 + waited / 10, _TICK))
            self._children.reap()

    async def close(self) -> None:
        self._ticking.cancel()
        for rank in self.ranks:
            rank.close()
        await self.output.close()
        self._is_over = True
        self._has_news.set()
