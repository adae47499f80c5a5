"""The engine's actor. It deals commands to the streams and never waits for them, so it always answers its peers."""

from __future__ import annotations

import itertools
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from monarch_hpc.actor import Actor, Port, current_rank, endpoint
from monarch_hpc.extension.process import is_controller
from monarch_hpc.extension.system import own_gpu
from monarch_hpc.shape import Shape
from monarch_hpc.tensor import commands as kinds
from monarch_hpc.tensor.commands import Command, Failure, MeshStreamId, Recording, place_in
from monarch_hpc.tensor.worker import nccl, shared
from monarch_hpc.tensor.worker.executor import Inherited, Shards, StreamExecutor
from monarch_hpc.tensor.worker.groups import GroupRegistry
from monarch_hpc.tensor.worker.shared import Handoff

_STOP_TIMEOUT = 1


class StreamBarrier:
    """Runs a function once some streams have all got to it, and holds them until then."""

    def __init__(self, count: int, function: Callable[[], Any]) -> None:
        self._left, self._function = itertools.count(count - 1, -1), function
        self._over = threading.Event()
        if not count:
            self._over.set()

    def join(self, executor: StreamExecutor) -> None:
        if not next(self._left):
            self._function()
            self._over.set()
        self.wait(executor)

    def wait(self, executor: StreamExecutor) -> None:
        while not self._over.wait(_STOP_TIMEOUT / 10) and not executor.is_stopped:
            pass
        shared.apply_thread_flags()


class Worker(Actor):
    def __init__(self, engine_id: str, shape: Shape) -> None:
        self._id, self._shape = engine_id, shape
        self._executors: dict[int, StreamExecutor] = {}
        self._executor_of: dict[MeshStreamId, StreamExecutor | None] = {}
        self._work: defaultdict[StreamExecutor, list[Any]] = defaultdict(list)
        self._turns = nccl.Turns()
        self._count = 0  # Of the commands that have come.
        self._barrier = StreamBarrier(0, tuple)  # The latest.
        self._recordings: dict[int, Recording] = {}
        self._keys: defaultdict[Any, dict[str, bytes]] = defaultdict(dict)
        self._waiting: defaultdict[Any, list[Port[Any]]] = defaultdict(list)

    @endpoint(instrument=False)
    def start(self, hostnames: list[str], per_host: int, shares_process: bool, peers: Any) -> None:
        point, ranks = current_rank(), self._shape.ndslice
        rank, self._peers = ranks[point.rank], peers
        if dim := next((name for name in ("gpus", "gpu") if name in point), None):
            local_rank, local_size = point[dim], point.size(dim)
        else:
            here = [other for other in ranks if hostnames[other // per_host] == hostnames[rank // per_host]]
            local_rank, local_size = here.index(rank), len(here)
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        # Ranks in one process would all read the last one's, and all that the controller starts would inherit its own.
        if not shares_process and not is_controller():
            os.environ.update(zip(names, map(str, (point.rank, len(ranks), local_rank, local_size)), strict=True))
        self._rank, self._registry = rank, GroupRegistry(rank, ranks, self._actor_at)
        self._shards = Shards(self._registry, local_rank if shares_process else own_gpu(), ranks.index)

    def _actor_at(self, rank: int) -> Any:
        return self._peers.slice(**self._shape.coordinates(rank))

    def _executor(self, mesh_stream: MeshStreamId) -> StreamExecutor | None:
        """Return what runs a stream of a mesh, if this rank is on that mesh."""
        if mesh_stream not in self._executor_of:
            mesh, number, name = mesh_stream
            is_member = place_in(mesh, self._rank) is not None
            if is_member and number not in self._executors:
                self._executors[number] = executor = StreamExecutor(self._shards, number, name)
                self._work[executor].append(self._barrier.wait)
            self._executor_of[mesh_stream] = self._executors[number] if is_member else None
        return self._executor_of[mesh_stream]

    def _queue(self, mesh_stream: MeshStreamId, item: Any) -> None:
        if executor := self._executor(mesh_stream):
            self._work[executor].append(item)

    def _queue_on_all(self, item: Any) -> None:
        for executor in self._executors.values():
            self._work[executor].append(item)

    @endpoint(instrument=False)
    def run(self, batch: list[Command], first: int) -> None:
        self._deal(batch[max(self._count - first, 0) :])
        self._count = max(self._count, first + len(batch))
        while self._work:
            executor, items = self._work.popitem()
            executor.inbox.put(items)

    def _deal(self, batch: Iterable[Command]) -> None:
        last: Any = None
        items: list[Any] = []
        for command in batch:
            kind, mesh_stream = command[0], command[1]
            if kind <= kinds.REDUCE or kind == kinds.ALIAS:
                if mesh_stream is not last:
                    executor, last = self._executor(mesh_stream), mesh_stream
                    items = self._work[executor] if executor else []
                if kinds.CALL <= kind <= kinds.REDUCE and executor:
                    items += self._in_turn(command, command)
                else:
                    items.append(command)
            elif kind == kinds.SEND:
                self._deal_transfer(command)
            elif kind == kinds.HANDOVER:
                handoff = Handoff()
                self._queue(mesh_stream, partial(_give, command, handoff))
                self._queue(command[7], partial(_take, command, handoff))
            elif kind == kinds.SET:
                self._deal_setting(command)
            elif kind == kinds.LEND:
                if place_in(command[7].ranks, self._rank) is not None:
                    self._queue(mesh_stream, partial(self._lend, command))
            elif kind == kinds.DEFINE:
                self._recordings[command[2]] = command[7]
            elif kind == kinds.REPLAY:
                self._deal(kinds.expand(self._recordings[command[7]], command))
            elif self._recordings.pop(command[7], None) is None:
                self._queue_on_all(partial(self._drop_keys, command[7]))

    def _in_turn(self, command: Command, item: Any) -> list[Any]:
        """Return what a stream needs to run the item for a reduction or a call."""
        is_reduction, detail = command[0] == kinds.REDUCE, command[7]
        if not (detail.source.device == "cuda" if is_reduction else detail.groups and nccl.is_available()):
            return [item]
        turn = self._turns.take()
        return [turn.begin, item, turn.end]

    def _deal_setting(self, command: Command) -> None:
        if executor := self._executor(command[1]):
            change = partial(executor.attempt, command, partial(command[7][0], *command[7][1]))
            self._barrier = StreamBarrier(len(self._executors), change)
            self._queue_on_all(self._barrier.join)

    def _drop_keys(self, number: int, executor: StreamExecutor) -> None:
        for key in executor.forget_group(number):
            self._keys.pop(key, None)

    def _deal_transfer(self, command: Command) -> None:
        source, (senders, target, spec) = command[1], command[7]
        steps: defaultdict[StreamExecutor | None, list[Any]] = defaultdict(list)
        for sender, receivers, has_data in kinds.routes(source[0], senders, target[0]):
            if sender != self._rank and self._rank not in receivers:
                continue
            if others := tuple(rank for rank in receivers if rank != sender):
                group = self._registry.group(f"{source[1]} to {target[1]}", (sender, *others))
                verb, mesh_stream = ("send", source) if sender == self._rank else ("receive", target)
                turn = self._turns.take() if has_data and spec.device == "cuda" else None
                steps[self._executor(mesh_stream)].append((verb, group, has_data, turn))
            if sender == self._rank and sender in receivers:
                handoff = Handoff()
                steps[self._executor(source)].append(("send", handoff, has_data, None))
                steps[self._executor(target)].append(("receive", handoff, has_data, None))
        for executor, own in steps.items():
            assert executor
            self._work[executor].append(partial(StreamExecutor.transfer, command=command, steps=own))

    def _lend(self, command: Command, executor: StreamExecutor) -> None:
        loan, slot = command[7], shared.slot_for(self._id, self._rank, command[7].ticket)
        values = executor.attempt(command, lambda: self._shards.read(command[4]))
        slot.out.give(values)

        def finish() -> None:
            outcome = slot.back.take()
            if type(values) is Failure:
                raise Inherited(values)
            if loan.specs is not None and outcome is None:
                raise RuntimeError(f"The actor has stopped or failed, so {loan.name} did not return.")
            result, error = outcome or (None, None)
            if error:
                raise error
            if loan.specs:
                self._shards.store(command[5], loan, result)

        if failure := executor.attempt(command, finish):
            self._shards.fail(failure, command[5], command[6])

    @endpoint(instrument=False)
    def end_loan(self, ticket: int, mesh_stream: MeshStreamId) -> None:
        """The actors have run, or never will."""
        if executor := self._executor(mesh_stream):
            shared.slot_for(self._id, self._rank, ticket).back.give(None)
            executor.inbox.put([lambda _: shared.state.slots.pop((self._id, self._rank, ticket), None)])

    @endpoint(explicit_response_port=True, instrument=False)
    def fetch(self, port: Port[Any], command: Command) -> None:
        def answer(executor: StreamExecutor) -> None:
            if failure := executor.attempt(command, lambda: port.send((None, executor.call(command)))):
                port.send((failure, None))

        executor = self._executor(command[1])
        assert executor
        executor.inbox.put(self._in_turn(command, answer))

    @endpoint(explicit_response_port=True, instrument=False)
    def catch_up(self, port: Port[Any], collect: bool) -> None:
        """Answer once each stream has run what it has been dealt, and `collect` the failures that began here."""
        left = itertools.count(len(self._executors), -1)

        def arrive(_: Any) -> None:
            if not next(left):
                new = self._shards.new_failures
                port.send([new.pop(0) for _ in range(len(new) * collect)])

        for executor in self._executors.values():
            executor.inbox.put([arrive])
        arrive(None)

    @endpoint(instrument=False)
    def lose(self, ranks: frozenset[int]) -> None:
        self._registry.lose(ranks)

    @endpoint(instrument=False)
    def close_group(self, key: Any) -> None:
        """A peer has aborted its end of a group, of which NCCL says nothing."""
        if group := self._registry.groups.get(key):
            group.close(tell_peers=False)

    @endpoint(instrument=False)
    def put(self, group: Any, key: str, value: bytes) -> None:
        self._keys[group][key] = value
        for port in self._waiting.pop((group, key), ()):
            port.send(self._keys[group])

    @endpoint(explicit_response_port=True, instrument=False)
    def look_up(self, port: Port[Any], group: Any, key: str) -> None:
        if key in self._keys[group]:
            port.send(self._keys[group])
        else:
            self._waiting[group, key].append(port)

    def __cleanup__(self, error: BaseException | None) -> None:
        if not hasattr(self, "_shards"):
            return
        executors = list(self._executors.values())
        for executor in executors:
            executor.is_stopped = True
            executor.inbox.put(None)
        self._turns.close()
        for executor in executors:
            executor.thread.join(_STOP_TIMEOUT / len(executors))
        self._registry.close(is_idle=not any(executor.thread.is_alive() for executor in executors))
        slots = shared.state.slots
        for slot in [slots.pop(key) for key in list(slots) if key[:2] == (self._id, self._rank)]:
            slot.out.give(Failure(0, False, self._rank, 0, "The tensor engine has exited."))
            slot.back.give(None)
        self._shards.values.clear()


def _give(command: Command, handoff: Handoff, executor: StreamExecutor) -> None:
    handoff.give(executor.attempt(command, lambda: executor.shards.read(command[4])))


def _take(command: Command, handoff: Handoff, executor: StreamExecutor) -> None:
    if type(values := handoff.take()) is Failure:
        executor.shards.fail(values, command[5], command[6])
    else:
        executor.shards.values.update(zip(command[5], values, strict=True))
