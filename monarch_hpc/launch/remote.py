"""Commands for a live server's hosts."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from monarch_hpc.actor import Actor, HostMesh, ProcMesh, current_rank, endpoint, returns_future
from monarch_hpc.actor.host_mesh import command_hosts
from monarch_hpc.errors import UsageError
from monarch_hpc.launch import connect
from monarch_hpc.launch.status import Status
from monarch_hpc.runtime import system
from monarch_hpc.runtime.calls.node import NODE


class Order(NamedTuple):
    cmd: Sequence[str]
    env: Mapping[str, str] | None = None
    workdir: str | None = None
    output_dir: str | None = None


class Outcome(NamedTuple):
    where: str
    status: int
    stdout: str
    stderr: str


def _with_workspace() -> dict[str, str]:
    """Return this proc's environment, in which a Python imports from the workspace as the proc does."""
    if not (folders := system.synced_path(NODE._folder)):
        return dict(os.environ)
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))}


class _Shell(Actor):
    @endpoint
    def run(self, order: Order) -> Outcome:
        cmd, env, workdir, output_dir = order
        where = socket.gethostname()
        try:
            done = subprocess.run(
                cmd,
                env={**_with_workspace(), **(env or {})},
                cwd=workdir,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
            )
        except OSError as error:
            return Outcome(where, 127, "", f"Cannot run {cmd[0]}: {error}\n")
        status = done.returncode if done.returncode >= 0 else 128 - done.returncode
        if output_dir is None:
            return Outcome(where, status, done.stdout, done.stderr)
        folder = Path(output_dir, f"rank_{current_rank().rank}")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "stdout.txt").write_text(done.stdout)
        (folder / "stderr.txt").write_text(done.stderr)
        return Outcome(where, status, "", "")


@returns_future
async def run_on(
    hosts: HostMesh,
    order: Order,
    per_host: Mapping[str, int] | None = None,
    choose: Callable[[ProcMesh], ProcMesh] = lambda procs: procs,
) -> list[Outcome]:
    procs = hosts.spawn_procs(per_host=dict(per_host) if per_host else None, name="exec")
    try:
        return (await choose(procs).spawn("exec", _Shell).run.call(order)).values()
    finally:
        await procs.stop()


def show(outcomes: Iterable[Outcome]) -> int:
    """Print each distinct outcome once, under the hosts that gave it, and return the highest status."""
    groups: dict[Outcome, list[str]] = {}
    for outcome in outcomes:
        groups.setdefault(outcome._replace(where=""), []).append(outcome.where)
    for outcome, places in groups.items():
        names = list(dict.fromkeys(places))
        title = ", ".join(names[:8]) + (", ..." if len(names) > 8 else "")
        title += f" (x{len(places)})" if len(places) > 1 else ""
        if outcome.status or outcome.stdout or outcome.stderr:
            print(f"== {title}{f': exit status {outcome.status}' if outcome.status else ''} ==", flush=True)
        for text, stream in ((outcome.stdout, sys.stdout), (outcome.stderr, sys.stderr)):
            if text:
                print(text.removesuffix("\n"), file=stream, flush=True)
    return max(outcome.status for outcome in groups)


@returns_future
async def exec_command(
    hosts: HostMesh,
    cmd: Sequence[str],
    env: Mapping[str, str] | None = None,
    workdir: str | None = None,
    output_dir: str | None = None,
    rank: int | None = None,
    point: Mapping[str, int] | None = None,
    per_host: Mapping[str, int] | None = None,
) -> int:
    """Run `cmd` on the hosts and print its output. The future gives the highest exit status.

    Args:
        output_dir: Write `rank_N/stdout.txt` and `stderr.txt` there instead of printing.
        rank: Run on this rank alone; or give its coordinates as `point`.
        per_host: Run several copies on each host, as in `spawn_procs`.
    """
    if isinstance(cmd, str) or not cmd:
        raise UsageError(f"A command is a list of words, such as ['ls', '-l'], not {cmd!r}.")
    if rank is not None and point is not None:
        raise UsageError("Give a rank or a point, not both.")

    def choose(procs: ProcMesh) -> ProcMesh:
        return procs.slice(**(point or {})) if rank is None else procs.flatten("rank").slice(rank=rank)

    return show(await run_on(hosts, Order(cmd, env, workdir, output_dir), per_host, choose))


def meshes_of(current: Status, only: str | None = None) -> list[HostMesh]:
    """Attach to a server that is running now."""
    if current.state == "PENDING":
        raise UsageError(
            f"{current.server.handle} is not ready ({current.reason}). `monarch info --wait` waits for it."
        )
    state = connect.attach(current)
    try:
        return [state[name] for name in ([only] if only else state)]
    except KeyError as error:
        raise UsageError(*error.args) from None


def command(current: Status, verb: Literal["stop_procs", "bounce"]) -> None:
    for done in [command_hosts(mesh, verb) for mesh in meshes_of(current)]:
        connect.wait(done, None)
