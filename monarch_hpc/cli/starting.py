"""Commands that start a server: run, create and doctor."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from monarch_hpc.errors import UsageError

if TYPE_CHECKING:
    from monarch_hpc.components.jobspec import JobSpec

HELD_OR_HERE = "the nodes already held, or else this machine"


def _add_repeatable(parser: argparse.ArgumentParser, *flags: str, metavar: str, help: str) -> None:
    parser.add_argument(*flags, action="append", default=[], metavar=metavar, help=help)


def scheduler_arguments(parser: argparse.ArgumentParser, default: str) -> None:
    from monarch_hpc.components.options import KEYS

    parser.add_argument("-s", "--scheduler", help=f"slurm or local_cwd; by default {default}")
    keys = ", ".join(key for key in KEYS if key != "sbatch")
    meaning = f"run options, over those of .torchxconfig: {keys}, or the name of an sbatch flag"
    _add_repeatable(parser, "-cfg", "--cfg", "--scheduler_args", metavar="KEY=VALUE,...", help=meaning)
    meaning = "add or replace an sbatch flag, as in --sbatch=--reservation=NAME; --sbatch=--mem= removes one"
    _add_repeatable(parser, "--sbatch", metavar="=FLAG", help=meaning)


def _server_arguments(parser: argparse.ArgumentParser, default_scheduler: str) -> None:
    scheduler_arguments(parser, default_scheduler)
    meaning = "a mesh of hosts; TYPE is a TorchX named resource, or parts like cpu=4+gpu=2+mem=8G"
    _add_repeatable(parser, "--mesh", metavar="NAME:HOSTS[:TYPE]", help=meaning)
    parser.add_argument("--spares", default="0", metavar="N", help="add the mesh `spares`, of the first mesh's type")
    naming_arguments(parser)


def naming_arguments(parser: argparse.ArgumentParser, dry_run: str = "print the sbatch script; submit nothing") -> None:
    parser.add_argument("--name", help="a name that serves as the handle")
    parser.add_argument("--dryrun", "--dry-run", action="store_true", help=dry_run)


def open_standard_streams() -> None:
    """Or the next file to be opened would take a closed one's number, and get the output."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
        setattr(sys, ("stdin", "stdout", "stderr")[fd], open(fd, "w" if fd else "r", closefd=False))  # noqa: SIM115
    os.close(fd)


def job_spec(args: argparse.Namespace, name: str) -> JobSpec:
    from monarch_hpc.components import options
    from monarch_hpc.components.jobspec import JobSpec
    from monarch_hpc.components.meshes import parse_count, parse_meshes
    from monarch_hpc.launch.store import status

    return JobSpec(
        name=name if args.name is None else args.name,
        scheduler=None if args.scheduler is None else status.scheduler_named(args.scheduler),
        meshes=parse_meshes(args.mesh) if args.mesh else [],
        spares=parse_count(args.spares, "--spares"),
        options=options.clean(options.parse_cfg(args.cfg, args.sbatch)),
    )


def run_arguments(parser: argparse.ArgumentParser) -> None:
    _server_arguments(parser, HELD_OR_HERE)
    script_arguments(parser)


def script_arguments(
    parser: argparse.ArgumentParser,
    words: str = "SCRIPT [ARGS...]",
    meaning: str = "all that follows SCRIPT is its own",
) -> None:
    parser.add_argument("--server", metavar="HANDLE", help="attach to this server instead of starting one")
    parser.add_argument("--batch", action="store_true", help="run the script inside the job, and print the handle")
    parser.add_argument("--wait", action="store_true", help="with --batch: follow the output, and exit as it does")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar=words, help=meaning)


def run(args: argparse.Namespace) -> int:
    """Run a script on this machine, on new SLURM nodes, or on a server."""
    from monarch_hpc.launch import run

    command = args.command[args.command[:1] == ["--"] :]
    if not command:
        raise UsageError("Give the script to run, as in `monarch run --mesh trainers:2 train.py`.")
    spec = job_spec(args, os.path.basename(command[0]))
    run.check_script(command[0])
    check_launch(args, spec)
    if args.server is not None:
        run.run_attached(args.server, command)
    if args.batch or args.dryrun:
        return submit(args, spec, command)
    return run.run_owned(run.with_scheduler(spec, needs_own_job=False), command)


def check_launch(args: argparse.Namespace, spec: JobSpec) -> None:
    if args.wait and not args.batch:
        raise UsageError("--wait goes with --batch. Without --batch, `monarch` always waits for the script.")
    if args.server is not None and (args.mesh or spec.spares or spec.options or args.batch or args.dryrun):
        raise UsageError("--server uses a server as it is: drop --mesh, --spares, -cfg, --batch and --dryrun.")


def submit(args: argparse.Namespace, spec: JobSpec, command: Sequence[str], launcher: Sequence[str] = ()) -> int:
    """Do what --batch, --wait and --dryrun ask for."""
    from monarch_hpc.launch import run

    spec = run.with_scheduler(spec, needs_own_job=True)
    if args.dryrun:
        print(str(run.describe_batch(spec, command, launcher) if args.batch else run.describe(spec)).rstrip("\n"))
        return 0
    server = run.submit_batch(spec, command, launcher)
    print(server.handle, flush=True)
    return run.follow_batch(server) if args.wait else 0


def create_arguments(parser: argparse.ArgumentParser) -> None:
    _server_arguments(parser, "slurm")
    parser.add_argument("--component", default="host_mesh", help="FILE.py:FUNCTION or MODULE.FUNCTION for an AppDef")
    meaning = "an argument of the component; host_mesh takes meshes, env, port, program and image"
    _add_repeatable(parser, "-arg", "--component_args", metavar="KEY=VALUE", help=meaning)
    parser.add_argument("--workspace", metavar="DIR", help="copy this folder now, for procs to import from")


def create(args: argparse.Namespace) -> None:
    """Start a server that outlives its controllers, and print its handle."""
    from monarch_hpc.components import loading
    from monarch_hpc.launch import commands

    spec = job_spec(args, "")
    app = loading.make_appdef(args.component, args.component_args, spec)
    config = commands.Config(spec.scheduler or "slurm", dict(spec.options), args.workspace, args.dryrun, app)
    print(str(commands.create(config, args.name)).rstrip("\n"))


def doctor_arguments(parser: argparse.ArgumentParser) -> None:
    scheduler_arguments(parser, HELD_OR_HERE)
    _add_repeatable(parser, "--mesh", metavar="NAME:HOSTS[:TYPE]", help="by default two hosts")
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.set_defaults(name=None, spares="0")


def doctor(args: argparse.Namespace) -> int:
    """Check this site with a small job, and name the fix for each failure."""
    from monarch_hpc.launch.doctor import examine

    findings = []
    for finding in examine(job_spec(args, "monarch-doctor")):
        findings.append(finding)
        if not args.json:
            fix = f"\n{'':20}Fix: {finding.fix}" if finding.fix else ""
            print(f"{finding.verdict:6}{finding.check:14}{finding.detail}{fix}", flush=True)
    if args.json:
        print(json.dumps([finding._asdict() for finding in findings], indent=2))
    return int(any(finding.verdict == "FAIL" for finding in findings))
