"""`monarch run`: start or find a server, and run a script as its controller."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import tokenize
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from monarch_hpc.components import options
from monarch_hpc.components.jobspec import BatchScript, JobSpec
from monarch_hpc.errors import UsageError
from monarch_hpc.launch import processes
from monarch_hpc.launch.servers import copies, direct, lifecycle, snapshot
from monarch_hpc.launch.store import LOCAL, SERVER_VARIABLE, SLURM, End, Server, logs, status
from monarch_hpc.runtime.base import exits

if TYPE_CHECKING:
    from torchx.specs import AppDryRunInfo


def check_script(script: str) -> Path:
    """Find a wrong path or a syntax error now, and not after the wait in the queue."""
    path = Path(script)
    try:
        with tokenize.open(path) as file:
            compile(file.read(), script, "exec", dont_inherit=True)
    except OSError as error:
        raise UsageError(f"Cannot read the script {script}: {error.strerror}.") from None
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"The script {script} is not valid Python: {error}.") from None
    return path


def with_scheduler(spec: JobSpec, needs_own_job: bool) -> JobSpec:
    """Choose for a user who named no scheduler, and refuse options that this machine would ignore."""
    if spec.scheduler:
        return spec
    if direct.held_nodes():
        return replace(spec, scheduler=SLURM) if needs_own_job else spec
    sizes = {"time", "mem", "cpus_per_task", "gres", "gpus", "gpus_per_node", "gpus_per_task"}
    if for_slurm := sorted(set(spec.options) & {"sbatch", *options.FLAG_KEYS} - sizes):
        raise UsageError(f"{for_slurm[0]} is for SLURM. Add -s slurm, or -s local_cwd to run here without it.")
    return spec


def describe(spec: JobSpec) -> AppDryRunInfo:
    """Return what the scheduler would submit. Its text is what a dry run prints."""
    from monarch_hpc.launch.scheduler import scheduler_for  # TorchX is slow to import; a local run does without it.

    app = spec.laid_out().to_appdef()
    return scheduler_for(spec.scheduler or LOCAL).submit_dryrun(app, options.clean(spec.options))


def start(spec: JobSpec) -> Server:
    if spec.scheduler == SLURM:
        from monarch_hpc.launch.scheduler import SlurmScheduler

        return Server.at(SLURM, SlurmScheduler().schedule(describe(spec)))
    if spec.scheduler is None:
        if direct.held_nodes():
            return direct.start_held(spec)
        direct.mention_login_node()
    return direct.start_local(replace(spec.laid_out(), options=options.without_defaults(spec.options)))


def _raise_exit(number: int, frame: object) -> NoReturn:
    raise exits.abrupt(SystemExit(128 + number))


def start_owned(spec: JobSpec, stack: contextlib.ExitStack) -> status.Status:
    """Start a server that ends with `stack`, however this process ends."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _raise_exit)
    with processes.interrupts_deferred():
        server = start(replace(spec, leased=True))
        stack.enter_context(lifecycle.owned(server))
    return status.find(server.handle)


def run_owned(spec: JobSpec, command: Sequence[str]) -> int:
    """Run the script here on a server of its own, and return its status."""
    with contextlib.ExitStack() as stack:
        # The script does its imports while the daemons do theirs.
        server = status.wait_until_ready(start_owned(spec, stack), or_starting=True).server
        with snapshot.beside_batch_jobs(command[0]):
            result = processes.run_script([sys.executable, *command], {**os.environ, SERVER_VARIABLE: server.handle})
        server.last_run().end(End.of_script(result))
    return result


def run_attached(handle: str, command: Sequence[str]) -> NoReturn:
    """Become the script, on a server that outlives it."""
    server = status.wait_until_ready(status.find(handle)).server
    os.execve(sys.executable, [sys.executable, *command], {**os.environ, SERVER_VARIABLE: server.handle})


@contextlib.contextmanager
def _copied(spec: JobSpec, command: Sequence[str], launcher: Sequence[str]) -> Iterator[tuple[Path, JobSpec]]:
    """Copy the project as it is now. Yields the copy's folder, and the job that runs the script from it."""
    path = Path(command[0]) if launcher else check_script(command[0])
    script, *arguments = str(path.parent.resolve() / path.name), *command[1:]
    archive = snapshot.take(script, arguments)
    with copies.deleted_if_refused(archive.parent):
        yield archive.parent, replace(spec, script=BatchScript(launcher or [script, *arguments], str(archive)))


def describe_batch(spec: JobSpec, command: Sequence[str], launcher: Sequence[str] = ()) -> AppDryRunInfo:
    with _copied(spec, command, launcher) as (_, batch):
        return describe(batch)


def submit_batch(spec: JobSpec, command: Sequence[str], launcher: Sequence[str] = ()) -> Server:
    """Start a server that runs the script itself.

    Args:
        launcher: Python's arguments for a controller that starts the script, if that is no controller itself.
    """
    with _copied(spec, command, launcher) as (copy, batch):
        return copies.start_server(copy, lambda: start(batch), snapshot.forget_old_writes)


def follow_batch(server: Server) -> int:
    """Print a batch job's output until it ends, through any requeues, and return its script's status."""
    current, tail, progress = status.find(server.handle), logs.Tail(), status.Progress()
    try:
        for current in status.watch(current):  # noqa: B020
            progress.show(current)
            for line in tail.read(Path(current.record.log), to_end=current.over):
                print(line, flush=True)
            if current.over:
                break
    except KeyboardInterrupt:
        if server.last_run().has("hosts"):
            status.say(f"{server.handle} keeps running. `monarch kill {server.handle}` ends it.")
        else:
            lifecycle.kill(server)
        raise
    lifecycle.wait_for_job(server, lambda job: job.state != "RUNNING", 20)  # Its daemons are still stopping.
    if current.state != "SUCCEEDED":
        status.say(current.explain(quote_log=False))
    return current.exit_code or int(current.state != "SUCCEEDED")
