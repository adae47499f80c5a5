"""What signals, the time limit and a preemption mean for a run.

A *stop* ends the run soon. A *warning* leaves the ranks all the time that SLURM gives, and may lead to a requeue.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, Protocol

from monarch_hpc.errors import UsageError
from monarch_hpc.launch import slurm
from monarch_hpc.launch.client import preemption
from monarch_hpc.launch.client.attachments import attachments
from monarch_hpc.launch.store import Server
from monarch_hpc.torchrun.ledger import Ledger
from monarch_hpc.torchrun.options import RunOptions

_USER_SIGNALS = signal.SIGUSR1, signal.SIGUSR2
_SAME_SIGNAL = 5  # The seconds within which all daemons, and this process, get one signal of SLURM's.
_ECHO = 1  # In a job, a signal may come both directly and through srun or the batch script.
_VERDICT_SECONDS = 3  # How long a SIGTERM waits for SLURM to say what it means.
_LAST_CALL = 2  # So long before its end, a job can still be requeued.
_REQUEUE_SECONDS = 30  # For SLURM to end a job that it has requeued.


class Ranks(Protocol):
    def pass_on(self, number: int, is_last_call: bool, only_if_caught: bool = False) -> None: ...
    def interrupt(self) -> None: ...
    def kill(self) -> None: ...


def _in_background(work: Callable[[], Any]) -> asyncio.Future[Any]:
    """Unlike an executor's thread, this holds up no exit."""
    result: Future[Any] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name="monarch-watch-job", daemon=True).start()
    return asyncio.wrap_future(result)


def _has_stopped() -> bool:
    """Say whether SLURM is already ending the job."""
    with contextlib.suppress(slurm.SlurmError):
        return not (job := slurm.job(preemption.current_job_id() or "")) or job.state != "RUNNING"
    return False


class Endings:
    def __init__(self, options: RunOptions, server: Server | None, ledger: Ledger, say: Callable[[str], None]) -> None:
        self._options, self._ledger, self._say = options, ledger, say
        self._run = server.last_run() if server and server.job_id else None
        self.ranks: Ranks | None = None
        self.stop_signal = self.warning = 0  # The first signal of each kind.
        self.deadline = math.inf  # When SLURM ends the job, once that is near.
        self._terminated = asyncio.Event()
        self._has_given_notice = False
        self._requeueing: asyncio.Task[bool] | None = None
        self._heard: dict[int, tuple[float, bool]] = {}  # When each signal last came, and whether from a daemon.
        self._sent: dict[int, float] = {}
        self._notice: asyncio.Future[preemption.Notice | None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, notice: float | None) -> None:
        """Begin to listen. `notice` is how long before the time limit the ranks are warned, if the user has said."""
        loop = asyncio.get_running_loop()
        for number in {*self._options.signals, *_USER_SIGNALS}:
            if signal.getsignal(number) != signal.SIG_IGN or number == self._options.warning:
                loop.add_signal_handler(number, self._on_signal, number, False)

        def on_report(number: int) -> None:
            with contextlib.suppress(RuntimeError):  # The run is over.
                loop.call_soon_threadsafe(self._on_signal, number, True)

        attachments.on_signal = on_report
        if self._run:
            self._run.note("grace")
        if preemption.current_job_id():
            self._notice = _in_background(lambda: preemption.wait_for_ending(notice))
            self._spawn(self._await_notice(self._notice))

    def close(self) -> None:
        if self._run:
            self._run.remove("grace")
            self._run.remove("hook")

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def stop(self, number: int) -> None:
        self.stop_signal = self.stop_signal or number
        if self.ranks:
            self.ranks.interrupt()

    def _warn(self, number: int, only_if_caught: bool = False) -> None:
        self.warning, now = self.warning or number, time.monotonic()
        if self.ranks and now > self._sent.get(number, -math.inf) + _SAME_SIGNAL:
            self._sent[number] = now
            self.ranks.pass_on(number, True, only_if_caught)

    def _on_signal(self, number: int, is_reported: bool) -> None:
        if number == signal.SIGTERM:
            self._terminated.set()
        then, was_reported = self._heard.get(number, (-math.inf, False))
        same = _SAME_SIGNAL if is_reported or was_reported else _ECHO * (bool(self._notice) and number != signal.SIGINT)
        if time.monotonic() < then + same:
            return
        self._heard[number] = time.monotonic(), is_reported
        if number == signal.SIGINT and self.stop_signal and self.ranks:
            self.ranks.kill()
        elif number == signal.SIGTERM and self._notice:
            self._spawn(self._judge_sigterm(self._notice, is_reported))
        elif number in _USER_SIGNALS and not self._options.warning:
            if self.ranks:
                self.ranks.pass_on(number, False)
        elif number != signal.SIGTERM and (is_reported or number in (*_USER_SIGNALS, self._options.warning)):
            self._warn(number)
        else:
            self.stop(number)

    def _give_notice(self) -> None:
        if self._options.warning and not self._has_given_notice:
            self._has_given_notice = True
            self._warn(self._options.warning)

    async def _judge_sigterm(self, notice: asyncio.Future[preemption.Notice | None], is_reported: bool) -> None:
        attachments.signals.put("TERM" if is_reported else "own TERM")
        await asyncio.wait([notice], timeout=_VERDICT_SECONDS)
        if not notice.done() or notice.result():
            self._give_notice()
            # A script that expects another signal would die of this one before it had saved.
            self._warn(signal.SIGTERM, only_if_caught=self._options.warning not in (None, signal.SIGTERM))
        if await notice:
            await asyncio.to_thread(self._ledger.expect_end)
        elif is_reported or await _in_background(_has_stopped):  # Then it is SLURM that counts down.
            self.stop_signal = signal.SIGTERM
            self._warn(signal.SIGTERM)
        else:
            self.stop(signal.SIGTERM)

    async def _await_notice(self, coming: asyncio.Future[preemption.Notice | None]) -> None:
        if not (notice := await coming):
            return
        # SLURM does not say when the grace time of a job with no time limit ends.
        if is_known := notice.seconds_left or notice.is_final or notice.reason != "preempted":
            self.deadline = time.monotonic() + notice.seconds_left
        if not (number := self._options.warning):
            return
        what = "is preempted" if notice.reason == "preempted" else "nears its time limit"
        left = f" They have {notice.seconds_left:.0f} s." if is_known else ""
        self._say(f"the job {what}, so the ranks get {number.name}.{left}")
        self._give_notice()
        if is_known and self._ledger.requeues_left:
            if not notice.is_final:
                # Ranks that are still saving then get SLURM's own SIGTERM, and its wait before SIGKILL.
                await asyncio.sleep(self.deadline - _LAST_CALL - time.monotonic())
            if not self.stop_signal:
                await self.requeue(even_if_ending=notice.is_final)

    async def requeue(self, is_restart: bool = False, even_if_ending: bool = False) -> bool:
        """Send the job back into the queue, once, or say why not.

        It returns when SLURM ends the job, so that the next lines of a batch script do not run.
        """

        async def requeue() -> bool:
            await asyncio.to_thread(self._ledger.expect_end, is_restart)
            self._terminated.clear()
            try:
                if await asyncio.to_thread(self._ledger.requeue, even_if_ending):
                    with contextlib.suppress(asyncio.TimeoutError):
                        await asyncio.wait_for(self._terminated.wait(), _REQUEUE_SECONDS)
            except (UsageError, slurm.SlurmError) as error:
                self._say(f"the job is not requeued, because {error}.")
                return False
            return True

        self._requeueing = self._requeueing or asyncio.create_task(requeue())
        return await self._requeueing
