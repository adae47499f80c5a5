"""A run's attempts, and what follows each: the end, a restart or a requeue."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
from collections.abc import Mapping, Sequence
from dataclasses import replace

from monarch_hpc import actor
from monarch_hpc.actor import HostMesh
from monarch_hpc.launch import processes
from monarch_hpc.launch.store import Server, status
from monarch_hpc.torchrun import causes, console
from monarch_hpc.torchrun.attempt import Attempt
from monarch_hpc.torchrun.endings import Endings
from monarch_hpc.torchrun.ledger import Ledger
from monarch_hpc.torchrun.messages import Launcher, RunSetup
from monarch_hpc.torchrun.nodes import Node, NodeSet


def supervise(
    launcher: Launcher, hosts: Sequence[HostMesh], least: int, most: int, server: Server | None, notice: float | None
) -> int:
    """Run the script on up to `most` of the hosts, and return its status. The others are spares."""
    actor.unhandled_fault_hook = lambda failure: None  # Each shows in a call to an agent.
    options = launcher.options
    run_id = options.run_id or (server and server.job_id) or os.environ.get("SLURM_JOB_ID") or os.urandom(16).hex()
    launcher = replace(launcher, options=replace(options, run_id=run_id))
    may_restart = bool(options.max_restarts) or len(hosts) > least
    setup = RunSetup(launcher, console.facts(), str(server.logs) if server else "", os.urandom(4).hex(), may_restart)

    async def main() -> int:
        return await _RunSupervisor(setup, NodeSet(hosts, least, most, setup), server).run(notice)

    try:
        return asyncio.run(main())
    finally:
        processes.outlast_sigterm()


class _RunSupervisor:
    def __init__(self, setup: RunSetup, nodes: NodeSet, server: Server | None) -> None:
        self._options, self._nodes, self._server = setup.launcher.options, nodes, server
        self._console = console.RankConsole(
            lambda: self._endings.stop(signal.SIGPIPE), lambda: self._endings.stop_signal
        )
        self._ledger = Ledger(self._options, server, nodes.can_lose_one)
        self._endings = Endings(self._options, server, self._ledger, self._console.say)

    async def run(self, notice: float | None) -> int:
        try:
            self._ledger.save()
            self._endings.start(notice)
            await self._nodes.start()
            self._advise()
            return await self._run_attempts()
        finally:
            self._nodes.close()
            self._endings.close()
            self._ledger.close()
            await self._console.show([])

    def _advise(self) -> None:
        facts = [node.facts for node in self._nodes.active]
        if any(one.sets_threads for one in facts):
            self._console.say("each rank gets OMP_NUM_THREADS=1, as with torchrun. Set it to use more threads.")
        starved = next((one for one in facts if one.cores == 1 < one.size), None)
        if starved and "SLURM_JOB_ID" in os.environ:
            self._console.say(f"the {starved.size} ranks on {starved.hostname} share one core. Raise --cpus-per-task.")

    async def _run_attempts(self) -> int:
        ledger, endings = self._ledger, self._endings
        while await self._nodes.mend():
            endings.ranks = attempt = Attempt(self._options, self._nodes.active, self._console, endings)
            ledger.counts.attempts += 1
            ledger.save()
            await attempt.run(ledger.counts.attempts - 1)
            is_hang = attempt.hang and not attempt.failures
            code = 1 if attempt.lost or is_hang else attempt.cause.status if attempt.failures else 0
            if endings.stop_signal:
                if attempt.has_ended_by_itself:
                    self._report(attempt, {node: node.lost for node in attempt.lost})
                return (
                    attempt.cause.status if attempt.failures and endings.stop_signal != signal.SIGPIPE else 0
                ) or 128 + endings.stop_signal
            if endings.warning:
                return await self._after_warning(attempt, code)
            if not code:
                return 0
            if attempt.lost and (gone := await asyncio.to_thread(self._why_job_is_gone)):
                self._console.say(gone)
                return 1
            lost = {node: node.lost for node in self._nodes.active if node.lost}
            are_all_fit = all(await self._nodes.revive())
            self._report(attempt, lost)
            await self._console.show([])
            if not are_all_fit:
                continue
            if attempt.failures and attempt.cause.is_ours and not attempt.lost:
                self._console.say("starting all ranks again. That uses none of --max-restarts.")
            elif ledger.restarts_left:
                ledger.counts.restarts += 1
                self._console.say(
                    f"starting all ranks again: restart {ledger.counts.restarts} of {self._options.max_restarts}."
                )
            else:
                if attempt.failures:
                    causes.pass_up(attempt.cause)
                return code
        return await self._without_nodes()

    def _why_job_is_gone(self) -> str:
        with contextlib.suppress(RuntimeError):
            if self._server and (current := status.status(self._server)) and current.over:
                return current.explain(quote_log=False)
        return ""

    def _report(self, attempt: Attempt, lost: Mapping[Node, str]) -> None:
        for node, why in lost.items():
            what = "is lost" if node.is_dead else "has lost its agent"
            self._console.say(f"the node {node.facts.hostname} {what}, and its ranks with it. {why}")
        if attempt.failures and not (attempt.lost and causes.is_secondary(attempt.cause)):
            self._console.say(
                causes.report(attempt.failures, attempt.finished) + (attempt.hang and f"\n{attempt.hang}")
            )
        elif attempt.hang and not attempt.lost:
            self._console.say(attempt.hang)

    async def _after_warning(self, attempt: Attempt, code: int) -> int:
        """Ranks that exit with status 0 may only have saved, so the status never says that the run has finished."""
        interrupted, name = 128 + self._endings.warning, signal.Signals(self._endings.warning).name
        if code != interrupted:
            self._report(attempt, {node: node.lost for node in attempt.lost})
        if code in (0, interrupted) and not attempt.lost:
            self._console.say(f"the ranks {'were ended by' if code else 'have exited after'} {name}.")
        await self._console.show([])
        if self._ledger.requeues_left:
            await self._endings.requeue()
        elif self._options.requeue:
            self._console.say(
                f"the job has had its {self._options.max_requeues} requeues (--max-requeues), so it ends."
            )
        return code or interrupted

    async def _without_nodes(self) -> int:
        count = len(self._nodes.active)
        self._console.say(
            f"{count} of the {self._nodes.least} nodes that the run needs {'is' if count == 1 else 'are'} left."
        )
        await self._console.show([])
        if not (self._ledger.restarts_left and await self._endings.requeue(is_restart=True)):
            self._console.say("to outlive a node, add --spares 1, or --nnodes MIN:MAX, or --batch with --max-restarts.")
        return 1
