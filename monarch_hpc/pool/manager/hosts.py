"""One host of a pool, as the pool's thread knows it: its agent, its blobs and its workers."""

from __future__ import annotations

import itertools
import math
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from monarch_hpc.actor import ActorError, HostMesh, ProcMesh, SupervisionError, default_bootstrap_cmd
from monarch_hpc.errors import TaskCrashed
from monarch_hpc.extension import allocation, dealing, futures, meshes, process
from monarch_hpc.pool.manager.loop import Steps
from monarch_hpc.pool.messages import MAPPED, AgentFacts, WorkerShape
from monarch_hpc.pool.node import environment, slate
from monarch_hpc.pool.node.agent import PoolAgent
from monarch_hpc.pool.node.worker import PoolWorker
from monarch_hpc.pool.packing import Blob
from monarch_hpc.pool.task import Task

_USUAL = WorkerShape(1, ())
_STARTS = 3  # A host is unfit once so many workers in a row have died as they started.
_SPARE_WORKERS = 4  # Idle ones of other shapes, beyond one for each CPU.


class HostUnfit(Exception):
    """A worker has not started. Unless that `is_final` for its host, another may."""

    def __init__(self, why: str, is_final: bool = True) -> None:
        super().__init__(why)
        self.is_final = is_final


@dataclass
class Setup:
    """What all the workers of a pool share."""

    cwd: bytes
    initializer: Task | None
    tasks_per_worker: float
    numbers: Iterator[int] = field(default_factory=lambda: itertools.count(1))  # For workers and batches.
    ending: set[futures.Future[None]] = field(default_factory=set)

    def spawn(self, hosts: HostMesh, name: str, threads: int) -> ProcMesh:
        """Procs with equal variables share a fork server, so the agent takes those of the usual worker."""
        command = default_bootstrap_cmd().with_env(environment.thread_variables(threads))
        return meshes.spawn_expendable(hosts, name=name, bootstrap_command=command)

    def end(self, procs: ProcMesh, at_once: bool) -> futures.Future[None]:
        """An idle worker runs its exit hooks and flushes its files."""
        over = meshes.kill(procs, "its task has ended") if at_once else procs.stop("its pool needs it no more")
        self.ending.add(over)
        futures.on_done(over, lambda: self.ending.discard(over))
        return over


def cause_of(error: Exception) -> str:
    """Return it without the first line, which names actors that the user knows nothing of."""
    return str(error).split("\n", 1)[-1].strip()


class PoolHost(dealing.DealtHost):
    facts: AgentFacts

    def __init__(self, mesh: HostMesh, setup: Setup, ends_at: float = math.inf, notice: float = 0) -> None:
        """`notice` is how long before its end the tasks are warned."""
        super().__init__(dealing.Size(), ends_at)
        self.mesh, self.setup, self.notice, self.name = mesh, setup, notice, allocation.hostnames(mesh)[0]
        self.idle_since, self.successes, self.failed_starts = time.monotonic(), 0, 0
        self.has_worked = False
        self.is_warned = False  # Its job is near its end.
        self.is_ending = False  # SLURM is ending its job, so what fails here has failed for that reason.
        self.lost = ""  # Why it has left the pool.
        self.workers: set[WorkerHandle] = set()
        self._idle: dict[WorkerShape, list[WorkerHandle]] = {}
        self._blobs: dict[int, futures.Future[dict[int, int]]] = {}
        self._has_limits = False
        self._procs = setup.spawn(mesh, "pool-agent", 1)
        self.agent = self._procs.spawn("agent", PoolAgent)
        self._idle[_USUAL] = [self._new_worker(_USUAL)]  # It starts while the agent does.

    def start(self, most_cpus: float) -> Steps[None]:
        self.facts = yield self.agent.facts.call_one()
        super().__init__(self.facts.size._replace(cpus=min(self.facts.size.cpus, most_cpus)), self.ends_at)
        self.idle_since = time.monotonic()

    def close(self, why: str) -> None:
        self.lost = why
        idle = [worker for workers in self._idle.values() for worker in workers]
        ends = [worker.end(at_once=worker not in idle) for worker in list(self.workers)]
        self._idle.clear()
        self._closed = futures.gather([*filter(None, ends), self.setup.end(self._procs, at_once=True)])

    def when_closed(self, action: Callable[[], object]) -> None:
        futures.on_done(self._closed, action)

    def tell(self, endpoint: str, *args: Any) -> None:
        """Call the agent, for no answer. Its death is news that comes another way."""
        if not self.lost:
            futures.on_done(call := getattr(self.agent, endpoint).call_one(*args), call.exception)

    def enforce_limits(self) -> None:
        if not self._has_limits:
            self._has_limits = True
            self.tell("enforce_limits")

    def send(self, blobs: Sequence[Blob]) -> Steps[dict[int, int]]:
        """Return the agent's descriptors of blobs, once it has them."""
        if missing := {blob.number: pickle.PickleBuffer(blob.data) for blob in blobs if blob.number not in self._blobs}:
            self._blobs.update(dict.fromkeys(missing, self.agent.keep.call_one(missing)))
        found = {}
        for number, kept in {blob.number: self._blobs[blob.number] for blob in blobs}.items():
            try:
                found[number] = (futures.wait(kept) if kept.done() else (yield kept))[number]
            except ActorError:  # It may have memory again later.
                self._blobs = {other: call for other, call in self._blobs.items() if call is not kept}
                raise
        return found

    def forget(self, blob: int) -> None:
        if self._blobs.pop(blob, None):
            self.tell("forget", blob)

    def take_worker(self, shape: WorkerShape) -> WorkerHandle:
        if not (idle := self._idle.get(shape)) or shape.gpus:
            self.make_way(shape)
        return idle.pop() if idle else self._new_worker(shape)

    def _new_worker(self, shape: WorkerShape) -> WorkerHandle:
        procs = self.setup.spawn(self.mesh, self.name, shape.threads)
        return WorkerHandle(self, shape, procs, procs.spawn("worker", PoolWorker))

    def put_back(self, worker: WorkerHandle) -> None:
        if worker in self.workers:
            self._idle.setdefault(worker.shape, []).append(worker)

    def make_way(self, shape: WorkerShape) -> None:
        """End idle workers of other shapes. They keep their memory, on their GPUs too."""
        extra = len(self.workers) - self.size.cpus - _SPARE_WORKERS
        for other, idle in self._idle.items():
            while idle and other != shape and (extra >= 0 or not set(other.gpus).isdisjoint(shape.gpus)):
                idle.pop().end(at_once=False)
                extra -= 1


class WorkerHandle:
    def __init__(self, host: PoolHost, shape: WorkerShape, procs: ProcMesh, actor: Any) -> None:
        self.host, self.shape, self._procs, self.actor = host, shape, procs, actor
        self.number, self.batch = next(host.setup.numbers), -1
        self.tasks_left, self.is_ready = host.setup.tasks_per_worker, False
        self._run, self._has_slate, self.has_served = actor.run, False, False
        self.is_signalled = False
        host.workers.add(self)

    def start(self, rank: tuple[Any, ...] = ()) -> Steps[None]:
        host, setup = self.host, self.host.setup
        try:
            self._has_slate = True
            paths = yield host.agent.open_slate.call_one(self.number)
            yield self.actor.start.call_one(paths, host.facts.agent_pid, self.shape, setup.cwd, process.is_controller())
            if rank:
                yield self.actor.become_rank.call_one(*rank)
            if setup.initializer:
                reply = yield (yield from self.send([setup.initializer], 0))
                if type(outcome := read_reply(reply)[0][0]) is tuple and outcome[0]:
                    error = setup.initializer.read(outcome, (), host.name)[1]
                    raise HostUnfit(f"its initializer failed. {error and (error.__cause__ or error)}")
        except (SupervisionError, ActorError) as error:
            host.failed_starts += 1
            raise HostUnfit(f"a worker did not start there. {cause_of(error)}", host.failed_starts >= _STARTS) from None
        self.is_ready, host.failed_starts = True, 0

    def send(self, tasks: Sequence[Task], budget: float) -> Steps[futures.Future[Any]]:
        """Return the call that runs these tasks, for at most about `budget` seconds."""
        self.batch, blobs = next(self.host.setup.numbers), list[Blob]()
        orders, needs = [task.order(blobs) for task in tasks], tasks[0].needs
        own: dict[int, bytes] = {}
        for blob in blobs:  # One that no other task has had goes straight to the worker.
            if (uses := blob.uses + 1) == 2 and len(blob.data) < MAPPED:
                own[blob.number] = blob.data
            blob.uses = uses
        shared = [blob for blob in blobs if blob.number not in own]
        descriptors = (yield from self.host.send(shared)) if shared else {}
        if needs.seconds or needs.mem:
            self.host.enforce_limits()
        limits = needs.seconds, needs.mem, tasks[0].options.is_command
        request = self.batch, budget, limits, descriptors, list(own), orders
        return self._run.call_one(pickle.dumps(request, 5), *own.values())

    def examine(self, error: Exception) -> Steps[tuple[list[Any], str]]:
        """After its death, return its batch's outcomes, and what has killed the next task, unless that is innocent.

        This raises `SupervisionError` if the host is gone too.
        """
        self._has_slate = False
        log, verdict = yield self.host.agent.close_slate.call_one(self.number, self.batch)
        outcomes = slate.outcomes_in(log or b"")
        if log is None:  # Only a worker that has been idle may have died of something else.
            return outcomes, "" if self.has_served else f"did not reach its worker. {cause_of(error)}"
        if verdict and verdict[:2] != (self.batch, len(outcomes)):
            return outcomes, ""
        return outcomes, f"{verdict[2]}." if verdict else f"has ended its worker. {cause_of(error)}"

    def end(self, at_once: bool) -> futures.Future[None] | None:
        if self not in self.host.workers:
            return None
        self.host.workers.remove(self)
        if self._has_slate:
            self.host.tell("close_slate", self.number)
        return self.host.setup.end(self._procs, at_once)


def read_reply(reply: Any) -> tuple[list[Any], Sequence[Any], float, bool, bool]:
    """Return the outcomes, the buffers of the last, and the rest of what `PoolWorker.run` answers."""
    data, buffers = (reply, ()) if type(reply) is bytes else reply
    outcomes, seconds, was_warned, is_spent = pickle.loads(data)
    return outcomes, buffers, seconds, was_warned, is_spent


def crash(task: Task, place: str, what: str) -> TaskCrashed:
    return TaskCrashed(f"The task {task}, on {place}, {what}")
