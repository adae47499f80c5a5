"""A controller inside its job. This process takes the batch shell's place, so its status is the job's."""

from __future__ import annotations

import contextlib
import os
import signal
import sys

from monarch_hpc.components.jobspec import BatchScript
from monarch_hpc.launch import processes, slurm
from monarch_hpc.launch.servers import lifecycle, snapshot
from monarch_hpc.launch.store import SERVER_VARIABLE, End, Run, Server
from monarch_hpc.runtime.base import system


def _srun_is_gone() -> bool:
    """The shell's background srun became this process's child at the exec."""
    try:
        return os.waitpid(-1, os.WNOHANG)[0] != 0
    except ChildProcessError:
        return False


def _wait_for_daemons(server: Server, run: Run) -> bool:
    def settled() -> bool:
        run.renew_lease()
        if _srun_is_gone():
            run.end(End("FAILED", "its daemons did not start"))
        return bool(run.names() & {"hosts", "end"}) or server.has("killed")

    processes.wait_for(settled, float("inf"))
    return not (run.has("end") or server.has("killed"))


def _should_pass_on(number: int, server: Server, run: Run) -> bool:
    """Keep from the script the signals that come while it still has time to save."""
    if not server.owns_job or number not in (signal.SIGTERM, signal.SIGUSR2):
        return True
    reason = None
    with contextlib.suppress(slurm.SlurmError):
        if job := slurm.job(server.id):
            reason = job.ending(slurm.restart_count())
            if reason == "preempted" and job.state == "RUNNING":
                return False
    if reason:
        run.end(lifecycle.ENDINGS[reason])
    return not (run.has("hook") and reason in ("preempted", "time_limit"))


def supervise(server: Server, script: BatchScript) -> int:
    """Run the script once the daemons are up, then stop them. Return the script's status."""
    run = server.run(slurm.restart_count() if server.owns_job else 0)
    for number in system.WARNINGS if server.job_id else ():  # While the script runs, it gets them.
        signal.signal(number, lambda *_: None)
    if not _wait_for_daemons(server, run):
        return 1
    env = {**os.environ, SERVER_VARIABLE: server.handle, "PYTHONUNBUFFERED": "1"}
    if script.path:
        env["PYTHONPATH"] = os.pathsep.join([*script.path, *filter(None, [env.get("PYTHONPATH")])])
    with snapshot.running(script.snapshot, env) as env:
        status = processes.run_script(
            [sys.executable, *script.command], env, run.renew_lease, lambda number: _should_pass_on(number, server, run)
        )
        signal.signal(signal.SIGTERM, lambda *_: None)
    run.end(End.of_script(status))
    end = run.load("end", End) or End.of_script(status)
    with contextlib.suppress(slurm.SlurmError):
        if not server.owns_job:
            lifecycle.kill(server, end)
        elif end == lifecycle.ENDINGS["preempted"] and not server.has("requeue"):
            lifecycle.kill(server, end, patience=0)  # Or it would wait in the queue again, only to exit.
        else:
            if end not in lifecycle.ENDINGS.values() and not server.has("killed"):  # Or SLURM is ending the job.
                lifecycle.dismiss(server)
                if slurm.restart_count():  # SLURM 24.11 requeues a job again at its end, if it has once been preempted.
                    slurm.forbid_requeue(server.id)
            processes.wait_for(_srun_is_gone, 3)
    return 0 if end == lifecycle.ENDINGS["preempted"] and server.has("requeue") else status  # A requeue is no failure.
