"""Commands for servers that exist: list, info, logs, stop and bounce."""

from __future__ import annotations

import argparse
import json
import time
from typing import Any


def handle_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("handle", nargs="?", help="a handle, a job id or a name; by default your only live server")


def list_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-a", "--all", action="store_true", help="include servers that have ended")
    parser.add_argument("--json", action="store_true", help="print JSON")


def _span(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    minutes, hours = int(seconds // 60), int(seconds // 3600)
    if hours:
        return f"{hours // 24}d{hours % 24}h" if hours >= 24 else f"{hours}h{minutes % 60:02}m"
    return f"{minutes}m{int(seconds % 60):02}s"


def list_servers(args: argparse.Namespace) -> None:
    """List your servers."""
    from monarch_hpc.launch.store import status

    rows: list[dict[str, Any]] = [
        {
            "server_handle": one.server.handle,
            "name": one.record.name,
            "state": one.state,
            "meshes": {mesh.name: mesh.hosts for mesh in one.record.layout()},
            "age": round(max(0, time.time() - one.record.created)),
            "time_left": None if one.time_left is None else round(one.time_left),
            "reason": one.reason,
        }
        for one in status.everything(args.all)
    ]
    if args.json:
        print(json.dumps(rows, indent=2))
        return
    if not rows:
        status.say("no servers." if args.all else "no live servers. `monarch list --all` shows past ones.")
        return
    table = [["HANDLE", "NAME", "STATE", "MESHES", "AGE", "LEFT", "REASON"]]
    for row in rows:
        meshes = ",".join(f"{name}:{hosts}" for name, hosts in row["meshes"].items())
        name, times = " ".join(row["name"].split()), (_span(row["age"]), _span(row["time_left"]))
        table.append([row["server_handle"], name, row["state"], meshes, *times, row["reason"]])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in table:
        print("  ".join(map(str.ljust, cells, widths)).rstrip())


def info_arguments(parser: argparse.ArgumentParser) -> None:
    handle_argument(parser)
    parser.add_argument("--wait", action="store_true", help="return once the server is ready")
    parser.add_argument("--json", action="store_true", help="the output is always JSON")


def info(args: argparse.Namespace) -> None:
    """Describe a server, its meshes and their hosts."""
    from monarch_hpc.launch.store import specs, status

    current = status.find(args.handle)
    spec = specs.server_spec(status.wait_until_ready(current) if args.wait else current)
    print(json.dumps(spec.to_json() | spec.metadata, indent=2))


def logs_arguments(parser: argparse.ArgumentParser) -> None:
    handle_argument(parser)
    parser.add_argument("-f", "--follow", action="store_true", help="keep printing until the server ends")
    parser.add_argument("--mesh", help="only the procs of this host mesh or proc mesh")
    parser.add_argument("--rank", type=int, help="only the procs of this rank")
    parser.add_argument("--json", action="store_true", help="print one JSON object per line")


def logs(args: argparse.Namespace) -> None:
    """Print the output of the job, its daemons and its ranks, also after it has ended."""
    from monarch_hpc.launch.store import logs, status

    current = status.find_or_latest(args.handle)  # Logs matter most just after the end.
    for source, line in logs.lines(current, args.mesh, args.rank, args.follow):
        record = {"source": source.label, "rank": source.rank, "line": line}
        print(json.dumps(record) if args.json else f"[{source.label}] {line}", flush=args.follow)


def stop(args: argparse.Namespace) -> None:
    """End every proc on a server, and keep its nodes."""
    from monarch_hpc.launch.client import remote_exec

    remote_exec.command(args.handle, "stop_procs")


def bounce(args: argparse.Namespace) -> None:
    """Restart a server's daemons, and keep its nodes."""
    from monarch_hpc.launch.client import remote_exec

    remote_exec.command(args.handle, "bounce")
