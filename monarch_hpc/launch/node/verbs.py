"""What a server's script runs: `begin`, `serve` on every host, and `script` for a controller in the job or else `end`.

Every host pays for what this imports, so it loads neither TorchX nor submitit.
"""

from __future__ import annotations

import argparse
import atexit
import contextlib
import json
import os
import signal
import socket
import sys
from pathlib import Path

from monarch_hpc.components.meshes import format_meshes, parse_meshes
from monarch_hpc.components.options import parse_time
from monarch_hpc.errors import UsageError
from monarch_hpc.launch import slurm
from monarch_hpc.launch.node import discovery
from monarch_hpc.launch.plan import ENV_VARIABLE
from monarch_hpc.launch.servers import lifecycle
from monarch_hpc.launch.store import LOCAL, SLURM, End, Server, ServerRecord
from monarch_hpc.runtime.base import system


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m monarch_hpc.launch", description=__doc__)
    parser.add_argument("--server", help="the handle, if the server is not a SLURM job of its own")
    parser.add_argument("--name", default="monarch")
    parser.add_argument("--meshes", required=True, help="NAME:HOSTS[:TYPE],... in the order of their ranks")
    parser.add_argument("--port", type=int, default=0, help="the port to try first")
    for option in ("image", "interface", "ports", "notice", "log-dir"):
        parser.add_argument(f"--{option}", default="")
    parser.add_argument("--batch", action="store_true", help="the controller runs in the job")
    parser.add_argument("--leased", action="store_true", help="end when the owner stops renewing the lease")
    parser.add_argument("--rerun", action="store_true", help="run again whenever SLURM requeues the job")
    parser.set_defaults(log="", replica=None)
    verbs = parser.add_subparsers(dest="verb", required=True)
    verbs.add_parser("begin").add_argument("--log", default="")
    verbs.add_parser("serve").add_argument("--replica", metavar="APP/MESH/INDEX", help="where TorchX gives the rank")
    verbs.add_parser("end").add_argument("status", type=int, help="that of srun")
    script = verbs.add_parser("script")
    script.add_argument("--snapshot", default="", help="the archive of the project as it was submitted")
    script.add_argument("--path", action="append", default=[], help="a folder to import from, in scripts from 0.1.0")
    script.add_argument("command", nargs=argparse.REMAINDER)
    return parser


def _record(args: argparse.Namespace, hosts: int | None = None) -> ServerRecord:
    meshes = parse_meshes(args.meshes)
    if hosts and len(meshes) == 1:  # So that editing --nodes is enough.
        meshes = [meshes[0]._replace(hosts=hosts)]
    return ServerRecord(
        name=args.name,
        meshes=format_meshes(meshes),
        port=args.port,
        image=args.image,
        log=args.log,
        log_dir=args.log_dir,
        batch=args.batch,
        leased=args.leased or args.batch,
        notice=parse_time(args.notice) if args.notice else None,
    )


def _begin(args: argparse.Namespace, server: Server) -> int:
    """Register the job, which sbatch may have started with no help from us, and say whether it may run."""
    restarts = slurm.restart_count()
    if server.run(restarts).has("began"):
        server.retire()
    record, earlier = _record(args, int(os.environ["SLURM_JOB_NUM_NODES"])), server.record()
    record.created = earlier.created if earlier else record.created
    server.register(record)
    ran_before = any(server.run(count).has("began") for count in server.runs())
    server.run(restarts).write("began")
    if args.rerun:
        server.write("requeue")
    if server.has("killed") or (ran_before and not server.has("requeue")):
        reason = "SLURM started it again, but it had not asked for that with job.on_ending(fn, requeue=True)"
        server.run(restarts).end(End("CANCELLED", "it was killed" if server.has("killed") else reason))
        print(f"monarch: {server.handle} has already ended, so it does not run again.", file=sys.stderr, flush=True)
        with contextlib.suppress(slurm.SlurmError):  # Or SLURM would record a failure.
            slurm.cancel(server.id)
        return 1
    # SLURM starts such a job in the node's own /tmp, where its results would be lost.
    folder = os.environ.get("SLURM_SUBMIT_DIR", ".")
    if args.batch and not os.path.isdir(folder) and os.getcwd() in ("/tmp", os.environ.get("TMPDIR")):
        reason = f"the nodes cannot see the working directory {folder}; submit from a folder that they share"
        server.run(restarts).end(End("FAILED", reason))
        raise UsageError(f"{reason}.")
    return 0


def _serve(args: argparse.Namespace, server: Server) -> int:
    exchange, early_signals = None, []
    if server.job_id:
        for number in system.WARNINGS:  # They wait for the daemon, which cleans up before it ends.
            signal.signal(number, lambda number, _: early_signals.append(number))
        exchange = discovery.MpiExchange()  # MPI takes longest to load, so it starts before the daemon's own imports.
        atexit.register(exchange.close)
    from monarch_hpc.launch.node.agent import NodeAgent

    if args.replica:
        _, name, index = args.replica.rsplit("/", 2)
        record = _record(args)
        meshes = record.layout()
        size = sum(mesh.hosts for mesh in meshes)
        rank = sum(mesh.hosts for mesh in meshes[: [mesh.name for mesh in meshes].index(name)]) + int(index)
    else:
        rank, size = discovery.slurm_rank()
        record = _record(args, size)
    if not server.key_file.exists() and not args.replica:
        raise UsageError(f"Cannot see {server.path}. Set MONARCH_HOME to a folder that all the nodes share.")
    if not server.has("server"):
        server.register(record)
    return NodeAgent(server, record, rank, size, args.env, exchange, early_signals).serve(args.interface, args.ports)


def _script(args: argparse.Namespace, server: Server) -> int:
    from monarch_hpc.launch.node.batch import supervise

    # For the debugger, which the user must be able to reach as the daemons are.
    os.environ.update({k: v for k, v in (("MONARCH_INTERFACE", args.interface), ("MONARCH_PORTS", args.ports)) if v})
    return supervise(server, args.command[args.command[:1] == ["--"] :], args.path, args.snapshot)


def _end(args: argparse.Namespace, server: Server) -> int:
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
    args = _parser().parse_args()
    args.env = json.loads(os.environ.pop(ENV_VARIABLE, "{}"))
    server = None
    try:
        server = _server(args)
        return {"begin": _begin, "serve": _serve, "script": _script, "end": _end}[args.verb](args, server)
    except (UsageError, OSError) as error:
        print(f"monarch: on {socket.gethostname()}: {error}", file=sys.stderr, flush=True)
        if args.verb == "serve":  # The other daemons would wait for this one.
            _give_up(args, server, f"on {socket.gethostname()}: {error}")
        return 1


def _give_up(args: argparse.Namespace, server: Server | None, reason: str) -> None:
    with contextlib.suppress(OSError, slurm.SlurmError):
        if server and server.has("server"):
            lifecycle.kill(server, End("FAILED", reason), patience=0)
        elif not args.replica:  # On held nodes, only the daemons' step is ours to end.
            slurm.cancel(os.environ["SLURM_JOB_ID"], step=os.environ["SLURM_STEP_ID"] if args.server else "")
