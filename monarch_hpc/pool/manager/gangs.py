"""Runs a task of several ranks. Its workers are new and end with it, since MPI can start only once in a process."""

from __future__ import annotations

import itertools
import math
from functools import partial
from typing import Any

from monarch_hpc.actor import ActorError, SupervisionError
from monarch_hpc.errors import TaskCrashed
from monarch_hpc.extension import allocation, futures, meshes
from monarch_hpc.extension.dealing import Deal
from monarch_hpc.pool.manager.batches import DealRun
from monarch_hpc.pool.manager.hosts import HostUnfit, PoolHost, WorkerHandle, cause_of, crash, read_reply
from monarch_hpc.pool.manager.ledger import TaskLedger
from monarch_hpc.pool.manager.loop import StepLoop, Steps
from monarch_hpc.pool.messages import WorkerShape
from monarch_hpc.pool.node.worker import PoolWorker
from monarch_hpc.pool.task import Task
from monarch_hpc.spmd import hosting
from monarch_hpc.spmd.variables import HostRanks

_CAUSE_SECONDS = 0.3  # A rank's death may be reported after the errors that it has caused in the others.


class Gang(DealRun):
    def __init__(self, ledger: TaskLedger, deal: Deal[Task, PoolHost], loop: StepLoop) -> None:
        super().__init__(ledger, deal)
        self._loop, self._task = loop, deal.tasks[0]
        self._results: dict[int, Any] = {}
        self._failures: list[tuple[PoolHost, BaseException]] = []
        self._lost: tuple[PoolHost, str] | None = None
        self._over: futures.Promise[None] = futures.Promise()

    def steps(self) -> Steps[None]:
        if not self.ledger.begin(self.deal.tasks, 1):
            return
        hosts, threads = [host for host, _ in self.deal.seats], math.ceil(self.deal.needs.cpus)
        procs = hosts[0].setup.spawn(allocation.joined(host.mesh for host in hosts), "ranks", threads)
        places = self._seat(procs, procs.spawn("worker", PoolWorker), threads)
        try:
            serve = partial(meshes.run_on, hosting.first_of(procs), hosting.serve)
            servers = yield futures.gather([serve("torch", procs), serve("pmi", procs)])
        except (SupervisionError, ActorError) as error:
            self._failures.append((hosts[0], crash(self._task, hosts[0].name, f"did not start. {cause_of(error)}")))
        else:
            infos = [server.values()[0] for server in servers]
            for rank, place in enumerate(places):
                self._loop.start(self._run_rank(rank, (*infos, *place, self._task.options.is_command)))
            yield self._over
        if len(self._results) < len(hosts) and len(set(hosts)) > 1:  # A host's death takes longest to be sure of.
            asked = {host: host.agent.facts.call_one() for host in hosts}
            for host, answer in asked.items():
                try:
                    yield answer
                except SupervisionError as error:
                    self._lost = host, host.lost or cause_of(error)
        self._conclude()

    def _seat(self, procs: Any, actors: Any, threads: int) -> list[tuple[HostRanks, int]]:
        """As under torchrun, a rank sees the GPUs of all the ranks on its host, in their order."""
        groups = [(host, list(seats)) for host, seats in itertools.groupby(self.deal.seats, lambda seat: seat[0])]
        places: list[tuple[HostRanks, int]] = []
        for index, (host, seats) in enumerate(groups):
            shape = WorkerShape(threads, tuple(dict.fromkeys(gpu for _, gpus in seats for gpu in gpus)), math.inf)
            ranks = HostRanks(len(places), len(seats), len(self.deal.seats), index, len(groups))
            host.make_way(shape)
            for local_rank in range(len(seats)):
                self.workers.append(WorkerHandle(host, shape, procs, actors.slice(hosts=len(places))))
                places.append((ranks, local_rank))
        return places

    def _run_rank(self, rank: int, place: tuple[Any, ...]) -> Steps[None]:
        worker, task = self.workers[rank], self._task
        host, error = worker.host, None
        name = host.name if task.options.is_command else f"{host.name} (rank {rank})"
        try:
            yield from worker.start(place)
            (outcome,), buffers, _, was_warned, _ = read_reply((yield (yield from worker.send([task], 0))))
            value, error = task.read(outcome, buffers, name) if type(outcome) is tuple else (outcome, None)
            if was_warned and (error or task.options.is_command):
                self._lost = host, "SLURM is ending its job"
            elif not error:
                self._results[rank] = value
        except HostUnfit as unfit:
            error = crash(task, name, f"did not run, because {unfit}")
        except (SupervisionError, ActorError) as death:
            if self._over.done():
                return
            try:
                error = crash(task, name, (yield from worker.examine(death))[1] or cause_of(death))
            except (SupervisionError, ActorError) as silence:
                self._lost = host, host.lost or cause_of(silence)
        if error:
            self._failures.append((host, error))
        if len(self._results) == len(self.workers):
            self._over.set(None)
        elif rank not in self._results:
            self._loop.later(_CAUSE_SECONDS, partial(self._over.set, None))

    def _conclude(self) -> None:
        task, host, has_succeeded = self._task, self.workers[0].host, len(self._results) == len(self.workers)
        for worker in self.workers:
            worker.end(at_once=not has_succeeded)
        if self._lost or self.is_signalled:
            self.ledger.lose(task, *(self._lost or (host, "its job is near its end")))
        elif has_succeeded:
            self.ledger.succeed([(task, [self._results[rank] for rank in sorted(self._results)])], host)
        else:
            self.ledger.fail(task, *min(self._failures, key=lambda failure: not isinstance(failure[1], TaskCrashed)))
