"""A process's answer to the controller's question, at the script's end, of what it is still doing."""

from __future__ import annotations

import threading
from typing import Any

from monarch_hpc.runtime.base.future import Future
from monarch_hpc.runtime.calls import context, exiting
from monarch_hpc.runtime.calls.caller import Caller
from monarch_hpc.runtime.calls.pending import PendingEach
from monarch_hpc.runtime.execution.cell import Cell
from monarch_hpc.runtime.execution.registry import ActorRegistry
from monarch_hpc.runtime.protocol import tree, wire
from monarch_hpc.runtime.protocol.stats import printable


class WorkReporter:
    def __init__(self, caller: Caller, registry: ActorRegistry) -> None:
        self._caller, self._exit, self._registry = caller, caller.exit, registry
        self._flushes: list[Future[None]] = []
        self.name, self.rank = "", 0  # A proc's mesh, and its place there.

    def on_settle(self, settle: wire.Settle) -> None:
        self._exit.origin, self._exit.stage = _origin, settle.stage
        self._exit.is_patient |= settle.stage == wire.STOPPING and not self._exit.reason
        for failure in settle.failures:
            self._caller.senders.on_actor_ended(failure)
        for mesh, route in self._caller.senders.take_unflushed():
            self._flushes.append(PendingEach(mesh, route, mesh.spec.view, wire.FLUSH).start(b""))
            self._exit.sent += 1
        self._flushes = [flush for flush in self._flushes if not flush.done()]
        owned = [procs.membership for procs in list(self._caller.supervisor.procs.values())]
        groups = [(membership.group, list(membership.ended)) for membership in owned]
        work = [wire.Work("a message on its way", -1)] if self._flushes else []
        if self._registry.held is not None:
            work.append(self._in_proc("the bootstrap"))
        work += self.last_work() if settle.stage == wire.STOPPING else self._work()
        failures = [self._exit.failures.popleft() for _ in range(len(self._exit.failures))]
        work = [wire.replace(one, what=printable(one.what)) for one in work]
        state = wire.Unsettled(work, self._exit.sent, groups, failures)
        self._caller.messenger.post(settle.sender, wire.Answer(settle.port, 0, wire.encode(state)))

    def _work(self) -> list[wire.Work]:
        """A thread may still need other actors, unless it is one that a `__cleanup__` or the exit has to end."""
        cells = self._registry.actors()
        may_wait = not self._exit.reason and not any(cell.spec and cell.spec.has_cleanup for cell in cells)
        threads = filter(exiting.is_at_work, exiting.unfinished_threads()) if may_wait else []
        work = [one for cell in cells for one in _work_of(cell)]
        return work + [self._in_proc(f"the thread {one.name}") for one in threads]

    def _in_proc(self, what: str) -> wire.Work:
        return wire.Work(f"{what} of {self.name}", self.rank) if self.name else wire.Work(what, -1)

    def last_work(self) -> list[wire.Work]:
        """Return what keeps a stopped process from exiting."""
        if cells := [cell for cell in self._registry.actors() if cell.spec and cell.exit_reason]:
            calls = [(cell, cell.current) for cell in cells]
            return [
                wire.Work(cell.title(call) if call else f"the cleanup of {cell.lineage[-1][0]}", _rank_of(cell))
                for cell, call in calls
            ]
        if not self._exit.reason and not self._caller.messenger.is_controller:
            return []
        parts = [f"the thread {thread.name}" for thread in exiting.unfinished_threads()]
        return list(map(self._in_proc, parts or ["the exit hooks"] * bool(self._exit.reason)))


def _origin() -> int:
    """Endless loops and daemon threads may call actors for ever. So may the calls that they make."""
    owner, call = context.running.get() or (None, None)
    runner: Any = getattr(owner, "runner", None)
    if runner and runner.thread == threading.get_ident():
        return max(call.origin if call else wire.WORK, runner.origin())
    return call.origin if call else wire.DAEMON if threading.current_thread().daemon else wire.WORK


def _rank_of(cell: Cell) -> int:
    return tree.point_in(cell.spec.view, cell.rank).rank if cell.spec else cell.rank


def _work_of(cell: Cell) -> list[wire.Work]:
    runner: Any = cell.runner
    if cell.exit_reason:
        return []
    # Its thread moves a message from the queue to `current` meanwhile, so they are read in that order.
    has_queue = any(cell.exit.counts(call.origin) and call.method[0] != "<" for call in cell.mailbox.queue.copy())
    has_queue |= bool(cell.failures)
    if runner and (cell.asleep or cell.current) and ((found := runner.work(has_queue)) or not has_queue):
        return [wire.Work(what, _rank_of(cell), kind) for what, kind in found]
    # It is starting, or between two messages.
    return [wire.Work(f"the actor {cell.spec.name if cell.spec else ''}".strip(), _rank_of(cell))]
