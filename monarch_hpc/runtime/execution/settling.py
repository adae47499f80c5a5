"""A process's answer to the controller's question, at the script's end, of what it is still doing."""

from __future__ import annotations

import threading
from typing import Any

from monarch_hpc.runtime.calls import exiting, senders, supervision
from monarch_hpc.runtime.calls.exiting import Exit
from monarch_hpc.runtime.calls.future import Future
from monarch_hpc.runtime.calls.messenger import NODE, handles
from monarch_hpc.runtime.calls.pending import PendingEach
from monarch_hpc.runtime.execution import context, registry
from monarch_hpc.runtime.execution.cell import Cell
from monarch_hpc.runtime.execution.registry import Process
from monarch_hpc.runtime.protocol import tree, wire
from monarch_hpc.runtime.protocol.stats import printable

_flushes: list[Future[None]] = []


def _origin() -> int:
    """Endless loops and daemon threads may call actors for ever. So may the calls that they make."""
    owner, call = context.running.get() or (None, None)
    runner: Any = getattr(owner, "runner", None)
    if runner and runner.thread == threading.get_ident():
        return max(call.origin if call else wire.WORK, runner.origin())
    return call.origin if call else wire.DAEMON if threading.current_thread().daemon else wire.WORK


@handles(wire.Settle)
def _on_settle(settle: wire.Settle) -> None:
    Exit.origin, Exit.stage = _origin, settle.stage
    Exit.is_patient |= settle.stage == wire.STOPPING and not Process.exit_reason
    for failure in settle.failures:
        senders.on_actor_ended(failure)
    for mesh, route in senders.take_unflushed():
        _flushes.append(PendingEach(mesh, route, mesh.spec.view, wire.FLUSH).start(b""))
        Exit.sent += 1
    _flushes[:] = [flush for flush in _flushes if not flush.done()]
    groups = [
        (procs.membership.group, list(procs.membership.ended)) for procs in list(supervision.owned_procs.values())
    ]
    work = [wire.Work("a message on its way", -1)] if _flushes else []
    if Process.held is not None:
        work.append(_in_proc("the bootstrap"))
    work += last_work() if settle.stage == wire.STOPPING else _work()
    failures = [Exit.failures.popleft() for _ in range(len(Exit.failures))]
    state = wire.Unsettled([wire.replace(one, what=printable(one.what)) for one in work], Exit.sent, groups, failures)
    NODE.post(settle.sender, wire.Answer(settle.port, 0, wire.encode(state)))


def _rank_of(cell: Cell) -> int:
    return tree.point_in(cell.spec.view, cell.rank).rank if cell.spec else cell.rank


def _work() -> list[wire.Work]:
    """A thread may still need other actors, unless it is one that a `__cleanup__` or the exit has to end."""
    cells = list(registry.live.values())
    may_wait = not Process.exit_reason and not any(cell.spec and cell.spec.has_cleanup for cell in cells)
    threads = filter(exiting.is_at_work, exiting.unfinished_threads()) if may_wait else []
    return [
        *(one for cell in cells for one in _work_of(cell)),
        *(_in_proc(f"the thread {one.name}") for one in threads),
    ]


def _in_proc(what: str) -> wire.Work:
    return wire.Work(f"{what} of {Process.name}", Process.rank) if Process.name else wire.Work(what, -1)


def _work_of(cell: Cell) -> list[wire.Work]:
    runner: Any = cell.runner
    if cell.ending:
        return []
    # Its thread moves a message from the queue to `current` meanwhile, so they are read in that order.
    has_queue = any(exiting.counts(call.origin) and call.method[0] != "<" for call in cell.mailbox.queue.copy())
    has_queue |= bool(cell.failures)
    if runner and (cell.asleep or cell.current) and ((found := runner.work(has_queue)) or not has_queue):
        return [wire.Work(what, _rank_of(cell), kind) for what, kind in found]
    # It is starting, or between two messages.
    return [wire.Work(f"the actor {cell.spec.name if cell.spec else ''}".strip(), _rank_of(cell))]


def last_work() -> list[wire.Work]:
    """Return what keeps a stopped process from exiting."""
    if cells := [cell for cell in list(registry.live.values()) if cell.spec and cell.ending]:
        calls = [(cell, cell.current) for cell in cells]
        return [
            wire.Work(cell.title(call) if call else f"the cleanup of {cell.lineage[-1][0]}", _rank_of(cell))
            for cell, call in calls
        ]
    if not Process.exit_reason and NODE.name != wire.CONTROLLER:
        return []
    parts = [f"the thread {thread.name}" for thread in exiting.unfinished_threads()]
    return list(map(_in_proc, parts or ["the exit hooks"] * bool(Process.exit_reason)))
