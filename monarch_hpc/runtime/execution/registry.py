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
from monarch_hpc.runtime.base.future import Future, gather, on_done
from monarch_hpc.runtime.calls import context, exiting
from monarch_hpc.runtime.calls.caller import Caller
from monarch_hpc.runtime.execution.activity import SpanLog
from monarch_hpc.runtime.execution.breakpoints import Breakpoints
from monarch_hpc.runtime.execution.cell import Cell, logger
from monarch_hpc.runtime.execution.replies import Replies
from monarch_hpc.runtime.execution.runner import SyncRunner
from monarch_hpc.runtime.protocol import wire

_REASONS_KEPT = 128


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


class ActorRegistry:
    """Its methods run on the I/O thread."""

    def __init__(self, caller: Caller, log: SpanLog, breakpoints: Breakpoints) -> None:
        self._caller, self._messenger, self._log, self._breakpoints = caller, caller.messenger, log, breakpoints
        self.replies = Replies(caller.channels)
        self.cells: dict[tuple[str, int], Cell] = {}  # By mesh and rank.
        self.live: dict[str, Cell] = {}  # The same, by id.
        self._exit_reasons: dict[tuple[str, int], wire.ExitReason] = {}  # Of the latest actors to end.
        self._ended: dict[tuple[str, int], bytearray] = defaultdict(bytearray)  # By owner and rank: a bit per mesh.
        self._watched_owners: set[str] = set()
        self._warned: deque[tuple[str, int]] = deque(maxlen=1024)
        # A proc sets the next four. A controller's actors start at once, on new threads.
        self.outlived_by = ""  # This process's owner, whose actors here need no watch on it.
        self.held: list[Callable[[], None]] | None = None  # Actors that wait for the bootstrap.
        self.main_thread: SimpleQueue[Callable[[], None] | None] | None = None
        self.main_actor: Cell | None = None
        self.before_async_thread: Callable[[], object] = int  # A controller sets this.

    def on_call(self, call: wire.Call) -> None:
        (self.cells.get((call.mesh, call.rank)) or self._new_cell(call)).receive(call)

    def _bit_of(self, mesh: str, rank: int) -> tuple[bytearray, int, int]:
        owner, _, number = mesh.rpartition("\0")
        bits, (index, bit) = self._ended[owner, rank], divmod(int(number), 8)
        bits.extend(bytes(max(index + 1 - len(bits), 0)))
        return bits, index, 1 << bit

    def _forget(self, cell: Cell) -> None:
        """Keep just enough of an actor to refuse the calls that come after its end."""
        assert cell.exit_reason
        bits, index, bit = self._bit_of(cell.mesh, cell.rank)
        bits[index] |= bit
        self._exit_reasons[cell.mesh, cell.rank] = cell.exit_reason
        if len(self._exit_reasons) > _REASONS_KEPT:
            del self._exit_reasons[next(iter(self._exit_reasons))]
        del self.cells[cell.mesh, cell.rank]

    def _new_cell(self, call: wire.Call) -> Cell:
        cell = Cell(self._caller, self.replies, call.mesh, call.rank, self._launch)
        bits, index, bit = self._bit_of(call.mesh, call.rank)
        if bits[index] & bit:
            long_ago = wire.ExitReason("", "It ended long ago.", socket.gethostname(), orderly=True)
            cell.exit_reason = self._exit_reasons.get((call.mesh, call.rank), long_ago)
            cell.finish()
            return cell
        self.cells[call.mesh, call.rank] = self.live[cell.id] = cell
        on_done(cell.over, lambda: self.live.pop(cell.id))
        on_done(cell.over, lambda: self._messenger.soon(partial(self._forget, cell)))
        owner = wire.owner_of(call.mesh)
        if self._caller.exit.reason:
            cell.stop(self._caller.exit.reason)
        elif owner not in self._watched_owners and owner != self.outlived_by:
            self._watched_owners.add(owner)
            self._messenger.watch([owner], lambda _: lambda *_: self._on_owner_gone(owner))
        return cell

    def _on_owner_gone(self, owner: str) -> None:
        self._watched_owners.discard(owner)
        for key in [key for key in self._ended if key[0] == owner]:
            del self._ended[key]
        self.stop(lambda cell: wire.owner_of(cell.mesh) == owner, "its owner has ended")

    def actors(self) -> list[Cell]:
        """Return those that have not finished. Any thread may ask."""
        return list(self.live.values())

    def stop(self, chosen: Callable[[Cell], bool], reason: str) -> Future[list[None]]:
        """Stop some of this process's actors, whoever owns them."""
        stopping = [cell for cell in self.actors() if chosen(cell)]
        for cell in stopping:
            cell.stop(reason)
        return gather(cell.over for cell in stopping)

    def _launch(self, cell: Cell, spawn: wire.Call) -> None:
        assert cell.spec
        if self.held is not None and wire.owner_of(cell.mesh) != self._messenger.address:
            return self.held.append(partial(self._launch, cell, spawn))
        run = partial(contextvars.Context().run, self._run, cell, spawn)
        main_is_free = self.held is None and (not self.main_actor or self.main_actor.over.done())
        if self.main_thread and main_is_free and not cell.spec.internal:
            self.main_actor = cell
            self.main_thread.put(run)
        else:
            if self.main_thread:
                _share_imports()
            elif cell.spec.is_async:
                self.before_async_thread()
            thread = _ActorThread(target=run, name=f"monarch-actor-{cell.spec.name}", daemon=True)
            thread.inherited = False if self.main_thread else exiting.JOINED_LAST
            try:
                thread.start()
            except RuntimeError as error:
                _abandon(cell, spawn, error)

    def _run(self, cell: Cell, spawn: wire.Call) -> None:
        assert cell.spec
        try:
            if cell.spec.is_async:
                from monarch_hpc.runtime.execution.async_runner import AsyncRunner  # asyncio would slow every start.

                AsyncRunner(cell, self._log, self._breakpoints).run(spawn)
            else:
                SyncRunner(cell, self._log, self._breakpoints).run(spawn)
        except BaseException as error:  # Such as too many open files, or a KeyboardInterrupt between two calls.
            _abandon(cell, spawn, error)

    def on_undeliverable(self, notice: wire.Undeliverable) -> None:
        cause = notice.exit_reason.text.partition("\n")[0]
        key = (notice.mesh, notice.rank)
        if key not in self._warned:
            self._warned.append(key)
            logger.warning("Messages to %s, such as %s, are dropped. %s", notice.exit_reason.path, notice.call, cause)
        self._caller.senders.on_actor_ended(wire.ActorEnded(notice.mesh, notice.rank, notice.exit_reason))
        if cell := self.live.get(notice.actor):
            cell.on_undeliverable(UndeliverableMessage(cell.path, notice.exit_reason.path, f"{notice.call}: {cause}"))

    def on_status_query(self, query: wire.StatusQuery) -> None:
        state = self._state(self.cells.get((query.mesh, query.rank)), query)
        self._messenger.post(query.sender, wire.Reply(query.port, 0, wire.OK, state.encode()))

    def _state(self, cell: Cell | None, query: wire.StatusQuery) -> str:
        if not cell or not cell.runner or not cell.spec:
            return "its proc is still running `bootstrap`" if self.held is not None else "the actor has not started"
        queued, call = cell.mailbox.holds(query.sender, query.about), cell.current
        if not call or not (queued or (call.sender, call.reply) == (query.sender, query.about)):
            return "the call has begun, and its concurrent endpoint or response port has not answered"
        name = "__init__" if call.spawn else call.method.strip("+")
        state = f"running {name} for {time.monotonic() - cell.since:.0f} s"
        if queued:
            state += ", and the call is queued behind that"
            if cell.spec.is_async and not call.spawn:
                state += f". An `await` lets no other message in; to allow that, make {name} a @concurrent_endpoint"
        return state


class _ActorThread(threading.Thread):
    """Python need not wait for it at exit. But the threads that an actor starts are no daemons, as in a script."""

    _is_running = False
    inherited: Any  # The `daemon` flag of the threads that it starts.

    def run(self) -> None:
        self._is_running = True
        try:
            super().run()
        finally:
            self._is_running = False

    @property
    def daemon(self) -> Any:  # type: ignore[override]
        if self._is_running and threading.current_thread() is self:
            return self.inherited
        return True


@cache
def _share_imports() -> None:
    imports.import_parents_first(context.running.get)


def _abandon(cell: Cell, spawn: wire.Call, error: BaseException) -> None:
    cell.fail("Its thread", error)
    for call in filter(None, (spawn, cell.current)):
        cell.owed[id(call)] = call
    cell.stop_children("its owner has ended")
    cell.finish()
