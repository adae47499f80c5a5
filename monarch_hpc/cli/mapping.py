"""`monarch map`: its flags, and where its tasks go."""

from __future__ import annotations

import argparse
import contextlib
import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from monarch_hpc.cli import starting
from monarch_hpc.errors import UsageError

if TYPE_CHECKING:
    from monarch_hpc.components.jobspec import JobSpec
    from monarch_hpc.pool.commands.inputs import Inputs
    from monarch_hpc.pool.commands.request import Request
    from monarch_hpc.pool.commands.template import Template

_SOURCES = {
    "range": ("FIRST-LAST", "a task for each number, as in 1-100, 0-90:10 or 1,3,7-9"),
    "inputs": ("FILE", "a task for each line; - is standard input"),
    "table": ("FILE", "a task for each row of a CSV file, whose first row names the columns"),
}
_OF_A_TASK = {
    "cpus": ("N", "the cores of each task; by default 1"),
    "gpus": ("N", "its GPUs, or a share of one, such as 0.25"),
    "mem": ("SIZE", "its limit of memory, such as 8G"),
    "time": ("TIME", "its limit of time, such as 90s or 2h; a bare number is in minutes"),
    "ranks": ("N", "run it as so many ranks, with the variables of torchrun and mpiexec"),
    "retries": ("N", "how often a task that fails runs again; by default 0"),
    "signal": ("NAME", "send it this signal when its job is about to end, and then run it again"),
}


def arguments(parser: argparse.ArgumentParser) -> None:
    sources = parser.add_mutually_exclusive_group()
    for name, (value, meaning) in _SOURCES.items():
        sources.add_argument(f"--{name}", metavar=value, help=meaning)
    sources.add_argument("--request", help=argparse.SUPPRESS)  # What a batch job runs.
    for name, (value, meaning) in _OF_A_TASK.items():
        parser.add_argument(f"--{name}", metavar=value, help=meaning)
    parser.add_argument("-j", "--jobs", metavar="N", help="the most tasks at once; by default as many as fit")
    parser.add_argument("--max-hosts", metavar="N", help="with -s slurm: the most jobs of one node; by default 1")
    parser.add_argument("--max-failures", metavar="N", help="stop once so many tasks have failed")
    parser.add_argument("--results", metavar="DIR", help="keep results there, and run only what has not succeeded")
    parser.add_argument("--rerun", action="store_true", help="with --results: run all tasks again")
    parser.add_argument("--keep-order", action="store_true", help="print the outputs in the order of the inputs")
    parser.add_argument("--tag", action="store_true", help="begin each line of output with its task's input")
    starting.scheduler_arguments(parser, starting.HELD_OR_HERE)
    starting.naming_arguments(parser, "print the commands, and any sbatch script; run nothing")
    meaning = "in its words, {} is the number or line, {NAME} a column, and {#} the task's number"
    starting.script_arguments(parser, "-- COMMAND [ARGS...]", meaning)
    parser.set_defaults(mesh=[], spares="0")


def _request(args: argparse.Namespace, spec: JobSpec, command: list[str]) -> Request:
    from monarch_hpc.components.meshes import parse_count
    from monarch_hpc.launch.store import SLURM
    from monarch_hpc.pool.commands.request import Request

    if not (source := next((name for name in _SOURCES if getattr(args, name) is not None), None)):
        raise UsageError("Give --range, --inputs or --table before the command.")
    if args.rerun and not args.results:
        raise UsageError("--rerun goes with --results. Without --results, all tasks always run.")
    if args.max_hosts and spec.scheduler != SLURM:
        raise UsageError("--max-hosts counts the jobs that are submitted. Add -s slurm.")
    counts: dict[str, Any] = {
        name: parse_count(text, f"--{name.replace('_', '-')}", least=1)
        for name in ("jobs", "max_hosts", "max_failures")
        if (text := getattr(args, name)) is not None
    }
    options = {name: text for name in _OF_A_TASK if (text := getattr(args, name)) is not None}
    switches = {name: getattr(args, name) for name in ("results", "rerun", "keep_order", "tag")}
    return Request(command, source, getattr(args, source), options, dict(spec.options), spec.name, **counts, **switches)


def _check_program(program: str, spec: JobSpec) -> None:
    from monarch_hpc.components import options

    if program and not shutil.which(program) and not any(map(options.resolve(spec.options).get, ("setup", "wrapper"))):
        hint = (
            f"Write ./{os.path.basename(program)}, and make it executable."
            if os.path.isfile(program)
            else "Check its path."
        )
        hint = "Give each of its words by itself, or use `sh -c`." if " " in program else hint
        raise UsageError(f"Cannot run the program {program!r}. {hint}")


def _check_fit(request: Request) -> None:
    """Refuse now what the pool would only after the wait in the queue."""
    from monarch_hpc.pool.manager import growing
    from monarch_hpc.pool.policy.growth import shortfall

    if (hosts := request.max_hosts or 1) > 1:
        growing.job_spec(request.name, request.cfg)
    offer = growing.expected(growing.resolved(request.name, request.cfg))
    if "nodes" not in request.cfg.get("sbatch", "") and (
        lack := shortfall(request.task_options().needs, [offer._replace(hosts=hosts)])
    ):
        raise UsageError(f"Each task needs {lack}. Ask for less, or for larger jobs with -cfg.")


def _submit(args: argparse.Namespace, spec: JobSpec, request: Request, inputs: Inputs) -> int:
    """The job is the pool's first host, and runs the pool itself."""
    from monarch_hpc.components.jobspec import CWD_LAST
    from monarch_hpc.pool.results.journal import ResultLog

    if request.results and not args.dryrun:
        ResultLog(Path(request.results).expanduser()).close()  # A folder that is refused must be so before the queue.
    launcher = ["-c", f"{CWD_LAST}; import monarch_hpc.__main__", "map", f"--request={request.save(inputs)}"]
    return starting.submit(args, spec, [os.path.join(os.getcwd(), "map"), *request.command], launcher)


def _show(args: argparse.Namespace, spec: JobSpec, request: Request, inputs: Inputs, template: Template) -> None:
    from monarch_hpc.launch.slurm import sbatch

    inputs = inputs._replace(rows=list(inputs.rows)) if args.batch and request.source != "range" else inputs
    if has_script := args.batch or spec.scheduler == "slurm":
        _submit(args, spec, request, inputs) if args.batch else starting.submit(args, spec, ())
    sys.stdout.flush()
    for number, row in enumerate(inputs.rows, 1):
        words = template.fill(row, number)
        sys.stdout.buffer.write(os.fsencode(f"# {sbatch.join(words)}\n" if has_script else f"{shlex.join(words)}\n"))


def _run(request: Request, inputs: Inputs, template: Template, is_batch: bool, **place: Any) -> int:
    from monarch_hpc.pool import Pool
    from monarch_hpc.pool.commands import run

    pool = Pool(request.jobs, name=request.name, results=request.results, rerun=request.rerun, **place)
    return run.run(request, inputs, template, pool, is_batch)


def _run_as_batch(path: str) -> int:
    from monarch_hpc.launch import slurm
    from monarch_hpc.launch.store import SERVER_VARIABLE, SLURM
    from monarch_hpc.pool.commands.request import Request
    from monarch_hpc.pool.commands.template import Template

    request, place = Request.load(Path(path)), dict[str, Any](server=os.environ.get(SERVER_VARIABLE))
    request.rerun &= not slurm.restart_count()
    if more := (request.max_hosts or 1) - 1:
        place.update(scheduler=SLURM, cfg=request.cfg, max_hosts=more)
    inputs = request.read()
    return _run(request, inputs, Template(request.command, inputs.columns), True, **place)


def map_command(args: argparse.Namespace) -> int:
    """Run a command once for each number, line or row, on as many cores and nodes as you allow."""
    from monarch_hpc.extension.system import head_start

    starting.open_standard_streams()
    if not (args.batch or args.dryrun):
        head_start.begin()
    from monarch_hpc.launch import run
    from monarch_hpc.launch.store import SLURM
    from monarch_hpc.pool.commands.template import Template

    if args.request:
        return _run_as_batch(args.request)
    if not (command := args.command[args.command[:1] == ["--"] :]):
        raise UsageError("Give the command to run, as in `monarch map --range 1-10 -- ./simulate --seed {}`.")
    spec = starting.job_spec(args, "map")
    starting.check_launch(args, spec)
    request = _request(args, spec, command)
    request.task_options()
    inputs = request.read()
    template = Template(command, inputs.columns)
    if args.dryrun:
        _show(args, spec, request, inputs, template)
        return 0
    if args.server is None:
        _check_program(template.program, spec)
    if args.batch:
        if spec.scheduler == SLURM:
            _check_fit(request)
        return _submit(args, spec, request, inputs)
    if spec.scheduler == SLURM and args.server is None:
        return _run(request, inputs, template, False, scheduler=SLURM, cfg=request.cfg, max_hosts=request.max_hosts)
    with contextlib.ExitStack() as stack:
        if args.server is None and (spec.options or args.name):
            args.server = run.start_owned(run.with_scheduler(spec, needs_own_job=False), stack).server.handle
        return _run(
            request, inputs, template, False, server=args.server, scheduler=None if args.server else spec.scheduler
        )
