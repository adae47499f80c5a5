"""The actors of this process: finding a message's cell, and giving each a thread."""

from __future__ import annotations

import contextvars
import threading
import time
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

from monarch_hpc.runtime.calls.future import Future, gather
from monarch_hpc.runtime.calls.node import NODE, handles
from monarch_hpc.runtime.execution.cell import Cell, logger
from monarch_hpc.runtime.execution.runner import SyncRunner
from monarch_hpc.runtime.protocol import wire

cells: dict[tuple[str, int], Cell] = {}
live: dict[str, Cell] = {}  # By id.


class Process:
    """What a proc changes about how its actors start. A controller's start at once, on new threads."""

    owner = ""  # This process does not outlive it, so its actors need no watch on it.
    held: list[Callable[[], None]] | None = None  # Actors that wait for the bootstrap.
    main_thread: SimpleQueue[Callable[[], None] | None] | None = None
    main_actor: Cell | None = None
    exit_reason = ""


class UndeliverableMessage:
    """A broadcast that found its actor dead."""

    def __init__(self, sender: str, dest: str, error: str) -> None:
        self._sender, self._dest, self._error = sender, dest, error

    def sender(self) -> str:
        return self._sender

    def dest(self) -> str:
        return self._dest

    def error_msg(self) -> str:
        return self._error


@handles(wire.Call)
def _on_call(call: wire.Call) -> None:
    (cells.get((call.mesh, call.rank)) or _new_cell(call)).receive(call)


def _new_cell(call: wire.Call) -> Cell:
    cell = cells[call.mesh, call.rank] = Cell(call.mesh, call.rank, _launch)
    live[cell.id] = cell
    cell.over._when_done(lambda: live.pop(cell.id))
    owner = wire.owner_of(call.mesh)
    if Process.exit_reason:
        cell.stop(Process.exit_reason)
    elif owner not in _watched_owners and owner != Process.owner:
        _watched_owners.add(owner)
        NODE.watch([owner], lambda _: lambda *_: _on_owner_gone(owner))
    return cell


_watched_owners: set[str] = set()


def _on_owner_gone(owner: str) -> None:
    _watched_owners.discard(owner)
    stop(lambda cell: wire.owner_of(cell.mesh) == owner, "its owner has ended")


def stop(chosen: Callable[[Cell], bool], reason: str) -> Future[list[None]]:
    """Stop some of this process's actors, whoever owns them."""
    stopping = [cell for cell in list(live.values()) if chosen(cell)]
    for cell in stopping:
        cell.stop(reason)
    return gather(cell.over for cell in stopping)


def _launch(cell: Cell, spawn: wire.Call) -> None:
    assert cell.spec
    if Process.held is not None and wire.owner_of(cell.mesh) != NODE.address:
        return Process.held.append(partial(_launch, cell, spawn))
    run = partial(contextvars.Context().run, _run, cell, spawn)
    main_is_free = Process.held is None and (not Process.main_actor or Process.main_actor.over.done())
    if Process.main_thread and main_is_free and not cell.spec.internal:
        Process.main_actor = cell
        Process.main_thread.put(run)
    else:
        threading.Thread(target=run, name=f"monarch-actor-{cell.spec.name}", daemon=True).start()


def _run(cell: Cell, spawn: wire.Call) -> None:
    assert cell.spec
    if cell.spec.is_async:
        from monarch_hpc.runtime.execution.async_runner import AsyncRunner  # Importing asyncio would slow every start.

        AsyncRunner(cell).run(spawn)
    else:
        SyncRunner(cell).run(spawn)


@handles(wire.Undeliverable)
def on_undeliverable(notice: wire.Undeliverable) -> None:
    cause = notice.ending.text.partition("\n")[0]
    key = (notice.mesh, notice.rank)
    if key not in _warned:
        _warned.add(key)
        logger.warning("Messages to %s, such as %s, are dropped. %s", notice.ending.path, notice.call, cause)
    if cell := live.get(notice.actor):
        cell.on_undeliverable(UndeliverableMessage(cell.path, notice.ending.path, f"{notice.call}: {cause}"))


_warned: set[tuple[str, int]] = set()


@handles(wire.Inquiry)
def _on_inquiry(inquiry: wire.Inquiry) -> None:
    state = _state(cells.get((inquiry.mesh, inquiry.rank)), inquiry)
    NODE.post(inquiry.sender, wire.Reply(inquiry.port, 0, wire.OK, state.encode()))


def _state(cell: Cell | None, inquiry: wire.Inquiry) -> str:
    if not cell or not cell.runner or not cell.spec:
        return "its proc is still running `bootstrap`" if Process.held is not None else "the actor has not started"
    queued, call = cell.mailbox.holds(inquiry.sender, inquiry.about), cell.current
    if not call or not (queued or (call.sender, call.reply) == (inquiry.sender, inquiry.about)):
        return "the call has begun, and its concurrent endpoint or response port has not answered"
    name = "__init__" if call.spawn else call.method.strip("+")
    state = f"running {name} for {time.monotonic() - cell.since:.0f} s"
    if queued:
        state += ", and the call is queued behind that"
        if cell.spec.is_async and not call.spawn:
            state += f". An `await` lets no other message in; to allow that, make {name} a @concurrent_endpoint"
    return state
