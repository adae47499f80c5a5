"""The backend of a real engine: one `Worker` actor per proc."""

from __future__ import annotations

import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any

from monarch_hpc.actor import ProcMesh
from monarch_hpc.errors import SupervisionError
from monarch_hpc.extension import meshes
from monarch_hpc.extension.encoding import with_source
from monarch_hpc.extension.futures import Future, following, wait, wait_all
from monarch_hpc.shape import Shape, shape_of
from monarch_hpc.tensor.base import call_sites
from monarch_hpc.tensor.commands import Command, Failure, Layout, MeshStreamId, ranks_of
from monarch_hpc.tensor.engine.client import Backend
from monarch_hpc.tensor.failures import DeviceException, RemoteException
from monarch_hpc.tensor.worker.worker import Worker

_LINGER = 0.003  # Seconds that a command waits for others to join its batch.
_BUSY_LINGER = 0.015  # While the script fills whole batches. Each look takes the GIL from it.
_MARK_EVERY, _MOST_MARKS = 2048, 8  # So about 16,000 commands may be unfinished.
_EXIT_TIMEOUT = 60
_MOST_UNREPORTED = 64


class Connection(Backend):
    has_workers = True

    def __init__(self, procs: ProcMesh) -> None:
        group, shape = meshes.group_of(procs), shape_of(procs)
        self.id, self.group, self._shape = os.urandom(6).hex(), group, shape
        self.workers = meshes.spawn_system_actor(procs, "tensor_engine", Worker, self.id, shape)
        self.queue: deque[Command] = deque()
        self._views: dict[Layout, Any] = {}
        self._lost: frozenset[int] = frozenset()
        self._live = [self.workers]  # Views that hold each live worker once.
        self._marks: deque[list[Future[Any]]] = deque()
        self._weight = 0
        self._unreported: dict[float, Failure] = {}
        self._reported: set[float] = set()
        self._tasks: SimpleQueue[Callable[[], Any] | None] = SimpleQueue()
        self.on_end: Callable[[], Any] = lambda: None  # For when no worker is left.
        self._membership = meshes.membership_of(self.workers)
        self._membership.listeners.append(self._on_proc_ended)
        self._note_deaths()
        self.is_here = meshes.includes_this_process(group)
        for view in self._live:
            view.start.broadcast(group.hostnames, group.per_host, meshes.shares_processes(group), self.workers)
        self._thread = threading.Thread(target=self._serve, name="monarch-tensor", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        for task in iter(self._tasks.get, None):
            try:
                task()
            except RuntimeError:  # This process is exiting.
                return

    def _on_proc_ended(self, rank: int, reason: meshes.ExitReason) -> None:
        self._tasks.put(self._announce_deaths)

    def _note_deaths(self) -> frozenset[int]:
        """Return the ranks that have ended since the last time."""
        ranks = self._shape.ndslice
        new = frozenset(rank for rank in list(self._membership.ended) if rank in ranks) - self._lost
        if new:
            self._lost |= new
            self._live = [self.view(((), (), (), rank)) for rank in ranks if rank not in self._lost]
        return new

    def _announce_deaths(self) -> None:
        if self._membership.stopping:
            self._live = []
        elif self._note_deaths():
            for view in self._live:
                view.lose.broadcast(self._lost)
        if not self._live:
            self.on_end()
            self._tasks.put(None)

    def view(self, mesh: Layout) -> Any:
        if mesh not in self._views:
            self._views[mesh] = self.workers._view(Shape(mesh[0], ranks_of(mesh)))
        return self._views[mesh]

    def send(self, commands: list[Command], first: int) -> None:
        for view in [] if self._membership.stopping else self._live:
            view.run.broadcast(commands, first)

    def send_soon(self, flush: Callable[[], None], is_busy: bool) -> None:
        self._tasks.put(partial(time.sleep, _BUSY_LINGER if is_busy else _LINGER))
        self._tasks.put(flush)

    def end_loan(self, ticket: int, mesh_stream: MeshStreamId) -> None:
        def tell() -> None:
            for view in [] if self._membership.stopping else self._live:
                view.end_loan.broadcast(ticket, mesh_stream)

        self._tasks.put(tell)

    def pace(self, weight: int) -> None:
        self._weight += weight
        if self._weight >= _MARK_EVERY:
            self._marks.append(self._mark())
            self._marks.extend([] for _ in range(min(self._weight // _MARK_EVERY - 1, _MOST_MARKS - 1)))
            self._weight = 0
            while len(self._marks) > _MOST_MARKS:
                self._collect(self._marks[0])
                self._marks.popleft()

    def _mark(self) -> list[Future[Any]]:
        """Ask the workers for word when they get this far, and for the failures that have begun on them."""
        return [view.catch_up.call(True) for view in self._live]

    def _collect(self, answers: list[Future[Any]]) -> None:
        for answer in answers:
            for failure in [] if answer.exception() else itertools.chain(*wait(answer).values()):
                if failure.number not in self._reported and failure.lost < 0:
                    self._unreported[failure.number] = min(failure, self._unreported.get(failure.number, failure))
        for number in sorted(self._unreported)[_MOST_UNREPORTED:]:
            del self._unreported[number]

    def catch_up(self, mesh_stream: MeshStreamId) -> Future[Any]:
        answers = self.view(mesh_stream[0]).catch_up.call(False)
        return following(answers, partial(self._read, answers, mesh_stream[0], 0))

    def ask(self, command: Command, guess: Callable[[], Any]) -> Future[list[Any]]:
        mesh, site, runners = command[1][0], command[3], command[7].ranks
        answers = self.view(mesh).fetch.call(command)

        def load() -> list[Any]:
            pairs = self._read(answers, mesh, site)
            if failures := [failure for failure, _ in pairs if failure]:
                raise self.report(min(failures))
            index = ranks_of(mesh).index
            return [pairs[index(rank)][1] for rank in ranks_of(runners)] if runners else [pair[1] for pair in pairs]

        return following(answers, load)

    def _read(self, answers: Future[Any], mesh: Layout, site: int) -> list[Any]:
        try:
            return wait(answers).values()
        except SupervisionError as error:
            raise self._death(ranks_of(mesh)[error.rank or 0], site, error) from None

    def _death(self, rank: int, site: int, error: Exception | None = None) -> DeviceException:
        reason, index = meshes.ended_actors(self.workers)[rank], self._shape.ndslice.index(rank)
        message = f"The tensor worker of rank {index} is gone. {reason.text}"
        return DeviceException(error or SupervisionError(message), call_sites.stack(site), reason.path, message)

    def report(self, failure: Failure) -> Exception:
        if failure.lost in meshes.ended_actors(self.workers):
            return self._death(failure.lost, failure.site)
        self._reported.add(failure.number)
        self._unreported.pop(failure.number, None)
        rank = self._shape.ndslice.index(failure.rank)
        return RemoteException(rank, with_source(failure.text), call_sites.stack(failure.site))

    def close(self) -> None:
        answers = [] if self._membership.stopping else list(itertools.chain(*self._marks, self._mark()))
        try:
            is_done = wait_all(answers, _EXIT_TIMEOUT)
            self._collect([answer for answer in answers if answer.done()])
        finally:
            self._membership.listeners.remove(self._on_proc_ended)
            self._tasks.put(None)
            self._thread.join()
            wait(self.workers.stop("the tensor engine has exited"))
        if self._unreported:
            raise self.report(min(self._unreported.values()))
        if not is_done:
            raise TimeoutError(f"The tensor engine has exited with work that {_EXIT_TIMEOUT} s did not finish.")
