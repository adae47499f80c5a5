"""What a server's script runs: `begin`, `serve` on every host, and `script` for a controller in the job or else `end`.

Every host pays for what this imports, so it loads neither TorchX nor submitit.
"""

from __future__ import annotations

import argparse
import atexit
import contextlib
import os
import signal
import socket
from dataclasses import asdict, replace
from pathlib import Path

from monarch_hpc.components.jobspec import JobSpec, argv_parser
from monarch_hpc.errors import UsageError
from monarch_hpc.launch import slurm
from monarch_hpc.launch.node import discovery
from monarch_hpc.launch.servers import leases, lifecycle
from monarch_hpc.launch.store import LOCAL, SLURM, End, Server, ServerRecord, status
from monarch_hpc.runtime.base import system


def _with_hosts(spec: JobSpec, hosts: int) -> JobSpec:
    """Give a job's only mesh all its nodes, so that editing --nodes in a saved script is enough."""
    return replace(spec, meshes=[spec.meshes[0]._replace(hosts=hosts)]) if len(spec.meshes) == 1 else spec


def _begin(spec: JobSpec, server: Server, args: argparse.Namespace) -> int:
    """Register the job, which sbatch may have started with no help from us, and say whether it may run."""
    restarts = slurm.restart_count()
    if server.run(restarts).has("began"):
        server.retire()
    record = ServerRecord.of(_with_hosts(spec, int(os.environ["SLURM_JOB_NUM_NODES"])), args.log)
    record.created = (server.record() or record).created
    server.register(record)
    ran_before = any(server.run(count).has("began") for count in server.runs())
    server.run(restarts).write("began")
    if "requeue" in spec.flags and not ran_before:
        server.write("requeue")
    if spec.lease and not server.has("killed") and leases.is_stale(spec.lease, server.run(restarts).path):
        server.write("killed", asdict(leases.GONE))
    if server.has("killed") or (ran_before and not server.has("requeue")):
        reason = "SLURM started it again, but it had not asked for that with job.on_ending(fn, requeue=True)"
        server.run(restarts).end(End("CANCELLED", "it was killed" if server.has("killed") else reason))
        status.say(f"{server.handle} has already ended, so it does not run again.")
        with contextlib.suppress(slurm.SlurmError):  # Or SLURM would record a failure.
            slurm.cancel(server.id)
        return 1
    # SLURM starts such a job in the node's own /tmp, where its results would be lost.
    folder = os.environ.get("SLURM_SUBMIT_DIR", ".")
    if spec.script and not os.path.isdir(folder) and os.getcwd() in ("/tmp", os.environ.get("TMPDIR")):
        reason = f"the nodes cannot see the working directory {folder}; submit from a folder that they share"
        server.run(restarts).end(End("FAILED", reason))
        raise UsageError(f"{reason}.")
    return 0


def _serve(spec: JobSpec, server: Server, args: argparse.Namespace) -> int:
    exchange, early_signals = None, []
    if server.job_id:
        for number in system.WARNINGS:  # They wait for the daemon, which cleans up before it ends.
            signal.signal(number, lambda number, _: early_signals.append(number))
        exchange = discovery.MpiExchange()  # MPI takes longest to load, so it starts before the daemon's own imports.
        atexit.register(exchange.close)
    from monarch_hpc.launch.node.agent import NodeAgent

    if args.replica:
        _, name, index = args.replica.rsplit("/", 2)
        before = spec.meshes[: [mesh.name for mesh in spec.meshes].index(name)]
        rank, size = sum(mesh.hosts for mesh in before) + int(index), spec.hosts
    else:
        rank, size = discovery.slurm_rank()
        spec = _with_hosts(spec, size)
    if not server.key_file.exists() and not args.replica:
        raise UsageError(f"Cannot see {server.path}. Set MONARCH_HOME to a folder that all the nodes share.")
    if not server.has("server"):
        server.register(ServerRecord.of(spec))
    return NodeAgent(server, spec, rank, size, exchange, early_signals).serve()


def _script(spec: JobSpec, server: Server, args: argparse.Namespace) -> int:
    from monarch_hpc.launch.node.batch import supervise

    assert spec.script
    os.environ.update(spec.network_variables())  # The user must be able to reach the debugger as the daemons are.
    return supervise(server, spec.script)


def _end(spec: JobSpec, server: Server, args: argparse.Namespace) -> int:
    """Return the job's status: that of a script that has driven it from outside, even if a daemon has died."""
    end = server.run(slurm.restart_count()).load("end", End) or server.load("killed", End)
    if end is None:
        return args.status
    return end.exit_code or int(end.state != "SUCCEEDED")


def _server(args: argparse.Namespace) -> Server:
    if args.server:
        scheduler, _, server_id = args.server.partition(":///")
        return Server.at(scheduler, server_id)
    if args.replica:
        app_id = args.replica.rsplit("/", 2)[0]
        return Server.at(SLURM if app_id == os.environ.get("SLURM_JOB_ID") else LOCAL, app_id)
    if (home := os.environ.get("MONARCH_HOME")) and not Path(home).is_dir():
        raise UsageError(f"Cannot see {home}. Set MONARCH_HOME to a folder that all the nodes share.")
    return Server.at(SLURM, os.environ["SLURM_JOB_ID"])


def main() -> int:
    args, server = argv_parser().parse_args(), None
    try:
        server = _server(args)
        verb = {"begin": _begin, "serve": _serve, "script": _script, "end": _end}[args.verb]
        return verb(JobSpec.from_argv(args, os.environ), server, args)
    except (UsageError, OSError) as error:
        status.say(reason := f"on {socket.gethostname()}: {error}")
        if args.verb == "serve":  # The other daemons would wait for this one.
            _give_up(args, server, reason)
        return 1


def _give_up(args: argparse.Namespace, server: Server | None, reason: str) -> None:
    with contextlib.suppress(OSError, slurm.SlurmError):
        if server and server.has("server"):
            lifecycle.kill(server, End("FAILED", reason), patience=0)
        elif not args.replica:  # On held nodes, only the daemons' step is ours to end.
            slurm.cancel(os.environ["SLURM_JOB_ID"], step=os.environ["SLURM_STEP_ID"] if args.server else "")
