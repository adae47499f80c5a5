"""Each task from its arrival to its future's end: what it waits for, whether its result is known, and its retries."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from functools import partial
from typing import TYPE_CHECKING, Any

from monarch_hpc.errors import RunAgain
from monarch_hpc.extension.dealing import Dealer
from monarch_hpc.pool.manager.hosts import PoolHost, crash
from monarch_hpc.pool.manager.loop import StepLoop
from monarch_hpc.pool.packing import TaskPacker
from monarch_hpc.pool.policy.health import Health
from monarch_hpc.pool.task import Task

if TYPE_CHECKING:
    from monarch_hpc.pool.results.keeper import KeptResults


class TaskLedger:
    """Only the pool's thread uses it."""

    def __init__(
        self, loop: StepLoop, dealer: Dealer[Task, PoolHost], packer: TaskPacker, results: KeptResults | None
    ) -> None:
        self._loop, self.dealer, self._packer, self._results = loop, dealer, packer, results
        self.health = Health(dealer)
        self.on_broken_host: Callable[[PoolHost, BaseException], object]
        self.unfinished: set[Task] = set()
        self._blocked: dict[Task, int] = {}  # How many futures each still waits for.
        self.running = self.done = self.failed = self.reused = 0
        self.error: BaseException | None = None  # With this, the pool is broken.

    def add(self, task: Task) -> None:
        """It is among the `unfinished` already."""
        if task.refusal or self.error:
            self.end(task, task.refusal or self.error)
        elif task.awaited:
            self._blocked[task] = len(task.awaited)
            for future in task.awaited:
                future.add_done_callback(partial(self._notify, task))
        elif self._results:
            self._admit(task, ())
        else:
            self.dealer.add(task)

    def _notify(self, task: Task, awaited: Future[Any]) -> None:
        self._loop.soon(partial(self._on_awaited, task, awaited))

    def _on_awaited(self, task: Task, awaited: Future[Any]) -> None:
        if task not in self._blocked:
            return
        self._blocked[task] -= 1
        if awaited.cancelled():
            task.future.cancel()
        elif error := awaited.exception():
            self.end(task, error)
        elif not self._blocked[task]:
            del self._blocked[task]
            values, task.awaited = [future.result() for future in task.awaited], ()
            try:
                task.results = list(map(self._packer.result, values))
            except Exception as error:
                return self.end(task, error)
            self._admit(task, values)

    def _admit(self, task: Task, values: Sequence[Any]) -> None:
        if self._results and (found := self._results.find(task, values)):
            self.reused += 1
            task.future.is_reused = True
            self._deliver([(task, found[0])] if self.begin([task], 1) else [])
        else:
            self.dealer.add(task)

    def sweep(self) -> None:
        """Forget the tasks that have been cancelled."""
        blocked = [task for task in self._blocked if task.future.cancelled()]
        for task in [*blocked, *self.dealer.withdraw(lambda task: task.future.cancelled())]:
            self.end(task, None)

    def begin(self, tasks: list[Task], most: float) -> list[Task]:
        """Return the first tasks that have not been cancelled, and now cannot be."""
        if len(tasks) > most:
            self.dealer.give_back(tasks[int(most) :])
            tasks = tasks[: int(most)]
        begun = [task for task in tasks if task.future.set_running_or_notify_cancel()]
        if len(begun) < len(tasks):
            self.unfinished -= set(tasks) - set(begun)
        self.running += len(begun)
        return begun

    def give_back(self, tasks: list[Task]) -> None:
        self.running -= len(tasks)
        if not self.error:
            for task in tasks:
                task.future.set_pending()
            self.dealer.give_back(tasks)

    def settle(self, tasks: list[Task], outcomes: list[Any], buffers: Sequence[Any], host: PoolHost) -> None:
        succeeded: list[tuple[Task, Any]] = []
        for task, outcome in zip(tasks, outcomes, strict=True):
            if type(outcome) is tuple:
                outcome, error = task.read(outcome, buffers if task is tasks[-1] else (), host.name)
                if error is not None:
                    self.succeed(succeeded, host)
                    succeeded = []
                    self.fail(task, host, error)
                    continue
            succeeded.append((task, outcome))
        self.succeed(succeeded, host)

    def succeed(self, results: list[tuple[Task, Any]], host: PoolHost) -> None:
        if results and not self.error:
            host.successes += 1
            self.health.on_success(host, results[-1][0], len(results))
            if self._results:
                self._results.keep(results)
            self._deliver(results)

    def _deliver(self, results: list[tuple[Task, Any]]) -> None:
        self.running -= len(results)
        self.done += len(results)
        for task, value in results:
            self.unfinished.remove(task)
            task.future.set_result(value)

    def fail(self, task: Task, host: PoolHost, error: BaseException) -> None:
        if host.is_ending or host.lost:
            return self.lose(task, host, host.lost or "SLURM is ending its job")
        if isinstance(error, RunAgain):
            return self._retry(task, host, error, is_lost=True)
        self._retry(task, host, error, is_lost=False)
        if not (self.error or task.future.is_killed) and self.health.on_failure(host, task, time.monotonic()):
            self.on_broken_host(host, error)

    def lose(self, task: Task, host: PoolHost, why: str) -> None:
        what = f"was lost with its host, in its run number {len(task.future.attempts) + 1}: {why.rstrip('.')}."
        self._retry(task, host, crash(task, host.name, what), is_lost=True)

    def _retry(self, task: Task, host: PoolHost, error: BaseException, is_lost: bool) -> None:
        self.running -= 1
        task.future.attempts = [*task.future.attempts, error]
        if not (self.error or task.future.is_killed) and self.dealer.retry(task, host, is_lost):
            task.future.set_pending()
        else:
            self.end(task, error)

    def end(self, task: Task, error: BaseException | None) -> None:
        """Fail a task that neither the dealer nor a worker will bring up again, unless it has been cancelled."""
        if task in self.unfinished:
            self.unfinished.remove(task)
            self._blocked.pop(task, None)
            if task.future.running() or task.future.set_running_or_notify_cancel():
                self.failed += 1
                with contextlib.suppress(InvalidStateError):
                    task.future.set_exception(error)

    def end_all(self) -> None:
        self.dealer.withdraw(bool)
        for task in list(self.unfinished):
            self.end(task, self.error)
