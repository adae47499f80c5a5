"""Commands on a virtual clock, in nanoseconds.

All ranks get their commands in one order, and a command waits only for earlier ones. So one pass in that order finds
each start, and no queue of events is needed.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from monarch_hpc.simulator import messages
from monarch_hpc.simulator.cohorts import Allocation, Change, Cohort, Cohorts, Participant, Seat, StreamId, TraceEvent
from monarch_hpc.simulator.command_history import Command
from monarch_hpc.simulator.profiling import RuntimeEstimator
from monarch_hpc.tensor.commands import Layout, MeshStreamId, layout_of, peers, ranks_of, routes

_CONTROLLER: StreamId = (0, "issuing")


@dataclass
class Step:
    """What happened between two calls of `step()`. It began with all streams idle."""

    cohorts: list[Cohort]
    controller: list[TraceEvent]
    length: int
    sources: Counter[str]  # How many times came from where.


class Timeline:
    def __init__(self, world_size: int, runtime: RuntimeEstimator, grouped: bool, paced: bool) -> None:
        """With `paced`, the controller takes the time that it really took."""
        self._cohorts, self._runtime, self._paced = Cohorts(world_size, grouped), runtime, paced

    def play(self, commands: Sequence[Command]) -> Step:
        for cohort in self._cohorts.all:
            cohort.clocks, cohort.events = {}, []
            cohort.storages = {key: storage._replace(last_use=0) for key, storage in cohort.storages.items()}
            cohort.changes = [Change(0, one.size, key, one.origin) for key, one in cohort.storages.items()]
        self._now, self._fetched, self._sources = 0, dict[float, int](), Counter[str]()
        self._controller: list[TraceEvent] = []
        last = commands[0].timestamp if commands else 0
        for command in commands:
            if self._paced:
                self._now, last = self._now + command.timestamp - last, command.timestamp
            self._play(command)
        cohorts = [cohort.copy_for(cohort.ranks) for cohort in self._cohorts.all]
        ends = [event.end for events in (self._controller, *(one.events for one in cohorts)) for event in events]
        return Step(cohorts, self._controller, max(ends, default=0), self._sources)

    def _play(self, command: Command) -> None:
        msg, mesh_stream = command.msg, command.raw[1]
        if isinstance(msg, messages.DeleteRefs):
            for part in self._parts(mesh_stream):
                _release(part.cohort, command, max(self._now, part.cohort.clocks.get(part.stream, 0)))
        elif isinstance(msg, messages.MakeViews):
            for part in self._parts(mesh_stream):
                _hold(part.cohort, command, msg.result, max(self._now, part.cohort.clocks.get(part.stream, 0)))
        elif isinstance(msg, messages.WaitEvent):
            self._wait(command, mesh_stream, command.raw[7][1:])
        elif isinstance(msg, messages.Fetch):
            clocks = [(part.cohort.clocks, part.stream) for part in self._parts(mesh_stream)]
            times = [time for own, stream in clocks for key, time in own.items() if key == stream or not msg.stream]
            self._fetched[msg.ident] = max(times, default=0)
        elif isinstance(msg, messages.AwaitFetch):
            self._now = max(self._now, self._fetched.get(msg.ident, 0))
        else:
            self._work(command, mesh_stream)

    def _parts(self, mesh_stream: MeshStreamId, *groups: tuple[Layout, tuple[str, ...]]) -> list[Participant]:
        return self._cohorts.parts((mesh_stream, *groups), partial(_groups, mesh_stream, groups))

    def _participants(
        self, command: Command, mesh_stream: MeshStreamId
    ) -> tuple[str, list[Participant], Sequence[messages.TensorRef]]:
        """Return the name of some work, who takes part, and the tensors that it makes."""
        msg, detail = command.msg, command.raw[7]
        if isinstance(msg, messages.CallFunction):
            groups = [(layout_of(mesh), dims) for mesh, dims in msg.remote_process_groups]
            parts = self._parts((layout_of(msg.device_mesh), *mesh_stream[1:]), *groups)
            return msg.function.removesuffix(".default"), parts, msg.result
        if isinstance(msg, messages.Reduce):
            return msg.collective, self._parts(mesh_stream, (mesh_stream[0], msg.dims)), [] if msg.out else [msg.result]
        ends = (mesh_stream, detail.senders, detail.target)
        return "SendTensor", self._cohorts.parts(ends, partial(_transfers, *ends)), [msg.result]

    def _work(self, command: Command, mesh_stream: MeshStreamId) -> None:
        msg, (name, parts, results) = command.msg, self._participants(command, mesh_stream)
        length, source = self._runtime.estimate(msg)
        self._sources[source] += 1
        earliest = self._issue(command, name)
        activity = "compute" if isinstance(msg, messages.CallFunction) else "communication"
        starts = {part.others: 0 for part in parts}
        for others in starts:
            starts[others] = max(earliest, *(cohort.clocks.get(stream, 0) for cohort, stream in others))
        events: dict[tuple[Cohort, StreamId], TraceEvent] = {}
        for cohort, stream, role, others in sorted(parts, key=lambda part: (starts[part.others], part.name)):
            # A stream that is in several meetings, such as one that sends and receives, is busy until the last ends.
            start, title = starts[others], _named(role or name, command)
            events[cohort, stream] = TraceEvent(title, activity, stream, start, start + length, command.origin)
            if role != "SendTensor":
                _hold(cohort, command, results, start)
        for (cohort, stream), event in events.items():
            cohort.events.append(event)
            cohort.clocks[stream] = event.end

    def _issue(self, command: Command, name: str) -> int:
        """Return when the workers have a command."""
        if not self._paced:
            return self._now
        start = max(self._now, self._controller[-1].end if self._controller else 0)
        end = start + self._runtime.get_runtime("kernel_launch")
        self._controller.append(TraceEvent(_named(name, command), "compute", _CONTROLLER, start, end, command.origin))
        return end

    def _wait(self, command: Command, mesh_stream: MeshStreamId, waiter: StreamId) -> None:
        overhead, name = self._runtime.get_runtime("wait_event"), _named(f"waiting for {mesh_stream[2]}", command)
        for cohort, stream, _, _ in self._parts(mesh_stream):
            start = max(self._now, cohort.clocks.get(waiter, 0))
            cohort.clocks[waiter] = end = max(start, cohort.clocks.get(stream, 0)) + overhead
            cohort.events.append(TraceEvent(name, "waiting", waiter, start, end, command.origin))
            for ref in command.raw[5]:
                storage = cohort.storages[ref[1]]
                cohort.storages[ref[1]] = storage._replace(handles=storage.handles | {ref})


def _named(name: str, command: Command) -> str:
    return f"{name} {command.label}" if command.label else name


def _groups(mesh_stream: MeshStreamId, groups: Sequence[tuple[Layout, tuple[str, ...]]]) -> Iterator[list[Seat]]:
    """Yield the ranks of a mesh stream in their process groups, or each alone."""
    ranks = set(ranks_of(mesh_stream[0]))
    if not groups:
        yield from ([(rank, mesh_stream[1:], "")] for rank in ranks)
    for mesh, dims in groups:
        left = set(ranks)
        while left:
            members = ranks.intersection(peers(mesh, dims, left.pop()))
            left -= members
            yield [(rank, mesh_stream[1:], "") for rank in members]


def _transfers(source: MeshStreamId, senders: Layout, target: MeshStreamId) -> Iterator[list[Seat]]:
    for sender, receivers, has_data in routes(source[0], senders, target[0]):
        if has_data:
            yield [(sender, source[1:], "SendTensor"), *((rank, target[1:], "RecvTensor") for rank in receivers)]


def _hold(cohort: Cohort, command: Command, tensors: Iterable[Any], time: int) -> None:
    for ref, tensor in zip(command.raw[5], tensors, strict=True):
        storage = cohort.storages.get(ref[1]) or Allocation(0, frozenset(), command.origin)
        size = max(storage.size, tensor.spec.storage_bytes)
        if size > storage.size:
            cohort.changes.append(Change(time, size - storage.size, ref[1], command.origin))
        cohort.storages[ref[1]] = Allocation(size, storage.handles | {ref}, storage.origin, storage.last_use)


def _release(cohort: Cohort, command: Command, time: int) -> None:
    for ref in command.raw[4]:
        if storage := cohort.storages.pop(ref[1], None):
            storage = storage._replace(handles=storage.handles - {ref}, last_use=max(storage.last_use, time))
            if storage.handles:
                cohort.storages[ref[1]] = storage
            elif storage.size:
                cohort.changes.append(Change(storage.last_use, -storage.size, ref[1], storage.origin))
