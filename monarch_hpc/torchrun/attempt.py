"""One start of all ranks, until they have finished or one has failed."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import math
import signal
import time
from collections.abc import Awaitable, Coroutine
from typing import Any

from monarch_hpc.actor import ActorError
from monarch_hpc.spmd.variables import HostRanks
from monarch_hpc.torchrun import causes, hangs
from monarch_hpc.torchrun.console import RankConsole
from monarch_hpc.torchrun.endings import Endings
from monarch_hpc.torchrun.messages import AttemptOrder, NodeSample, RankEvent
from monarch_hpc.torchrun.nodes import AgentLost, Node
from monarch_hpc.torchrun.options import RunOptions

_CAUSE_SECONDS = 3  # After a rank has lost a peer, for that peer's own failure to show.
_SAMPLES_PER_LIMIT, _SAMPLE_PERIODS = 5, (0.2, 5)


class Attempt:
    def __init__(self, options: RunOptions, nodes: list[Node], console: RankConsole, endings: Endings) -> None:
        self._options, self._nodes, self._console, self._endings = options, nodes, console, endings
        self.failures: list[RankEvent] = []  # In the order of their news, up to the stop.
        self.finished: list[int] = []
        self.lost: list[Node] = []
        self.hang = ""
        self.has_ended_by_itself = False  # Before any signal to stop.
        self._running: dict[int, Node] = {}
        self._started: list[Node] = []
        self._ends_at, self._news = math.inf, asyncio.Event()
        self._is_stopping = False
        self._tasks: list[asyncio.Task[Any]] = []

    # What signals do.

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> None:
        self._tasks.append(asyncio.create_task(self._guarded(work)))

    def pass_on(self, number: int, is_last_call: bool, only_if_caught: bool = False) -> None:
        for node in self._started:
            self._spawn(node.ask("pass_on", number, is_last_call, only_if_caught))

    def kill(self) -> None:
        for node in self._started:
            self._spawn(node.ask("kill"))

    def interrupt(self, delay: float = 0) -> None:
        self._ends_at = min(self._ends_at, time.monotonic() + delay)
        self._news.set()

    # Its course.

    async def _guarded(self, work: Awaitable[Any]) -> Any:
        """The loss of a node whose ranks have all finished is no failure."""
        try:
            return await work
        except AgentLost as error:
            is_needed = error.node in self._running.values() or error.node not in self._started
            if is_needed and error.node not in self.lost:
                self.lost.append(error.node)
                self.interrupt()
        except Exception:
            self.interrupt()
            raise

    async def run(self, number: int) -> None:
        try:
            await self._start(number)
            watching = asyncio.create_task(self._guarded(self._watch()))
            await asyncio.sleep(0)  # Python warns of a coroutine whose task is cancelled before it has begun.
            while self._running and (left := self._ends_at - time.monotonic()) > 0:
                self._news.clear()
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._news.wait(), None if left == math.inf else left)
            if not watching.cancel():
                watching.result()
            if self._running and self.failures and not self.lost and causes.is_secondary(self.cause):
                await self._look_for_cause()
        finally:
            await self._stop()

    async def _start(self, number: int) -> None:
        first, *others = nodes = self._nodes
        try:
            info = await self._guarded(first.ask("serve_store", [node.procs for node in others]))
        except ActorError:  # One of the others may have died.
            await asyncio.gather(*(self._guarded(node.ask("ping")) for node in others))
            if not self.lost:
                raise
        if self.lost or self._endings.stop_signal or self._endings.warning:
            return
        sizes = [node.facts.size for node in nodes]

        async def start(node: Node, ranks: HostRanks) -> None:
            self._running.update(dict.fromkeys(range(ranks.first, ranks.first + ranks.size), node))
            self._started.append(node)
            await node.ask("start", AttemptOrder(number, ranks, info))
            self._spawn(self._follow_events(node))
            self._spawn(self._follow_output(node))

        places = zip(nodes, itertools.accumulate(sizes, initial=0), sizes, strict=False)
        await asyncio.gather(*(
            self._guarded(start(node, HostRanks(offset, size, sum(sizes), host, len(nodes))))
            for host, (node, offset, size) in enumerate(places)
        ))  # fmt: skip

    async def _follow_output(self, node: Node) -> None:
        while chunks := await node.ask("output"):
            await self._console.show(chunks)

    async def _follow_events(self, node: Node) -> None:
        while events := await node.ask("events"):
            for event in events:
                self._on_event(event)
            self._news.set()

    def _on_event(self, event: RankEvent) -> None:
        if event.has_exited and not self._is_stopping:
            del self._running[event.rank]
        if known := next((one for one in self.failures if one.rank == event.rank), None):
            known.error_file = event.error_file
            known.status = known.status if event.status in (0, 128 + signal.SIGKILL) else event.status
        elif self._is_stopping and not self._endings.stop_signal:
            return
        elif not event.status:
            self.finished.append(event.rank)
        else:
            self.failures.append(event)
            if self._endings.warning:  # The others may be saving.
                left = self._endings.deadline - time.monotonic()
                self.interrupt(self._options.shutdown_timeout + (left if left < math.inf else 0))
            else:
                self.interrupt(_CAUSE_SECONDS * causes.is_secondary(event))

    async def _stop(self) -> None:
        self._is_stopping, asked = True, self._endings.stop_signal
        self.has_ended_by_itself = not asked
        raising = self.cause.rank if self.failures and self.cause.traceback and not (self.lost or asked) else None
        number = signal.SIGTERM if asked in (0, signal.SIGPIPE) else asked  # Python ignores SIGPIPE.
        order = number, self._options.shutdown_timeout, raising, bool(self.lost or self.hang)

        async def stop(node: Node) -> None:
            try:
                await node.ask("finish", *order)
            except ActorError as error:
                node.is_unfit, node.lost = True, str(error.exception)
                self.lost.append(node)

        await asyncio.gather(*(self._guarded(stop(node)) for node in self._started))
        self._started = []
        await asyncio.gather(*self._tasks)

    @property
    def cause(self) -> RankEvent:
        return causes.first_cause(self.failures)

    # Hangs.

    async def _sample(self, insist: bool = False) -> list[NodeSample]:
        nodes = dict.fromkeys(self._running.values())
        return list(filter(None, await asyncio.gather(*(self._guarded(node.ask("sample", insist)) for node in nodes))))

    async def _look_for_cause(self) -> None:
        """The culprit has not exited. It may be in a long `finally`, or be stuck."""
        running = [rank for node in await self._sample(insist=True) for rank in node.ranks]
        known = {event.rank for event in self.failures}
        self.failures += [rank.failure for rank in running if rank.failure and rank.rank not in known]
        if causes.is_secondary(self.cause) and not self.finished and any(rank.rank not in known for rank in running):
            self.hang = "".join(await self._stacks("Other ranks were still running."))

    async def _stacks(self, opening: str) -> tuple[str, str]:
        odd, text = hangs.describe(await self._sample(insist=True), self._options.program.script, self.finished)
        return opening + odd, f"\n{text}"

    async def _watch(self) -> None:
        """Time is counted in samples, so a suspension of the job or of this process does not count."""
        limit, report = self._options.hang_timeout, self._options.hang_report
        shortest, longest = _SAMPLE_PERIODS
        period = min(max(min(limit, report) / _SAMPLES_PER_LIMIT, shortest), longest)
        before, still, has_reported = list[NodeSample](), 0, False
        while min(limit, report) < math.inf and not self._endings.warning:
            await asyncio.sleep(period)
            now = await self._sample()
            still, before = 0 if hangs.has_progressed(before, now) else still + 1, now
            if has_reported and not still:
                has_reported, report = False, report * 2  # It was only slow, and will be again.
                self._console.say("the ranks are making progress again.")
            if still * period >= limit and not self._endings.warning:
                self.hang = "".join(await self._stacks(f"no rank has made progress for {limit:g} s (--hang-timeout)."))
                return self.interrupt()
            if still * period >= report and not has_reported:
                has_reported = True
                heading, text = await self._stacks(f"no rank has made progress for {report:g} s.")
                advice = (
                    ""
                    if limit < math.inf
                    else "\nThe job is left to run. To end or restart it then, add --hang-timeout."
                )
                self._console.say(heading + text + advice)
