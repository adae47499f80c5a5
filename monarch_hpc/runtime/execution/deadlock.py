"""Finds waits that can never end.

An actor that waits takes no message. So when one has waited for a second, it sends a probe to the actors that it waits
for. One that is itself waiting, with the prober's call stuck in it, passes the probe on. A probe that comes back to
the same wait has gone round a cycle, and that wait raises.
"""

from __future__ import annotations

from collections import deque
from typing import Any

from monarch_hpc.errors import DeadlockError
from monarch_hpc.runtime.base.future import Future
from monarch_hpc.runtime.execution.cell import Cell
from monarch_hpc.runtime.execution.registry import ActorRegistry
from monarch_hpc.runtime.messaging.messenger import Messenger
from monarch_hpc.runtime.protocol import wire

_PERIOD = 0.5
_PROBE_AT = {2, 8, 32, 128}  # Scans. Later ones catch a call that was still on its way.


class DeadlockDetector:
    def __init__(self, messenger: Messenger, registry: ActorRegistry) -> None:
        self._messenger, self._registry = messenger, registry
        self._ages: dict[Future[Any], int] = {}  # In scans.
        self._passed: deque[tuple[str, tuple[str, int, int]]] = deque(maxlen=256)
        messenger.timers.every(_PERIOD, self._scan)

    def _scan(self) -> None:
        waits = [(cell, wait) for cell in self._registry.actors() for wait in _waits(cell)]
        self._ages = {wait: self._ages.get(wait, 0) + 1 for _, wait in waits}
        for cell, wait in waits:
            if self._ages[wait] in _PROBE_AT:
                self._probe(wait, (cell.id, id(wait), self._ages[wait]), [cell.path])

    def _probe(self, wait: Future[Any], origin: tuple[str, int, int], chain: list[str]) -> None:
        for address, mesh, rank, port in wait._needs():
            self._messenger.post(address, wire.Probe(mesh, rank, self._messenger.address, port, origin, chain))

    def on_probe(self, probe: wire.Probe) -> None:
        cell = self._registry.cells.get((probe.mesh, probe.rank))
        if not cell or not (waits := _waits(cell)) or (cell.id, probe.origin) in self._passed:
            return
        call = cell.current
        is_running = probe.port and call and (call.sender, call.reply) == (probe.sender, probe.port) and not cell.owed
        if not is_running and not cell.mailbox.holds(probe.sender, probe.port):
            return
        self._passed.append((cell.id, probe.origin))
        for wait in waits:
            if cell.id != probe.origin[0]:
                self._probe(wait, probe.origin, [*probe.chain, cell.path])
            elif id(wait) == probe.origin[1]:
                wait._fail(DeadlockError(_explain(probe)))


def _waits(cell: Cell) -> list[Future[Any]]:
    runner = cell.runner
    return [wait for wait in runner.awaited() if not wait.done()] if runner and not cell.exit_reason else []


def _explain(probe: wire.Probe) -> str:
    cycle = f"{probe.chain[0]} waits for itself"
    if len(probe.chain) > 1:
        cycle = ", which waits for ".join([*probe.chain, probe.chain[0]]).replace(", which", "", 1)
    remedy = (
        "Use broadcast, or make the waiting endpoint a @concurrent_endpoint."
        if probe.port
        else "Its mailbox is full: send less at a time, or raise the setting mailbox_bytes."
    )
    return f"This wait would deadlock: {cycle}, and an actor takes no message while it waits. {remedy}"
