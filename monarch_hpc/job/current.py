"""The current job of a working directory: what `monarch apply`, `context` and `kill` do."""

from __future__ import annotations

import importlib
import os
import re
import shutil
import sys

from monarch_hpc.errors import UsageError
from monarch_hpc.job import cache, files
from monarch_hpc.job.trait import JobTrait
from monarch_hpc.launch.store import contexts
from monarch_hpc.launch.store.contexts import JobContext


def _imported(reference: str) -> JobTrait:
    found = re.fullmatch(r"(?:\./)?([\w./-]+?)(?:\.py)?[.:](?!py$)(\w+)", reference.strip())
    if not found:
        raise UsageError(f"{reference!r} names no job. Write MODULE.ATTR, as in jobs.job for the `job` of jobs.py.")
    name, attribute = found[1].replace("/", "."), found[2]
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UsageError(f"There is no module {name} in {os.getcwd()}. Run this where its file is.") from None
    if not isinstance(job := getattr(module, attribute, None), JobTrait):
        jobs = [f"{name}.{key}" for key, value in vars(module).items() if isinstance(value, JobTrait)]
        advice = f"Write {' or '.join(jobs)}." if jobs else f"Give it one, as in {attribute} = SlurmJob({{'a': 2}})."
        raise UsageError(f"{name}.{attribute} is no job. {advice}")
    return job


def _applied(context: JobContext) -> JobTrait:
    if not (reference := context.applied()):
        where = "This directory" if context.name == contexts.DEFAULT else f"The context {context.name}"
        raise UsageError(
            f"{where} has no job. Start one with `monarch apply MODULE.ATTR`. "
            "For a server from `monarch create`, write `monarch exec [HANDLE] -- CMD`."
        )
    return _imported(reference)


def running_job(context: JobContext) -> JobTrait | None:
    job = files.load_unless_over(context.job_file.absolute())
    return job if job is not None and job.active else None


def load_current_job() -> JobTrait:
    """Return the running job of the working directory, or else the one that `monarch apply` was last given."""
    context = contexts.active()
    return job if (job := running_job(context)) is not None else _applied(context)


def set_current_job(module_path: str) -> None:
    """Remember a job object, given as MODULE.ATTR, and start nothing."""
    _imported(module_path)
    contexts.active().remember(module_path)


def apply_job(module_path: str | None = None) -> JobTrait:
    """Start or reuse a job object, by default the remembered one, and wait until it is ready."""
    if module_path:
        set_current_job(module_path)
    job = _applied(contexts.active())
    for name in (state := job.state()):
        state[name].get()
    if job.apply_id is None:  # It needs no workers, so it has not taken the place of the job before it.
        cache.reuse_or_clear(job, path := contexts.active().job_file)
        path.unlink(missing_ok=True)
    return job


def _existing(name: str) -> JobContext:
    if name not in (known := contexts.names()):
        raise UsageError(f"There is no context {name!r} here. There are: {', '.join(known)}.")
    return JobContext.named(name)


def kill_job(context: JobContext) -> bool:
    """End a context's job, and say whether it was alive."""
    if (job := running_job(context)) is not None:
        job.kill()
    return job is not None


def context_create(name: str) -> None:
    JobContext.named(name).path.mkdir(parents=True, exist_ok=True)


def context_use(name: str) -> None:
    """Make a context the active one, and create it if need be."""
    context_create(name)
    contexts.activate(JobContext.named(name))


def context_rm(name: str) -> None:
    """End a context's jobs, and forget it. `default` stays, empty."""
    context = _existing(name)
    kill_job(context)
    for job in cache.live_jobs(context.job_file):
        job.kill()
    if name == contexts.DEFAULT:
        context.remove("applied")
        return context.job_file.unlink(missing_ok=True)
    if contexts.active() == context:
        context_use(contexts.DEFAULT)
    shutil.rmtree(context.path)


def context_ls() -> None:
    """Print the contexts, with a star before the active one."""
    active = contexts.active().name
    for name in contexts.names():
        print("*" if name == active else " ", name)
