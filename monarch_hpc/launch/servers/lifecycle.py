"""Ending a server, starting its job again, and tying it to the life of a process."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

from monarch_hpc import config
from monarch_hpc.launch import processes, slurm
from monarch_hpc.launch.store import DamagedRecord, End, Hosts, Server
from monarch_hpc.launch.store.status import Status, say
from monarch_hpc.runtime.base import system

# It tells a job's daemons and its script that the server is over. Nobody uses it as a warning, a process that does not
# expect it ignores it, and it needs no mark in the store.
LEAVE = signal.SIGWINCH
_LEAVE_FLAG = f"--signal={int(LEAVE)}"
_INTERRUPTED = [128 + number for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
KILLED = End("CANCELLED", "it was killed")
ENDINGS = {
    "cancelled": End("CANCELLED", "its job was cancelled"),
    "preempted": End("CANCELLED", "its job was preempted or requeued"),
    "time_limit": End("FAILED", "its job reached the time limit"),
}


def _end_local(server: Server) -> None:
    others = [process for process in server.last_run().processes() if process.pid != os.getpid()]
    for number in (signal.SIGTERM, signal.SIGKILL):
        for process in others:
            process.signal(number)
        processes.wait_for(lambda: not any(process.alive() for process in others), 30)


def _end_step(server: Server, patience: float) -> None:
    run = server.last_run()
    hosts = run.load("hosts", Hosts)
    if hosts is None:  # A daemon that is still starting reads the mark.
        return
    if marks := {f"left-{rank}" for rank in range(len(hosts.hosts))} - run.names():
        try:
            slurm.cancel(server.job_id or "", _LEAVE_FLAG, step=hosts.step)
        except slurm.SlurmError:
            # If one of the job's nodes is dead, or outside the step, scancel signals the others and then fails.
            if not processes.wait_for(lambda: marks & run.names(), patience):
                raise
        processes.wait_for(lambda: marks <= run.names(), patience)
    # Until srun ends, its step may keep the user's next one waiting. From another machine, it just looks dead.
    processes.wait_for(lambda: not any(srun.alive() for srun in run.processes()), patience)


def wait_for_job(server: Server, done: Callable[[slurm.Job], object], patience: float) -> bool:
    """Wait until the server's own job is `done`, or SLURM can say no more of it. Return false if time ran out."""
    if server.owns_job and patience:
        with contextlib.suppress(slurm.SlurmError):
            return processes.wait_for(lambda: (job := slurm.job(server.id)) is None or done(job), patience, 0.1)
    return True


def dismiss(server: Server, *flags: str) -> None:
    """As the owner of a server with its own job, tell its daemons to stop. Without this, they soon find its end."""
    with contextlib.suppress(slurm.SlurmError):
        slurm.run("scancel", _LEAVE_FLAG, *flags, slurm.name_in_environment(server.id), timeout=5)


def kill(server: Server, end: End = KILLED, patience: float = 10) -> None:
    """End the server for good, and wait up to `patience` seconds for its nodes to be free."""
    # The mark comes first: a requeue that races with scancel would bring the job back.
    fresh = not server.has("killed") and server.note("killed", asdict(end))
    try:
        if server.job_id is None:
            _end_local(server)
        elif server.owns_job:
            slurm.cancel(server.id)
            wait_for_job(server, lambda job: job.outcome, patience)
        else:
            _end_step(server, patience)
    except slurm.SlurmError:
        if fresh and end is KILLED:
            server.remove("killed")
        raise


def _release(server: Server) -> None:
    """End an owned server. If its script has finished, the job ends by itself, so that SLURM records that status."""
    run, end = server.last_run(), None
    with contextlib.suppress(DamagedRecord):
        end = run.load("end", End) or server.load("final", End)
    if server.owns_job and end and (end.state == "SUCCEEDED" or end.exit_code not in (None, *_INTERRUPTED)):
        dismiss(server, "--full")
        hosts = run.load("hosts", Hosts)
        # Only the first node's script can end the job. `--full` reaches that, but not always the daemons.
        if is_first_there := not hosts or processes.answers(hosts.hosts[0].url) or run.has("left-0"):
            dismiss(server)
        began = time.monotonic()

        def has_ended(job: slurm.Job) -> object:
            """A job with a dead node stays COMPLETING for minutes."""
            return job.outcome or (job.state != "RUNNING" and time.monotonic() > began + 5)

        if wait_for_job(server, has_ended, 25 if is_first_there else 12):
            server.note("killed", asdict(end))
            return
    kill(server, end or End("CANCELLED", "its owner released it"), 5)


def kill_unless_over(current: Status) -> None:
    """Kill a live server. One that has ended keeps its cause, but loses any job that SLURM still holds for it."""
    if not current.over:
        kill(current.server)
    elif current.server.owns_job and current.job and not current.job.outcome:
        kill(current.server, End(current.state, current.reason, current.exit_code))


def requeue(server: Server, job_id: str, restarts: int, even_if_ending: bool = False) -> bool:
    """Start the job again, unless it is being cancelled or has been requeued already. Say whether that stops it.

    Args:
        even_if_ending: Also if a preemption or the time limit is already ending it. SLURM shows a job that is cancelled
            in a preemption's grace time in the same way, so this is only for one that has had no warning.
    """
    if not (job := slurm.job(job_id)) or job.restarts != restarts or server.has("killed"):
        return False
    if job.state == "RUNNING" or (even_if_ending and job.ending(restarts) in ("preempted", "time_limit")):
        say(f'job {job_id} goes back into the queue. SLURM logs that as an error, "CANCELLED DUE TO JOB REQUEUE".')
        slurm.requeue(job_id)
        if server.has("killed"):
            slurm.cancel(job_id)
    return job.state == "RUNNING"


@contextlib.contextmanager
def owned(server: Server) -> Iterator[None]:
    """End the server when the block does. If this process is killed first, a keeper process does it."""
    owner = os.getpid()
    command = [sys.executable, *system.python_args("launch.servers.lifecycle"), str(server.path), str(owner)]
    keeper = processes.detach(command, os.devnull)
    try:
        yield
    finally:
        if os.getpid() == owner:  # A forked child that exits owns nothing.
            with processes.signals_held(), contextlib.suppress(slurm.SlurmError):  # The keeper then goes on trying.
                _release(server)
                keeper.kill()
                keeper.wait()


def outlive(owner: int, renew_lease: Callable[[], object]) -> None:
    """As a keeper, renew a lease until the owner has died."""
    for number in system.WARNINGS:
        signal.signal(number, lambda *_: None)

    def renew() -> None:
        while os.getppid() == owner:
            renew_lease()
            time.sleep(2)

    threading.Thread(target=renew, daemon=True).start()
    while os.getppid() == owner:
        time.sleep(0.1)


def main() -> None:
    """Be a keeper: renew the lease while the owner lives, and then end the server. Only threads touch the store."""
    server = Server(Path(sys.argv[1]))
    outlive(int(sys.argv[2]), lambda: server.last_run().renew_lease())
    killing = threading.Thread(target=kill, args=(server, End("CANCELLED", "its owner died")), daemon=True)
    killing.start()
    killing.join(10)

    def has_reached_slurm() -> bool:
        try:
            slurm.cancel(server.id)
        except slurm.SlurmError as error:
            return not error.is_silence
        return True

    if server.owns_job:  # The store may have stalled, or this machine may be cut off from SLURM for a while.
        processes.wait_for(has_reached_slurm, config.seconds("outage_timeout"), 1)
    killing.join(60)
