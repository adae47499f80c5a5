"""Runs one deal on one worker, and accounts for each of its tasks exactly once, whatever happens to the worker."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Sequence
from typing import Any

from monarch_hpc.actor import ActorError, SupervisionError
from monarch_hpc.extension import futures
from monarch_hpc.extension.dealing import Deal
from monarch_hpc.pool.manager.hosts import HostUnfit, PoolHost, WorkerHandle, cause_of, crash, read_reply
from monarch_hpc.pool.manager.ledger import TaskLedger
from monarch_hpc.pool.manager.loop import Steps
from monarch_hpc.pool.messages import WorkerShape
from monarch_hpc.pool.node import slate
from monarch_hpc.pool.task import Task, TaskFuture


class DealRun:
    """A deal that is under way. Its `steps` may raise `HostUnfit`, once its tasks are accounted for."""

    def __init__(self, ledger: TaskLedger, deal: Deal[Task, PoolHost]) -> None:
        self.ledger, self.deal, self.began = ledger, deal, time.monotonic()
        self.workers: list[WorkerHandle] = []
        self.is_signalled = False

    def steps(self) -> Steps[None]:
        raise NotImplementedError

    def warn(self) -> None:
        """Send the task the signal that it has asked for. It then runs again, however it ends."""
        if (number := self.deal.tasks[0].options.signal) and not self.is_signalled:
            self.is_signalled = True
            self.signal(number)

    def signal(self, number: int) -> None:
        for worker in self.workers:
            worker.is_signalled = True  # It gets no other task, which the signal might hit.
            worker.host.tell("signal", worker.number, worker.batch, int(number))

    def is_only(self, future: TaskFuture) -> bool:
        """Say whether its workers run this future's task now, and will run no other."""
        return self.deal.tasks[0].future is future


class Batch(DealRun):
    """Of its tasks, those before `_done` have ended, and those from `_end` on have been given back."""

    _call: futures.Future[Any] | None = None
    _recall: futures.Future[tuple[int, bytes]] | None = None
    _done = _end = 0

    def steps(self) -> Steps[None]:
        ledger, (self._host, gpus) = self.ledger, self.deal.seats[0]
        worker = self._host.take_worker(
            WorkerShape(math.ceil(self.deal.needs.cpus), gpus, self.deal.needs.gpus, self.deal.needs.mem)
        )
        self.workers.append(worker)
        self._tasks = ledger.begin(self.deal.tasks, worker.tasks_left)
        self._end = len(self._tasks)
        try:
            if not worker.is_ready:
                yield from worker.start()
            if self._end:
                self._call = yield from worker.send(self._tasks[: self._end], ledger.dealer.batch_seconds)
                self._tasks[0].future.call = self._call if self._end == 1 else None
                try:
                    reply = yield self._call
                finally:
                    self._tasks[0].future.call = None
        except HostUnfit:
            self._give_back(self._end - self._done)
            worker.end(at_once=True)
            raise
        except (SupervisionError, ActorError, ValueError, MemoryError) as error:  # The last two, if it is too large.
            yield from self._on_crash(worker, error)
        else:
            if self._call:
                self._on_reply(worker, reply)
        if self._recall and not self._recall.done():  # Or the agent might take tokens of the worker's next batch.
            with contextlib.suppress(SupervisionError):
                yield self._recall
        self._host.put_back(worker)

    def _on_reply(self, worker: WorkerHandle, reply: Any) -> None:
        outcomes, buffers, seconds, was_warned, is_spent = read_reply(reply)
        ran = self._tasks[: len(outcomes)]
        if len(ran) < self._end:  # No more fit in one batch, be it for their time or for their results.
            seconds = max(seconds, self.ledger.dealer.batch_seconds)
        for pace in {task.pace for task in ran}:
            pace.note(seconds / len(ran))
        last = outcomes[-1]
        has_failed = type(last) is tuple and last[0]
        # A command may have stopped early, with status 0.
        if self.is_signalled or (was_warned and (has_failed or ran[-1].options.is_command)):
            self._settle(outcomes[:-1])
            self._lose(1, "SLURM is ending its job")
        else:
            self._settle(outcomes, buffers)
        self._give_back(self._end - self._done)
        worker.tasks_left, worker.has_served = worker.tasks_left - len(ran), True
        if is_spent or worker.is_signalled or not worker.tasks_left:
            worker.end(at_once=False)

    def _on_crash(self, worker: WorkerHandle, error: Exception) -> Steps[None]:
        try:
            outcomes, what = yield from worker.examine(error)
        except (SupervisionError, ActorError) as silence:
            self._lose(self._end - self._done, self._host.lost or cause_of(silence))
        else:
            self._settle(outcomes)
            if what and self.is_signalled:
                self._lose(1, "its job is near its end")
            elif what and self._done < self._end:
                self._done += 1
                task = self._tasks[self._done - 1]
                self.ledger.fail(task, self._host, crash(task, self._host.name, what))
            self._give_back(self._end - self._done)
        worker.end(at_once=True)

    def _settle(self, outcomes: list[Any], buffers: Sequence[Any] = ()) -> None:
        first, self._done = self._done, max(self._done, len(outcomes))
        if first < self._done:
            self.ledger.settle(self._tasks[first : self._done], outcomes[first:], buffers, self._host)

    def _lose(self, count: int, why: str) -> None:
        first, self._done = self._done, min(self._done + count, self._end)
        for task in reversed(self._tasks[first : self._done]):
            self.ledger.lose(task, self._host, why)

    def _give_back(self, count: int) -> None:
        if count > 0:
            self._end -= count
            self.ledger.give_back(self._tasks[self._end : self._end + count])

    def is_only(self, future: TaskFuture) -> bool:
        return self._end - self._done == 1 and self._tasks[self._done].future is future

    @property
    def is_shared(self) -> bool:
        """Say whether more than one task depends on this worker."""
        return self._end - self._done > 1

    @property
    def holds_others(self) -> bool:
        """Say whether that is so, and no answer is on its way."""
        return self.is_shared and not (self._call and self._call.done()) and not self._recall

    def recall(self) -> Steps[None]:
        """Free the tasks before and behind a long one."""
        worker = self.workers[0]
        if not worker.is_ready:
            return self._give_back(self._end - 1)
        if self._call:
            self._recall = self._host.agent.recall.call_one(worker.number, worker.batch)
            with contextlib.suppress(SupervisionError):
                count, log = yield self._recall
                self._give_back(min(count, self._end - self._done))
                self._settle(slate.outcomes_in(log))
            self._recall = None
