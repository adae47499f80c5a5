"""The actors of this process: finding a message's cell, and giving each a thread."""

from __future__ import annotations

import contextvars
import socket
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from functools import cache, partial
from queue import SimpleQueue
from typing import Any

from monarch_hpc.runtime.base import imports
from monarch_hpc.runtime.calls import exiting, senders
from monarch_hpc.runtime.calls.future import Future, gather
from monarch_hpc.runtime.calls.messenger import NODE, handles
from monarch_hpc.runtime.controller import controller
from monarch_hpc.runtime.execution import context
from monarch_hpc.runtime.execution.cell import Cell, logger
from monarch_hpc.runtime.execution.runner import SyncRunner
from monarch_hpc.runtime.protocol import wire

cells: dict[tuple[str, int], Cell] = {}
live: dict[str, Cell] = {}  # The same, by id.
_ENDINGS_KEPT = 128
_endings: dict[tuple[str, int], wire.ExitReason] = {}  # Of the latest actors to end.
_ended: defaultdict[tuple[str, int], bytearray] = defaultdict(bytearray)  # By owner and rank: a bit for each mesh.


class Process:
    """What a proc changes about how its actors start. A controller's start at once, on new threads."""

    name, rank = "", 0  # Its mesh's name, and its place there.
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


def _bit_of(mesh: str, rank: int) -> tuple[bytearray, int, int]:
    owner, _, number = mesh.rpartition("\0")
    bits, (index, bit) = _ended[owner, rank], divmod(int(number), 8)
    bits.extend(bytes(max(index + 1 - len(bits), 0)))
    return bits, index, 1 << bit


def _forget(cell: Cell) -> None:
    """Keep just enough of an actor to refuse the calls that come after its end."""
    assert cell.ending
    bits, index, bit = _bit_of(cell.mesh, cell.rank)
    bits[index] |= bit
    _endings[cell.mesh, cell.rank] = cell.ending
    if len(_endings) > _ENDINGS_KEPT:
        del _endings[next(iter(_endings))]
    del cells[cell.mesh, cell.rank]


def _new_cell(call: wire.Call) -> Cell:
    cell = Cell(call.mesh, call.rank, _launch)
    bits, index, bit = _bit_of(call.mesh, call.rank)
    if bits[index] & bit:
        long_ago = wire.ExitReason("", "It ended long ago.", socket.gethostname(), orderly=True)
        cell.ending = _endings.get((call.mesh, call.rank), long_ago)
        cell.finish()
        return cell
    cells[call.mesh, call.rank] = live[cell.id] = cell
    cell.over._when_done(lambda: live.pop(cell.id))
    cell.over._when_done(lambda: NODE.soon(partial(_forget, cell)))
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
    for key in [key for key in _ended if key[0] == owner]:
        del _ended[key]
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
        if Process.main_thread:
            _share_imports()
        elif cell.spec.is_async:
            controller.settle_before_executors()
        try:
            _ActorThread(target=run, name=f"monarch-actor-{cell.spec.name}", daemon=True).start()
        except RuntimeError as error:
            _abandon(cell, spawn, error)


@cache
def _share_imports() -> None:
    imports.import_parents_first(context.running.get)


class _ActorThread(threading.Thread):
    """Python need not wait for it at exit. But the threads that an actor starts are no daemons, as in a script."""

    _is_running = False

    def run(self) -> None:
        self._is_running = True
        try:
            super().run()
        finally:
            self._is_running = False

    @property
    def daemon(self) -> Any:  # type: ignore[override]
        if self._is_running and threading.current_thread() is self:
            return False if Process.main_thread else exiting.JOINED_LAST
        return True


def _run(cell: Cell, spawn: wire.Call) -> None:
    assert cell.spec
    try:
        if cell.spec.is_async:
            from monarch_hpc.runtime.execution.async_runner import AsyncRunner  # asyncio would slow every start.

            AsyncRunner(cell).run(spawn)
        else:
            SyncRunner(cell).run(spawn)
    except BaseException as error:  # Such as too many open files, or a KeyboardInterrupt between two calls.
        _abandon(cell, spawn, error)


def _abandon(cell: Cell, spawn: wire.Call, error: BaseException) -> None:
    cell.fail("Its thread", error)
    for call in filter(None, (spawn, cell.current)):
        cell.owed[id(call)] = call
    cell.stop_children("its owner has ended")
    cell.finish()


@handles(wire.Undeliverable)
def on_undeliverable(notice: wire.Undeliverable) -> None:
    cause = notice.exit_reason.text.partition("\n")[0]
    key = (notice.mesh, notice.rank)
    if key not in _warned:
        _warned.append(key)
        logger.warning("Messages to %s, such as %s, are dropped. %s", notice.exit_reason.path, notice.call, cause)
    senders.on_actor_ended(wire.ActorEnded(notice.mesh, notice.rank, notice.exit_reason))
    if cell := live.get(notice.actor):
        cell.on_undeliverable(UndeliverableMessage(cell.path, notice.exit_reason.path, f"{notice.call}: {cause}"))


_warned: deque[tuple[str, int]] = deque(maxlen=1024)


@handles(wire.StatusQuery)
def _on_inquiry(inquiry: wire.StatusQuery) -> None:
    state = _state(cells.get((inquiry.mesh, inquiry.rank)), inquiry)
    NODE.post(inquiry.sender, wire.Reply(inquiry.port, 0, wire.OK, state.encode()))


def _state(cell: Cell | None, inquiry: wire.StatusQuery) -> str:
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
