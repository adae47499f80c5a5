"""Telling the controller, in time to save, that its job is about to end."""

from __future__ import annotations

import contextlib
import os
import queue
import shutil
import signal
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType

from monarch_hpc.extension import process
from monarch_hpc.launch import slurm
from monarch_hpc.launch.client.attachments import attachments
from monarch_hpc.launch.servers import lifecycle
from monarch_hpc.launch.store import Server, status

DEFAULT_NOTICE = 120.0
_LAST_MINUTES = 15 * 60
NO_COMMANDS = "SLURM's commands are not on the path here. Mount them, their configuration and munge in the wrapper"


@dataclass(frozen=True)
class Notice:
    reason: str  # "time_limit" or "preempted"
    seconds_left: float
    is_final: bool = field(default=False, repr=False, compare=False)  # SLURM is ending the job with no warning.


def current_job_id() -> str | None:
    server = attachments.current()
    return server.job_id if server else os.environ.get("SLURM_JOB_ID")


def is_in_the_job() -> bool:
    return "SLURM_JOB_ID" in os.environ and os.environ["SLURM_JOB_ID"] == current_job_id()


def time_left() -> float | None:
    """Return the seconds until the job's time limit, or None if it has none. Asks SLURM about every 10 s at most."""
    if not (job_id := current_job_id()):
        return None
    job = slurm.recent.job(job_id, slurm.surrounding_job() if is_in_the_job() else None)
    return job.time_left() if job else None


def _next_signals(timeout: float) -> set[str]:
    """Wait for a signal. Every daemon reports it, and one question to SLURM must do for them all."""
    heard = set()
    with contextlib.suppress(queue.Empty):
        heard.add(attachments.signals.get(timeout=timeout))
        time.sleep(0.5)
        while True:
            heard.add(attachments.signals.get_nowait())
    return heard


def notice_period(server: Server | None, seconds: float) -> float:
    """Return how long before the end of a job of this length its script is warned."""
    record = server and server.record()
    if record and record.notice is not None:
        return record.notice
    return min(DEFAULT_NOTICE, seconds / 4)  # A short job must still get some work done before it saves.


def _notice_period(server: Server | None, job: slurm.Job, wanted: float | None) -> float:
    return notice_period(server, (job.end_time or 0) - (job.start_time or 0)) if wanted is None else wanted


def wait_for_ending(notice: float | None = None) -> Notice | None:
    """Return once the end is near; None if the job or this process is being ended on purpose.

    It asks SLURM now and then, and at once when a name is put in `attachments.signals`.

    Args:
        notice: The seconds before the time limit that count as near; by default, the server's own.
    """
    began, deadline, period = time.monotonic(), None, DEFAULT_NOTICE
    heard: set[str] = set()
    while True:
        reason, is_final, server = None, False, attachments.current()
        if server and server.job_id and not server.last_run().has("hook"):
            server.last_run().note("hook")  # While this stands, the last SIGTERM stops no daemon.
        try:
            if (job_id := current_job_id()) and (job := slurm.job(job_id)):
                left, period = job.time_left(), _notice_period(server, job, notice)
                deadline = None if left is None else time.monotonic() + left
                reason = job.ending(slurm.restart_count() if is_in_the_job() else job.restarts)
                if reason and job.state != "RUNNING":
                    deadline, is_final = time.monotonic() + slurm.kill_wait(), True
        except slurm.SlurmError:
            reason = "preempted" if heard & {"TERM", "own TERM"} else None
            if deadline is None and is_in_the_job() and (left := slurm.surrounding_job().time_left()) is not None:
                deadline, period = time.monotonic() + left, _notice_period(server, slurm.surrounding_job(), notice)
        left = None if deadline is None else max(0.0, deadline - time.monotonic())
        # sbatch's --signal reaches the daemons. With `B:` it does not, and looks like anybody's `kill`.
        warned = heard & {"TERM", "USR2"} or ("own TERM" in heard and left is not None and left < _LAST_MINUTES)
        if reason == "cancelled" or (server and server.has("killed")):
            return None
        if "own TERM" in heard and not (reason or warned):
            return None
        if reason or warned or (left is not None and left <= period):
            return Notice(reason or "time_limit", left or 0.0, is_final)
        pause = min(status.LONGEST_PAUSE, max(2.0, time.monotonic() - began))  # The limit can be changed.
        heard = _next_signals(pause if left is None else min(pause, left - period))


class _Watcher:
    """Runs the script's hooks when the end is near."""

    def __init__(self) -> None:
        self._holding = True  # Whether a SIGTERM to this process waits for a verdict and the hooks.
        self._terminated = False

    def start(self) -> None:
        if is_in_the_job() and threading.current_thread() is threading.main_thread():
            self._hold_sigterm()
            if signal.getsignal(signal.SIGUSR2) == signal.SIG_DFL:
                signal.signal(signal.SIGUSR2, lambda *_: attachments.signals.put("USR2"))
        threading.Thread(target=self._watch, name="monarch-watch-job", daemon=True).start()

    def _hold_sigterm(self) -> None:
        """Some sites signal every process of a preempted job, which would end this one before it could save."""
        before = signal.getsignal(signal.SIGTERM)

        def handle(number: int, frame: FrameType | None) -> None:
            if self._holding:
                self._terminated = True
                attachments.signals.put("own TERM")
            elif callable(before):
                before(number, frame)
            elif before == signal.SIG_DFL:
                process.on_sigterm(number, frame)

        signal.signal(signal.SIGTERM, handle)

    def _let_sigterm_through(self) -> None:
        self._holding = False
        if self._terminated and threading.main_thread().is_alive():
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _watch(self) -> None:
        notice = None
        try:
            notice = wait_for_ending()
        finally:
            if notice is None:
                self._let_sigterm_through()
        if notice and threading.main_thread().is_alive():
            # Not a daemon thread: a script that returns because of the notice waits for the save and the requeue.
            threading.Thread(target=self._end, args=(notice,), name="monarch-ending", daemon=False).start()

    def _end(self, notice: Notice) -> None:
        server, saved = attachments.current(), True
        for hook, _ in list(attachments.ending_hooks):
            try:
                hook(notice)
            except SystemExit:
                self._terminated = True
            except Exception:
                traceback.print_exc()
                saved = False
        try:
            if server:
                server.last_run().remove("hook")
            if any(requeue for _, requeue in attachments.ending_hooks) and (why_not := _requeue(server, saved, notice)):
                status.say(f"the job is not requeued, because {why_not}.")
        finally:
            self._let_sigterm_through()


def _requeue(server: Server | None, saved: bool, notice: Notice) -> str | None:
    """Start the job again, or return why not."""
    if not (server and server.job_id and is_in_the_job()):
        return "this script does not run inside it, as it would with `monarch run --batch`"
    if not saved:
        server.remove("requeue")
        return "its on_ending function raised"
    try:
        lifecycle.requeue(server, server.job_id, slurm.restart_count(), notice.is_final)
    except slurm.SlurmMissing:
        return NO_COMMANDS
    except slurm.SlurmError as error:
        return str(error)
    return None


def requeue_now() -> None:
    """Start the batch job around this script again, and wait for SLURM to end this run. Return if it cannot be."""
    if why_not := _requeue(attachments.current(), True, Notice("time_limit", 0)):
        return status.say(f"the job is not requeued, because {why_not}.")
    time.sleep(_LAST_MINUTES)


def on_ending(fn: Callable[[Notice], object], *, requeue: bool = False) -> None:
    """Call `fn(notice)` once, on another thread, when the time limit is near or the job is preempted.

    The actors still answer, so `fn` can save. Away from SLURM it is never called.

    Args:
        requeue: After `fn` returns, start the batch job again from the top.
    """
    if not callable(fn):
        raise TypeError(f"on_ending takes a function of one notice, not {fn!r}.")
    if requeue and is_in_the_job() and not shutil.which("scontrol"):
        status.say(f"this job can save, but will not be requeued, because {NO_COMMANDS}.")
    attachments.ending_hooks.append((fn, requeue))
    if requeue and is_in_the_job() and (server := attachments.current()):
        server.write("requeue")
    if len(attachments.ending_hooks) == 1:
        _Watcher().start()
