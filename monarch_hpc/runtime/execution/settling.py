"""A process's answer to the controller's question, at the script's end, of what it is still doing."""

from __future__ import annotations

import threading
from typing import Any

from monarch_hpc.runtime.calls import exiting, remote, supervision
from monarch_hpc.runtime.calls.exiting import Exit
from monarch_hpc.runtime.calls.future import Future
from monarch_hpc.runtime.calls.node import NODE, handles
from monarch_hpc.runtime.calls.pending import PendingEach
from monarch_hpc.runtime.execution import context, residents
from monarch_hpc.runtime.execution.cell import Cell
from monarch_hpc.runtime.execution.residents import Process
from monarch_hpc.runtime.protocol import tree, wire
from monarch_hpc.runtime.protocol.sights import printable

_flushes: list[Future[None]] = []


def _is_background() -> bool:
    """Endless loops and daemon threads may call actors for ever. So may the calls that they make."""
    owner, call = context.running.get() or (None, None)
    runner: Any = getattr(owner, "runner", None)
    if runner is None or runner.thread != threading.get_ident():
        return threading.current_thread().daemon if call is None else call.is_background
    return bool(call and call.is_background) or runner.is_in_background()


@handles(wire.Settle)
def _on_settle(settle: wire.Settle) -> None:
    Exit.is_background = _is_background
    for mesh, route in remote.take_unflushed():
        _flushes.append(PendingEach(mesh, route, mesh.spec.view, wire.FLUSH).start(b""))
        Exit.sent += 1
    _flushes[:] = [flush for flush in _flushes if not flush.done()]
    work = [wire.Work("a message on its way", -1)] if _flushes else []
    for cell in list(residents.live.values()) if settle.is_draining else ():
        work += _work_of(cell, settle.may_cancel)
    if Process.held is not None:
        work.append(wire.Work(f"the bootstrap of {Process.name}", Process.rank))
    if not settle.is_draining:
        work += last_work()
    groups = [procs.roster.group for procs in list(supervision.owned_procs.values())]
    state = wire.Unsettled([wire.replace(one, what=printable(one.what)) for one in work], Exit.sent, groups)
    NODE.post(settle.sender, wire.Reply(settle.port, 0, wire.OK, wire.encode(state)))


def _rank_of(cell: Cell) -> int:
    return tree.point_in(cell.spec.view, cell.rank).rank if cell.spec else cell.rank


def _work_of(cell: Cell, may_cancel: bool) -> list[wire.Work]:
    runner: Any = cell.runner
    if cell.ending:
        return []
    if not runner or not (cell.asleep or cell.current):  # It is starting, or between two messages.
        return [wire.Work(f"the actor {cell.spec.name if cell.spec else ''}".strip(), _rank_of(cell))]
    has_queue = any(not call.is_background and call.method[0] != "<" for call in cell.mailbox.queue.copy())
    return [wire.Work(what, _rank_of(cell), waits) for what, waits in runner.work(has_queue, may_cancel)]


def last_work() -> list[wire.Work]:
    """Return what keeps a stopped process from exiting."""
    if cells := [cell for cell in list(residents.live.values()) if cell.spec]:
        calls = [(cell, cell.current) for cell in cells]
        return [
            wire.Work(cell.title(call) if call else f"the cleanup of {cell.lineage[-1][0]}", _rank_of(cell))
            for cell, call in calls
        ]
    if not Process.exit_reason and NODE.name != wire.CONTROLLER:
        return []
    parts = [f"the thread {thread.name}" for thread in exiting.unfinished_threads()]
    if NODE.name == wire.CONTROLLER:
        return [wire.Work(part, -1) for part in parts]
    return [wire.Work(f"{part} of {Process.name}", Process.rank) for part in parts or ["the exit hooks"]]
