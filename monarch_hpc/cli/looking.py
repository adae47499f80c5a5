"""Commands that look inside a running job: stacks, top, trace and debug."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import shutil
import sys
from pathlib import Path

from monarch_hpc.cli.servers import handle_argument
from monarch_hpc.errors import UsageError


def stacks_arguments(parser: argparse.ArgumentParser) -> None:
    handle_argument(parser)
    parser.add_argument("--saved", action="store_true", help="those kept at the last fault; the default after the end")
    parser.add_argument("--json", action="store_true", help="print JSON")


def stacks(args: argparse.Namespace) -> None:
    """Show where every proc is, with the odd ranks first."""
    from monarch_hpc.extension import inspection
    from monarch_hpc.observe import collecting, stacks

    current = collecting.find(args.handle, or_latest=True)
    if args.saved or current.over:
        job = collecting.saved(current)
    else:
        with contextlib.closing(collecting.ServerInspector(current)) as inspector:
            job = inspector.collect(inspection.STACKS)
    width = shutil.get_terminal_size().columns
    print(json.dumps(stacks.to_json(job), indent=2) if args.json else stacks.render(job, width))


def top_arguments(parser: argparse.ArgumentParser) -> None:
    handle_argument(parser)
    parser.add_argument("--once", action="store_true", help="print the table once; the default without a terminal")
    parser.add_argument("--interval", type=float, default=2, metavar="SECONDS", help="between updates; by default 2")
    parser.add_argument("--sort", choices=["cpu", "mem", "gpu", "queue", "calls", "age"], help="the highest first")
    parser.add_argument("--json", action="store_true", help="print the rows once, as JSON")


def top(args: argparse.Namespace) -> None:
    """Show a live table of procs and actors."""
    from monarch_hpc.observe import collecting, top

    if not 0.1 <= args.interval < math.inf:
        raise UsageError(f"--interval takes seconds from 0.1 up, not {args.interval:g}.")
    with contextlib.closing(collecting.ServerInspector(collecting.find(args.handle))) as inspector:
        samples = top.samples(inspector, args.interval, args.sort)
        if args.json:
            rows, silent = next(samples)
            print(json.dumps({"rows": [row._asdict() for row in rows], "silent_hosts": silent}, indent=2))
        else:
            top.show(samples, once=args.once or not sys.stdout.isatty())


def trace_arguments(parser: argparse.ArgumentParser) -> None:
    handle_argument(parser)
    parser.add_argument("-o", "--output", default="trace.json", metavar="FILE", help="by default trace.json")


def trace(args: argparse.Namespace) -> None:
    """Write the latest spans of all procs on one timeline, for Perfetto."""
    import msgspec

    from monarch_hpc.extension import inspection
    from monarch_hpc.launch.store import status
    from monarch_hpc.observe import collecting, trace

    with contextlib.closing(collecting.ServerInspector(collecting.find(args.handle))) as inspector:
        job = inspector.collect(inspection.SPANS)
    events = trace.events(job)
    try:
        Path(args.output).write_bytes(msgspec.json.encode({"traceEvents": events, "displayTimeUnit": "ms"}))
    except OSError as error:
        raise UsageError(f"Cannot write {args.output}: {error.strerror}. Give another file with -o.") from None
    if missing := job.silent + [f"{one.label} ({one.stats.trouble})" for one in job.procs() if one.stats.trouble]:
        status.say(f"no answer from {', '.join(missing)}.")
    count = sum(event["ph"] == "X" for event in events)
    status.say(f"wrote {count:,} spans to {args.output}. Open it at https://ui.perfetto.dev.")


def debug_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("handle", nargs="?", help="a handle, a job id or a name; by default your only debugger")
    parser.add_argument("--host", help="the machine that the script runs on")
    parser.add_argument("--port", type=int, help="its debugger's port")
    parser.add_argument("--attach", nargs=2, metavar=("NAME", "RANK"), help="begin at this actor's pdb")
    parser.add_argument("--token", action="store_true", help="print the token that a bare netcat is asked for")


def debug(args: argparse.Namespace) -> None:
    """Get a pdb prompt on actors that have hit a breakpoint."""
    from monarch_hpc.debugger import client

    found = client.locate(args.handle, args.host, args.port)
    if not args.token:
        client.converse(found, f"attach {' '.join(args.attach)}" if args.attach else "")
    elif found.token:
        print(found.token)
    else:
        raise UsageError("The store has no token for that debugger. It belongs to another user or another store.")
