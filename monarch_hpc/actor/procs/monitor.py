"""Failures and exits of a proc mesh as a stream of events."""

from __future__ import annotations

from typing import NamedTuple

from monarch_hpc.runtime.base.future import on_done
from monarch_hpc.runtime.calls import reports
from monarch_hpc.runtime.calls.channel import open_local
from monarch_hpc.runtime.calls.supervision import OwnedProcs
from monarch_hpc.runtime.protocol import wire


class _RankAndReason(NamedTuple):
    rank: int
    reason: str


class ProcEvent(_RankAndReason):
    """A `Crashed` for a failed actor, or a `Stopped` for a proc that has ended."""

    Crashed: type[ProcEvent]
    Stopped: type[ProcEvent]


class Crashed(ProcEvent):
    pass


class Stopped(ProcEvent):
    pass


ProcEvent.Crashed, ProcEvent.Stopped = Crashed, Stopped


class ProcMonitor:
    """Yields events until every proc has ended."""

    def __init__(self, procs: OwnedProcs) -> None:
        self._put, self._events = open_local()  # None marks the end.
        procs.monitor = self._on_end
        on_done(procs.over, lambda: self._put(None))

    def _on_end(self, rank: int, exit_reason: wire.ExitReason, is_actor: bool) -> None:
        if is_actor == exit_reason.in_actor:  # A proc's death is one event, however many actors it had.
            self._put((Crashed if is_actor else Stopped)(rank, reports.report(exit_reason)))

    def __aiter__(self) -> ProcMonitor:
        return self

    async def __anext__(self) -> ProcEvent:
        event = await self._events.recv()
        if event is None:
            self._put(None)
            raise StopAsyncIteration
        return event
