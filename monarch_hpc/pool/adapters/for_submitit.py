"""submitit's cluster "monarch": each job is a task, with the files, signals and checkpoints of a job on SLURM.

Every user of submitit imports this, so the pool loads only with the first job.
"""

from __future__ import annotations

import concurrent.futures
import os
import signal
import sys
import threading
import time
from pathlib import Path
from types import FrameType
from typing import Any

from submitit.core import core, job_environment, utils

from monarch_hpc.errors import RunAgain

_OF_THE_POOL = ("scheduler", "server", "cfg", "min_hosts", "max_hosts", "idle_timeout")
_OF_THE_JOBS = (
    "partition", "qos", "account", "constraint", "exclude", "nodelist", "comment", "setup", "mail_type", "mail_user",
)  # fmt: skip
_GENERIC = {"time": "timeout_min", "ntasks_per_node": "tasks_per_node", "job_name": "name"}
_VARIABLES = {"job_id": "JOB_ID", "array_job_id": "ARRAY_JOB_ID", "array_task_id": "ARRAY_TASK_ID"}


class _SignalHandler(job_environment.SignalHandler):
    is_late = False

    def has_timed_out(self) -> bool:
        return self.is_late


class MonarchJobEnvironment(job_environment.JobEnvironment):
    _env = {  # noqa: RUF012
        **{name: f"SUBMITIT_MONARCH_{variable}" for name, variable in _VARIABLES.items()},
        "num_tasks": "WORLD_SIZE",
        "num_nodes": "GROUP_WORLD_SIZE",
        "node": "GROUP_RANK",
        "global_rank": "RANK",
        "local_rank": "LOCAL_RANK",
    }

    @property
    def hostnames(self) -> list[str]:
        """submitit's helpers take the first for the address of rank 0."""
        return [os.environ.get("MASTER_ADDR") or self.hostname]

    def _handle_signals(self, paths: utils.JobPaths, submission: utils.DelayedSubmission) -> None:
        handler = _SignalHandler(self, paths, submission)
        signal.signal(self._usr_sig(), handler.checkpoint_and_try_requeue)

        def time_out() -> None:
            handler.is_late = True
            signal.pthread_kill(threading.main_thread().ident or 0, self._usr_sig())

        if seconds := float(os.environ["SUBMITIT_MONARCH_WARN_AFTER"]):
            (timer := threading.Timer(seconds, time_out)).daemon = True
            timer.start()

    def _requeue(self, countdown: int) -> None:
        os.environ["SUBMITIT_MONARCH_IS_REQUEUED"] = "1"


def _run(folder: str, job_id: str, warn_after: float, has_one_log: bool) -> bool:
    """Be the job, in a worker that serves no other. Say whether it has succeeded."""
    from submitit.core.submission import process_job

    array, _, index = job_id.partition("_")
    variables = {"JOB_ID": job_id, "WARN_AFTER": str(warn_after)}
    variables |= {"ARRAY_JOB_ID": array, "ARRAY_TASK_ID": index} if index else {}
    os.environ.update({f"SUBMITIT_MONARCH_{name}": value for name, value in variables.items()})
    os.environ.update(SUBMITIT_EXECUTOR="monarch", SUBMITIT_FOLDER=folder)
    paths = MonarchJobEnvironment().paths
    for fd, path in enumerate([paths.stdout, paths.stdout if has_one_log else paths.stderr], 1):
        with open(path, "ab") as log:
            os.dup2(log.fileno(), fd)
    if paths.result_pickle.exists():  # It has ended after its host's warning.
        return utils.pickle_load(paths.result_pickle)[0] == "success"
    try:
        process_job(folder)
    except SystemExit:
        if "SUBMITIT_MONARCH_IS_REQUEUED" in os.environ:
            raise RunAgain("submitit has requeued it") from None
        raise
    except Exception:
        sys.excepthook(*sys.exc_info())
        if MonarchJobEnvironment().num_tasks > 1:  # The other ranks may wait for this one.
            raise
        return False
    return True


class _TaskWatcher(core.InfoWatcher):
    """Knows the jobs of this process by their futures."""

    def __init__(self) -> None:
        super().__init__()
        self.tasks: dict[str, tuple[Any, concurrent.futures.Future[Any]]] = {}  # Each with its executor.

    def get_state(self, job_id: str, mode: str = "standard") -> str:
        if job_id not in self.tasks:
            return "UNKNOWN"
        future = self.tasks[job_id][1]
        if not future.done():
            return "RUNNING" if future.running() else "PENDING"
        if future.cancelled() or job_id in self._finished:
            return "CANCELLED"
        return "FAILED" if future.exception() or not future.result() else "COMPLETED"

    def get_info(self, job_id: str, mode: str = "standard") -> dict[str, str]:
        return {"JobID": job_id, "State": self.get_state(job_id)}

    def cancel(self, job_id: str) -> None:
        if job_id in self.tasks and not self.is_done(job_id):
            self._finished.add(job_id)
            executor, future = self.tasks[job_id]
            executor.kill(future)


class MonarchJob(core.Job[Any]):
    watcher: _TaskWatcher = _TaskWatcher()

    def wait(self) -> None:
        if self.job_id in self.watcher.tasks:
            concurrent.futures.wait([self.watcher.tasks[self.job_id][1]])
        super().wait()

    def cancel(self, check: bool = True) -> None:
        self.watcher.cancel(self.job_id)

    def _get_outcome_and_result(self) -> tuple[str, Any]:
        """Why the pool has given a job up is in no file."""
        _, future = self.watcher.tasks.get(self.job_id, (None, None))
        why = future and future.done() and ("It was cancelled." if future.cancelled() else future.exception())
        if why and not self.paths.result_pickle.exists():
            raise utils.UncompletedJobError(f"Job {self.job_id} has no result. {why}\n{self.stderr() or ''}".strip())
        return super()._get_outcome_and_result()


class MonarchExecutor(core.Executor):
    job_class = MonarchJob

    def __init__(self, folder: str | Path, max_num_timeout: int = 3) -> None:
        super().__init__(folder)
        self._max_num_timeout = max_num_timeout
        self._pool: tuple[object, Any] = None, None  # With the arguments that it was made with.

    @classmethod
    def affinity(cls) -> int:
        """It is never the default."""
        return -1

    @classmethod
    def _valid_parameters(cls) -> set[str]:
        """A name that SLURM's executor has too would change what that name means for everybody."""
        return set(_OF_THE_POOL)

    def _convert_parameters(self, params: dict[str, Any]) -> dict[str, Any]:
        """`AutoExecutor` gives an executor none of another's parameters, but a partition means the same here."""
        caller: FrameType = sys._getframe(1)
        given = caller.f_locals.get("kwargs", {}).items()
        ours = {name.removeprefix("slurm_"): value for name, value in given if name.startswith("slurm_")}
        return params | {_GENERIC.get(name, name): value for name, value in ours.items()}

    def _settings(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the arguments of the pool, and the options of a task."""
        from monarch_hpc.components.meshes import parse_gpus, parse_megabytes, split_gres
        from monarch_hpc.components.options import parse_time
        from monarch_hpc.launch import slurm

        given, per_node = self.parameters, self.parameters.get("tasks_per_node", 1)
        gpus = (
            given.get("gpus_per_node")
            or split_gres(given.get("gres", ""))[0]
            or given.get("gpus_per_task", 0) * per_node
        )
        model, count = parse_gpus(str(gpus))
        megabytes = parse_megabytes(str(given["mem"])) if "mem" in given else given.get("mem_gb", 0) * 1024
        ranks, seconds = given.get("nodes", 1) * per_node, parse_time(str(given.get("timeout_min", 0)))
        task = {
            "cpus": given.get("cpus_per_task", 1),
            "gpus": count / per_node,
            "mem": int(megabytes / per_node),
            "ranks": ranks if ranks > 1 else None,
            "time": seconds,
            "signal": MonarchJobEnvironment.USR_SIG,
        }
        pool = {name: given[name] for name in _OF_THE_POOL if name in given}
        pool |= {"max_workers": given.get("array_parallelism"), "max_tasks_per_child": 1}
        if "server" not in pool and pool.setdefault("scheduler", "slurm" if slurm.is_login_node() else None) == "slurm":
            cfg = {name: given[name] for name in _OF_THE_JOBS if name in given} | given.get("additional_parameters", {})
            cfg |= {"gpus_per_node": f"{model}:{count}", "exclusive": True} if model else {}
            pool |= {"cfg": cfg | pool.get("cfg", {}), "name": given.get("name", "submitit")}
            pool.setdefault("max_hosts", given.get("array_parallelism", 256) * given.get("nodes", 1))
        return pool, task

    def _executor(self) -> tuple[Any, float]:
        """Return it, and a job's seconds."""
        from monarch_hpc.pool import Pool
        from monarch_hpc.pool.manager.growing import fit_time

        settings, task = self._settings()
        seconds = task["time"]
        if settings.get("scheduler") == "slurm" and seconds:
            settings["cfg"], task["time"] = fit_time(settings["cfg"], seconds)
        else:  # Most jobs ask for far more than they need, and so than an allocation has left.
            del task["time"]
        if self._pool[0] != settings:
            self._pool = settings, Pool(**settings)
        return self._pool[1].options(**task), task.get("time", seconds)

    def _internal_process_submissions(self, delayed_submissions: list[utils.DelayedSubmission]) -> list[core.Job[Any]]:
        executor, seconds = self._executor()
        warn_after = max(seconds - self.parameters.get("signal_delay_s", 90), seconds * 3 / 4)
        ranks = self.parameters.get("nodes", 1) * self.parameters.get("tasks_per_node", 1)
        array, jobs = str(time.time_ns() // 1000), list[core.Job[Any]]()
        for index, delayed in enumerate(delayed_submissions):
            job_id = f"{array}_{index}" if len(delayed_submissions) > 1 else array
            jobs.append(job := MonarchJob(self.folder, job_id, range(ranks)))
            job.paths.folder.mkdir(parents=True, exist_ok=True)
            delayed.set_timeout(int(seconds // 60), self._max_num_timeout)
            delayed.dump(job.paths.submitted_pickle)
            arguments = str(self.folder), job_id, warn_after, self.parameters.get("stderr_to_stdout", False)
            job.watcher.tasks[job_id] = executor, executor.submit(_run, *arguments)
        return jobs
