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

from monarch_hpc.launch import slurm
from monarch_hpc.launch.client import preemption
from monarch_hpc.launch.client.attachments import attachments
from monarch_hpc.launch.store import Server
from monarch_hpc.torchrun.ledger import Ledger
from monarch_hpc.torchrun.options import RunOptions

_USER_SIGNALS = signal.SIGUSR1, signal.SIGUSR2
_SAME_SIGNAL = 5  # The seconds within which all daemons, and this process, get one signal of SLURM's.
_VERDICT_SECONDS = 3  # How long a SIGTERM waits for SLURM to say what it means.
_LAST_CALL = 5  # So long before its end, a job can still be requeued.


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


def _is_being_cancelled() -> bool:
    with contextlib.suppress(slurm.SlurmError):
        return not (job := slurm.job(preemption.current_job_id() or "")) or job.ending(job.restarts) == "cancelled"
    return False


class Endings:
    def __init__(self, options: RunOptions, server: Server | None, ledger: Ledger, say: Callable[[str], None]) -> None:
        self._options, self._ledger, self._say = options, ledger, say
        self._run = server.last_run() if server and server.job_id else None
        self.ranks: Ranks | None = None
        self.stop_signal = self.warning = 0  # The first signal of each kind.
        self.is_cancelled = False  # Then it is SLURM that counts down.
        self.deadline = math.inf  # When SLURM ends the job, once that is near.
        self.terminated = asyncio.Event()
        self._heard: dict[int, tuple[float, bool]] = {}  # When each signal last came, and whether from a daemon.
        self._sent: dict[int, float] = {}
        self._notice: asyncio.Future[preemption.Notice | None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self) -> None:
        loop = asyncio.get_running_loop()
        for number in {*self._options.signals_to_handle, *_USER_SIGNALS, signal.SIGTERM, self._options.warning}:
            if number and (signal.getsignal(number) != signal.SIG_IGN or number == self._options.warning):
                loop.add_signal_handler(number, self._on_signal, number, False)

        def on_report(number: int) -> None:
            with contextlib.suppress(RuntimeError):  # The run is over.
                loop.call_soon_threadsafe(self._on_signal, number, True)

        attachments.on_signal = on_report
        if self._run:
            self._run.note("grace")
        if preemption.current_job_id():
            self._notice = _in_background(preemption.wait_for_ending)
            self._spawn(self._await_notice(self._notice))

    def close(self) -> None:
        for mark in ("grace", "hook") if self._run else ():
            self._run.remove(mark)  # type: ignore[union-attr]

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
        then, was_reported = self._heard.get(number, (-math.inf, False))
        if time.monotonic() < then + _SAME_SIGNAL and (is_reported or was_reported):
            return
        self._heard[number] = time.monotonic(), is_reported
        if number == signal.SIGTERM:
            self.terminated.set()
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

    async def _judge_sigterm(self, notice: asyncio.Future[preemption.Notice | None], is_reported: bool) -> None:
        attachments.signals.put("TERM" if is_reported else "own TERM")
        await asyncio.wait([notice], timeout=_VERDICT_SECONDS)
        if not notice.done() or notice.result():
            if self._options.warning:
                self._warn(self._options.warning)
            # A script that expects another signal would die of this one before it had saved.
            self._warn(signal.SIGTERM, only_if_caught=bool(self._options.warning))
            if not self._options.requeue:
                await asyncio.to_thread(self._ledger.save, is_preempted=True)
        if await notice:
            return
        self.is_cancelled = is_reported or await _in_background(_is_being_cancelled)
        if self.is_cancelled:
            self.stop_signal = signal.SIGTERM
            self._warn(signal.SIGTERM)
        else:
            self.stop(signal.SIGTERM)

    async def _await_notice(self, coming: asyncio.Future[preemption.Notice | None]) -> None:
        if not (notice := await coming):
            return
        self.deadline = time.monotonic() + notice.seconds_left
        if number := self._options.warning:
            if not self.warning:
                what = "is preempted" if notice.reason == "preempted" else "nears its time limit"
                self._say(f"the job {what}, so the ranks get {number.name}. They have {notice.seconds_left:.0f} s.")
                self._warn(number)
            # Ranks that are still saving then get SLURM's own SIGTERM, and its wait before SIGKILL.
            await asyncio.sleep(notice.seconds_left - _LAST_CALL)
            if self._ledger.requeues_left and not self.stop_signal:
                await asyncio.to_thread(self._ledger.requeue, is_restart=False)
