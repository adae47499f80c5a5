"""Commands for the current job of a working directory: apply, context, and exec and kill, which also take servers."""

from __future__ import annotations

import argparse
import json
from typing import Any

from monarch_hpc.errors import UsageError


def apply_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", nargs="?", metavar="MODULE.ATTR", help="a job object; by default the one given last")


def apply(args: argparse.Namespace) -> None:
    """Start or reuse a job that a Python module describes, and make it this directory's current job."""
    from monarch_hpc.job import current

    job = current.apply_job(args.job)
    print(f"The {type(job).__name__}{f' {job.apply_id}' if job.apply_id else ''} is ready.")


def context_arguments(parser: argparse.ArgumentParser) -> None:
    meaning = "create one, use it from now on, remove it and kill its job, or list them all"
    parser.add_argument("verb", choices=["create", "use", "rm", "ls"], type=str.lower, help=meaning)
    parser.add_argument("name", nargs="?", help="the context")


def context(args: argparse.Namespace) -> None:
    """Keep several current jobs in one directory, each under a name."""
    if (args.verb == "ls") == bool(args.name):
        raise UsageError(f"Write it as `monarch context {args.verb}{' NAME' * (args.verb != 'ls')}`.")
    from monarch_hpc.job import current

    getattr(current, f"context_{args.verb}")(*filter(None, [args.name]))


def _exec_options(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--one", action="store_true", help="on rank 0 of the first mesh; the default on a current job")
    where.add_argument("--point", metavar="DIM=N,...", help="on the host at these coordinates, as in hosts=1")
    where.add_argument("--all", action="store_true", help="on all hosts of all meshes; the default on a server")
    parser.add_argument("--mesh", help="only on this mesh's hosts")
    parser.add_argument("--per-host", metavar="DIM=N", action="append", default=[], help="run N copies on each host")
    parser.add_argument("-e", "--env", metavar="NAME=VALUE", action="append", help="set a variable; may repeat")
    parser.add_argument("--workdir", metavar="DIR", help="run in this folder")
    parser.add_argument("--script", metavar="FILE", help="run this file with bash; - is the standard input")
    parser.add_argument("--kill", action="store_true", help="end the job afterwards")
    parser.add_argument("--json", action="store_true", help="on a server, print JSON")


def exec_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] CMD...\n       %(prog)s [HANDLE] [OPTIONS] -- CMD..."
    _exec_options(parser)
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a Python module, with its arguments")
    meaning = "the command. A handle before -- means that server, and -- alone your only live one if no job is applied"
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="CMD...", help=meaning)
    parser.set_defaults(exec_parser=parser)


def _server_of(args: argparse.Namespace) -> Any:
    """Return the server that `[HANDLE] [OPTIONS] -- CMD...` means, or None if the words are for the current job.

    What is left in `args.command` is the command.
    """
    from monarch_hpc.launch.store import contexts, status

    words = args.command
    if "--" not in words or args.module is not None:
        return None
    before, after = words[: words.index("--")], words[words.index("--") + 1 :]
    if not before:
        from monarch_hpc.job import current

        args.command, context = after, contexts.active()
        is_for_job = context.applied() and (current.running_job(context) is not None or not status.everything())
        return None if is_for_job else status.find(None)
    try:
        server = status.find(before[0])
    except status.UnknownServer:
        if contexts.active().has_job():
            return None
        raise
    # Every script that has run is in the store under its file's name, which a command may well begin with.
    is_namesake = before[0] == server.record.name and (server.over or not server.record.attachable)
    if is_namesake and contexts.active().has_job():
        return None
    _exec_options(options := argparse.ArgumentParser(prog=args.exec_parser.prog, add_help=False))
    options.error = args.exec_parser.error  # type: ignore[method-assign]
    options.parse_args(before[1:], args)
    args.command = after
    return server


def execute(args: argparse.Namespace) -> int:
    """Run a command on the current job, or on each host of a server."""
    from monarch_hpc.job import executing
    from monarch_hpc.launch.client import connect, remote_exec
    from monarch_hpc.launch.servers import lifecycle

    server = _server_of(args) if args.command != ["--"] or args.script else None
    words = args.command if args.module is None else ["-m", *args.module, *args.command]
    words = [] if words in (["--"], ["-m"]) else words
    per_host = executing.parse_dimensions("--per-host", args.per_host)
    if 0 in per_host.values() or "hosts" in per_host:
        raise UsageError("--per-host takes a new dimension of at least 1, as in gpus=4.")
    if server is None:
        if args.json:
            raise UsageError("--json is for a server. Write `monarch exec HANDLE --json -- CMD`.")
        mesh, point = args.mesh, args.point
        point = "hosts=0" if args.one and mesh else point
        return executing.exec_on_job(
            words, args.all, mesh, point, args.env, args.workdir, args.kill, args.script, per_host
        )
    order = executing.order_for(words, args.env, args.workdir, args.script)
    point = executing.parse_dimensions("--point", ["hosts=0" if args.one else args.point or ""])
    try:
        meshes = executing.targets(remote_exec.attach_now(server), not point, args.mesh, point)
        outcomes = remote_exec.run_on(meshes, order, per_host).get()
    finally:
        if args.kill:
            connect.release(server.server)
            lifecycle.kill_unless_over(server)
    if not args.json:
        return remote_exec.show(outcomes)
    print(json.dumps([outcome._asdict() for outcome in outcomes], indent=2))
    return max(outcome.status for outcome in outcomes)


def kill_arguments(parser: argparse.ArgumentParser) -> None:
    meaning = "a context, a handle, a job id or a server's name; by default the current job, or else your only server"
    parser.add_argument("name", nargs="?", help=meaning)


def kill(args: argparse.Namespace) -> None:
    """End a job or a server, and release its nodes."""
    from monarch_hpc.launch.servers import lifecycle
    from monarch_hpc.launch.store import contexts, status

    if args.name is None or args.name in contexts.names():
        context = contexts.active() if args.name is None else contexts.JobContext.named(args.name)
        is_chosen = context.has("applied") or context.name != contexts.DEFAULT
        if is_chosen or context.has_job():
            from monarch_hpc.job import current

            if current.kill_job(context):
                return
            if is_chosen or args.name or not status.everything():
                return status.say(f"the context {context.name} has no live job. `monarch list` shows your servers.")
    server = status.find(args.name)
    lifecycle.kill_unless_over(server)
    if server.over:
        status.say(f"{server.server.handle} had already ended ({server.state}).")
