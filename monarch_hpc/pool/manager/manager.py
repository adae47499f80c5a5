"""The pool's thread: it takes tasks and hosts as they come, starts what the dealer deals, and ends it all."""

from __future__ import annotations

import math
import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from monarch_hpc.actor import ActorError, HostMesh, SupervisionError
from monarch_hpc.errors import UsageError
from monarch_hpc.extension import allocation, futures, process, system
from monarch_hpc.extension.dealing import BATCH_SECONDS, Dealer, TaskNeeds
from monarch_hpc.pool.manager.batches import Batch, DealRun
from monarch_hpc.pool.manager.hosts import HostUnfit, PoolHost, Setup, cause_of
from monarch_hpc.pool.manager.ledger import TaskLedger
from monarch_hpc.pool.manager.loop import StepLoop, Steps
from monarch_hpc.pool.packing import TaskPacker
from monarch_hpc.pool.policy.growth import HostOffer, shortfall
from monarch_hpc.pool.task import OutOfTime, Task, TaskFuture

if TYPE_CHECKING:
    from monarch_hpc.pool.results.keeper import KeptResults

_TICK, _SWEEP, _RECALL = 0.25, 0.02, 0.025
_KEPT_BATCH_SECONDS = 0.003  # Tasks that have ended in an unfinished batch are not on disk yet.
_STOP_SECONDS = 15


class PoolStatus(NamedTuple):
    waiting: int
    running: int
    done: int
    failed: int
    hosts: int
    reason: str
    """Why the next task waits, if one does."""


class Supply(Protocol):
    """Where hosts come from. The pool's thread calls it."""

    @property
    def reason(self) -> str:
        """Why the next host is not here yet."""

    def offers(self) -> list[HostOffer]:
        """Return the hosts that may yet come."""

    def covers(self, host: PoolHost) -> bool:
        """Say whether a host that is here counts among those."""

    def review(self, now: float) -> None: ...

    def on_gone(self, host: PoolHost, is_to_blame: bool) -> None: ...

    def close(self) -> None: ...


class Manager:
    def __init__(self, most: int | None, setup: Callable[[TaskPacker], Setup], results: KeptResults | None) -> None:
        self.loop, self._results = StepLoop(self._deal, self._on_error), results
        self.packer = TaskPacker(lambda blob: self.loop.soon(partial(self._forget, blob)))
        self.dealer: Dealer[Task, PoolHost] = Dealer(most, _KEPT_BATCH_SECONDS if results else BATCH_SECONDS)
        self.ledger, self.setup = TaskLedger(self.loop, self.dealer, self.packer, results), setup(self.packer)
        self.ledger.on_broken_host = self._on_broken_host
        self.supplies: list[Supply] = []
        self.sweeps: dict[Any, Any] = {}  # The maps that have items left. They keep the pool from being dropped.
        self.joining: set[PoolHost] = set()
        self.cpus, self.reason = 0.0, ""  # For other threads to read.
        self.lock = system.RLock()  # No task slips in behind the pool's end.
        self._arrivals: deque[Task] = deque()
        self._runs: dict[DealRun, None] = {}
        self._is_woken = self._is_closing = self._is_sweep_due = self._is_recall_due = self._is_reviewed = False
        self._last_loss = ""
        self.thread = threading.Thread(target=self._serve, name="monarch-pool", daemon=True)
        self.over = threading.Event()

    # For any thread.

    def submit(self, task: Task) -> None:
        """Hold `lock`."""
        self._arrivals.append(task)
        if not self._is_woken:
            self._is_woken = True
            (self.loop.soon if self.ledger.unfinished else self.loop.visit)(self.take_arrivals)

    def follow(self, future: TaskFuture) -> None:
        """Take the answer on this thread, if the task is the only one."""
        if len(self.ledger.unfinished) == 1 and not self._is_closing and (call := future.call):
            self.loop.visit(int, call)

    def unfinished(self) -> set[Task]:
        return {*self._arrivals.copy(), *self.ledger.unfinished.copy()}

    def on_cancel(self) -> None:
        if not self._is_sweep_due:
            self._is_sweep_due = True
            self.loop.soon(partial(self.loop.later, _SWEEP, self._sweep))

    def status(self) -> PoolStatus:
        ledger = self.ledger
        running = min(ledger.running, self.dealer.deals)
        waiting = max(len(ledger.unfinished) + len(self._arrivals) - running, 0)
        return PoolStatus(waiting, running, ledger.done, ledger.failed, len(self.dealer.hosts), self.reason)

    # For the pool's thread.

    def _serve(self) -> None:
        try:
            self.loop.later(_TICK, self._tick)
            self.loop.run(lambda: self.ledger.error or (self._is_closing and not self.ledger.unfinished))
        finally:
            self.fail(BrokenExecutor("The pool has ended."))
            self._close()

    def take_arrivals(self) -> None:
        self._is_woken, arrivals = False, self._arrivals
        for _ in range(len(arrivals)):
            self.ledger.unfinished.add(arrivals[0])  # First, so that another thread finds it in one of the two.
            self.ledger.add(arrivals.popleft())

    def _deal(self) -> None:
        if not self.dealer.waiting:
            return
        for deal in self.dealer.deal(now := time.monotonic()):
            if deal.tasks[0].options.signal and deal.seats[0][0].is_warned:  # No other job will take its place.
                self.dealer.release(deal)
                self.ledger.end(deal.tasks[0], OutOfTime(f"The task {deal.tasks[0]} has no time left in this job."))
            elif deal.tasks[0].options.has_ranks:
                from monarch_hpc.pool.manager.gangs import Gang

                self.loop.start(self._follow(Gang(self.ledger, deal, self.loop)))
            else:
                self.loop.start(self._follow(Batch(self.ledger, deal)))
            if not deal.tasks[0].future.running():  # It was cancelled, so there may be room again.
                self.loop.soon(int)
            if len(deal.tasks) > 1 and not self._is_recall_due:
                self._is_recall_due = True
                self.loop.later(_RECALL, self._recall)
        if self.dealer.waiting and not self._is_reviewed:
            self._is_reviewed = True
            self._review(now)

    def _follow(self, run: DealRun) -> Steps[None]:
        self._runs[run] = None
        try:
            yield from run.steps()
        except HostUnfit as unfit:
            if unfit.is_final:
                self.drop(run.deal.seats[0][0], str(unfit), is_to_blame=True)
        del self._runs[run]
        self.dealer.release(run.deal)
        for host, _ in run.deal.seats:
            host.idle_since, host.has_worked = time.monotonic(), True

    def _recall(self) -> None:
        batches = [run for run in self._runs if isinstance(run, Batch) and len(run.deal.tasks) > 1]
        dealer, now = self.dealer, time.monotonic()
        for batch in batches:
            is_needed = not dealer.waiting and dealer.deals < dealer.width(batch.deal.needs)  # A worker is free.
            if batch.holds_others and now - batch.began > _RECALL + dealer.batch_seconds * (not is_needed):
                self.loop.start(batch.recall())
        self._is_recall_due = any(batch.is_shared for batch in batches)
        if self._is_recall_due:
            self.loop.later(_RECALL, self._recall)

    def _sweep(self) -> None:
        self._is_sweep_due = False
        self.take_arrivals()
        self.ledger.sweep()

    def _forget(self, blob: int) -> None:
        for host in self.dealer.hosts:
            host.forget(blob)

    def _tick(self) -> None:
        self.loop.later(_TICK, self._tick)
        self.take_arrivals()  # Ctrl-C may have cut a submit short.
        self.ledger.health.review(time.monotonic())
        self._is_reviewed = True
        self._deal()
        self._review(time.monotonic())
        self._is_reviewed = bool(self.dealer.waiting)
        if self._results:
            self._results.check()

    def _review(self, now: float) -> None:
        """Refuse the tasks that can never run, say why the others wait, and grow or shrink."""
        for host in list(self.dealer.hosts):
            if now >= host.ends_at - host.notice:
                self.warn(host)
        self._refuse_misfits(now)
        for supply in self.supplies:
            supply.review(now)
        self.reason = self._why_waiting()

    def offers(self, now: float) -> list[HostOffer]:
        """Return all the hosts that the pool has or may get."""
        offers = [
            HostOffer(host.size, host.ends_at - now) for host in self.dealer.hosts if not self._is_replaceable(host)
        ]
        return offers + [offer for supply in self.supplies for offer in supply.offers()]

    def measure(self, needs: TaskNeeds, width: Future[int]) -> None:
        """Tell how many such tasks could run at once."""
        if self.joining:
            return self.loop.later(_SWEEP / 4, partial(self.measure, needs, width))
        seats = sum(offer.seats(needs) * offer.hosts for offer in self.offers(time.monotonic()))
        width.set_result(min(seats // needs.ranks, self.dealer.most))

    def kill(self, future: TaskFuture) -> None:
        """Try until it has ended, since its worker may still be starting."""
        future.is_killed = True
        if not (future.cancel() or future.done()):
            for run in self._runs:
                if run.is_only(future):
                    run.signal(signal.SIGKILL)
            self.loop.later(_TICK / 2, partial(self.kill, future))

    def _refuse_misfits(self, now: float) -> None:
        offers = self.offers(now)
        if not self.joining and not offers and self.ledger.unfinished:
            return self.fail(BrokenExecutor(f"The pool has no host left. {self._last_loss}"))
        if not self.joining and (lacks := {n: why for n, _ in self.dealer.backlog() if (why := shortfall(n, offers))}):
            can_grow = any(supply.offers() for supply in self.supplies)
            for task in self.dealer.withdraw(lambda task: task.needs in lacks):
                kind = UsageError if can_grow or shortfall(task.needs._replace(seconds=0), offers) else OutOfTime
                advice = "Ask for less, or give the pool larger hosts or more time."
                self.ledger.end(task, kind(f"The task {task} needs {lacks[task.needs]}. {advice}"))

    def _is_replaceable(self, host: PoolHost) -> bool:
        return any(supply.covers(host) for supply in self.supplies)

    def _why_waiting(self) -> str:
        if not self.dealer.waiting:
            return "waiting for the results of other tasks" * (len(self.ledger.unfinished) > self.ledger.running)
        if self.dealer.deals >= self.dealer.most:
            return f"at most {self.dealer.most} run at once"
        reasons = [supply.reason for supply in self.supplies if supply.reason]
        return "hosts are starting" if self.joining else reasons[0] if reasons else "no host has room"

    # Hosts.

    def add_host(self, mesh: HostMesh, ends_at: float, notice: float, most_cpus: float = math.inf) -> PoolHost:
        host = PoolHost(mesh, self.setup, ends_at, notice)
        self.joining.add(host)
        self.loop.start(self._join(host, most_cpus))
        return host

    def _join(self, host: PoolHost, most_cpus: float) -> Steps[None]:
        try:
            yield from host.start(most_cpus)
        except (SupervisionError, ActorError) as error:
            return self.drop(host, f"the pool's agent did not start there. {cause_of(error)}", is_to_blame=True)
        if not host.lost:
            self.joining.remove(host)
            self.dealer.add_host(host)
            self.cpus += host.size.cpus
            self._is_reviewed = False
            process.watch(host.facts.agent_address, partial(self.loop.soon, partial(self._on_agent_end, host)))

    def _on_agent_end(self, host: PoolHost) -> None:
        self.loop.start(self._ask_why(host))

    def _ask_why(self, host: PoolHost) -> Steps[None]:
        if not host.lost:
            try:
                yield host.agent.facts.call_one()
            except SupervisionError as error:
                self.drop(host, cause_of(error), is_to_blame=False)

    def _on_broken_host(self, host: PoolHost, error: BaseException) -> None:
        self.drop(host, f"tasks fail there and succeed elsewhere. The last said: {error}", is_to_blame=True)

    def warn(self, host: PoolHost) -> None:
        """Its job is near its end."""
        host.is_warned = True
        for run in self._runs:
            if any(seat[0] is host for seat in run.deal.seats):
                run.warn()

    def warn_all(self) -> None:
        """The pool's own job is."""
        for host in self.dealer.hosts:
            self.warn(host)

    def drop(self, host: PoolHost, why: str, is_to_blame: bool = False, is_news: bool = True) -> None:
        if host.lost:
            return
        is_to_blame &= not (host.is_ending or allocation.are_lost(host.mesh)) or host in self.joining
        self.joining.discard(host)
        if host in self.dealer.hosts:
            self.dealer.remove_host(host)
            self.cpus -= host.size.cpus
        self.ledger.health.forget(host)
        host.close(why)
        self._last_loss, self._is_reviewed = f"It has lost {host.name}: {why}", False
        for supply in self.supplies:
            supply.on_gone(host, is_to_blame)
        if is_news and not self.ledger.error and (self.dealer.hosts or any(one.offers() for one in self.supplies)):
            process.say(f"monarch: the pool goes on without {host.name}: {why}")

    # The end.

    def close(self) -> None:
        """End once all tasks have."""
        self.take_arrivals()
        self._is_closing = True
        self.loop.soon(int)

    def fail(self, error: BaseException) -> None:
        """End now."""
        with self.lock:
            self.ledger.error = self.ledger.error or error
        self.take_arrivals()
        self.ledger.end_all()
        self.loop.soon(int)  # This may be another thread's turn.

    def _on_error(self, error: BaseException) -> None:
        if not isinstance(error, BrokenExecutor):
            (broken := BrokenExecutor(f"The pool has failed: {error!r}")).__cause__ = error
            error = broken
        self.fail(error)

    def _close(self) -> None:
        try:
            for host in [*self.dealer.hosts, *self.joining]:
                host.close("its pool has ended")
            futures.wait_all(self.setup.ending.copy(), _STOP_SECONDS)
        finally:
            for supply in self.supplies:
                supply.close()
            if self._results:
                self._results.close(self.ledger.reused)
            self.packer.clear()
            self.over.set()
