"""Telling the controller, in time to save, that its job is about to end."""

from __future__ import annotations

import contextlib
import os
import queue
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass

from monarch_hpc.launch import connect, lifecycle, slurm, status
from monarch_hpc.launch.store import Server

DEFAULT_NOTICE = 120.0


@dataclass(frozen=True)
class Notice:
    reason: str  # "time_limit" or "preempted"
    seconds_left: float


_hooks: list[Callable[[Notice], object]] = []
_requeue = threading.Event()
_watching = threading.Lock()
_known: slurm.Job | None = None  # As SLURM described it at the time `_asked`.
_asked = 0.0


def _job_id() -> str | None:
    server = connect.current_server()
    return server.job_id if server else os.environ.get("SLURM_JOB_ID")


def restart_count() -> int:
    """Return how many times this batch job has been started again."""
    return slurm.restart_count()


def time_left() -> float | None:
    """Return the seconds until the job's time limit, or None if it has none. Asks SLURM at most every 10 s."""
    global _asked, _known
    job_id = _job_id()
    if job_id and (not _known or _known.id != job_id or time.monotonic() - _asked > 10):
        _asked = time.monotonic()
        with contextlib.suppress(slurm.SlurmError):
            _known = slurm.job(job_id) or _known
    return _known.time_left() if _known and _known.id == job_id else None


def _notice_period(server: Server | None, job: slurm.Job) -> float:
    record = server and server.record()
    if record and record.notice is not None:
        return record.notice
    # A short job must still get some work done before it saves.
    return min(DEFAULT_NOTICE, ((job.end_time or 0) - (job.start_time or 0)) / 4)


def _wait_for_ending() -> Notice | None:
    """Return once the end is near; None if the job was cancelled, which leaves no time."""
    began, heard, deadline, period = time.monotonic(), "", None, DEFAULT_NOTICE
    while True:
        reason, server = None, connect.current_server()
        if server and server.job_id:
            server.last_run().write("hook")  # While this stands, the last SIGTERM stops neither daemons nor script.
        try:
            if job := slurm.job(_job_id() or "0"):
                left, period = job.time_left(), _notice_period(server, job)
                deadline = None if left is None else time.monotonic() + left
                reason = job.ending(restart_count() if _in_the_job() else job.restarts) if job.nodes or heard else None
                if reason and job.state != "RUNNING":
                    deadline = time.monotonic() + slurm.kill_wait()
        except slurm.SlurmError:
            reason = "preempted" if heard == "TERM" else None
        if reason == "cancelled" or (server and server.has("killed")):
            return None
        left = None if deadline is None else max(0.0, deadline - time.monotonic())
        if reason or heard == "USR2" or (left is not None and left <= period):
            return Notice(reason or "time_limit", left or 0.0)
        # The limit can be changed, so ask again now and then.
        pause = min(status.LONGEST_PAUSE, max(2.0, time.monotonic() - began))
        heard = ""
        with contextlib.suppress(queue.Empty):
            heard = connect.signals.get(timeout=pause if left is None else min(pause, left - period))


def _in_the_job() -> bool:
    return os.environ.get("SLURM_JOB_ID") == _job_id()


def _end(notice: Notice) -> None:
    server, job_id = connect.current_server(), _job_id() or ""
    saved = True
    for hook in list(_hooks):
        try:
            hook(notice)
        except SystemExit:
            pass
        except Exception:
            traceback.print_exc()
            saved = False
    if server:
        server.last_run().remove("hook")
    if not _requeue.is_set():
        return
    if not saved:
        status.say("the job is not requeued, because its on_ending function raised.")
        if server:
            server.remove("requeue")
    elif not (server and _in_the_job()):
        status.say("the job is not requeued, because this script does not run inside it. Use `monarch run --batch`.")
    else:
        try:
            lifecycle.requeue(server, job_id, restart_count())
        except slurm.SlurmError as error:
            status.say(f"the job is not requeued: {error}")


def _watch() -> None:
    if notice := _wait_for_ending():
        # Not a daemon thread: a script that returns because of the notice waits for the save and the requeue.
        threading.Thread(target=_end, args=(notice,), name="monarch-ending", daemon=False).start()


def on_ending(fn: Callable[[Notice], object], *, requeue: bool = False) -> None:
    """Call `fn(notice)` once, on another thread, when the time limit is near or the job is preempted.

    The actors still answer, so `fn` can save. Away from SLURM it is never called.

    Args:
        requeue: After `fn` returns, start the batch job again from the top.
    """
    if not callable(fn):
        raise TypeError(f"on_ending takes a function of one notice, not {fn!r}.")
    _hooks.append(fn)
    server = connect.current_server()
    if requeue:
        _requeue.set()
        if server and server.job_id and _in_the_job():
            server.write("requeue")
    if _job_id() and _watching.acquire(blocking=False):
        threading.Thread(target=_watch, name="monarch-watch-job", daemon=True).start()
