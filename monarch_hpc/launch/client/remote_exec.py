"""Commands for a live server's hosts."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from monarch_hpc.actor import Actor, HostMesh, ProcMesh, concurrent_endpoint, current_rank, endpoint, returns_future
from monarch_hpc.errors import UsageError
from monarch_hpc.extension.allocation import are_lost, command_hosts
from monarch_hpc.extension.futures import wait
from monarch_hpc.extension.process import synced_path
from monarch_hpc.launch import processes
from monarch_hpc.launch.client import connect, piping
from monarch_hpc.launch.store import status


class ExecOrder(NamedTuple):
    cmd: Sequence[str]
    env: Mapping[str, str] | None = None
    workdir: str | None = None
    output_dir: str | None = None
    stdin: int | None = None  # A descriptor of the caller's, all of whose bytes each copy of the command reads.


class ExecResult(NamedTuple):
    where: str
    status: int
    stdout: str
    stderr: str


def _with_workspace() -> dict[str, str]:
    """Return this proc's environment, in which a Python imports from the workspace as the proc does."""
    if not (folders := synced_path()):
        return dict(os.environ)
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))}


class _Shell(Actor):
    @endpoint
    async def open_input(self) -> None:
        self._stdin, self._writer = await piping.pipe()

    @concurrent_endpoint
    async def write(self, chunk: bytes) -> bool:
        """Pass on a chunk of input, or its end if it is empty, and say whether the command may read more."""
        if chunk and not self._writer.is_closing():
            self._writer.write(chunk)
            with contextlib.suppress(ConnectionError):
                await self._writer.drain()
        else:
            self._writer.close()
        return not self._writer.is_closing()

    @concurrent_endpoint
    async def run(self, order: ExecOrder) -> ExecResult:
        where = socket.gethostname()
        try:
            with self._stdin:
                process = await asyncio.create_subprocess_exec(
                    *order.cmd,
                    env={**_with_workspace(), **(order.env or {})},
                    cwd=order.workdir,
                    stdin=subprocess.DEVNULL if order.stdin is None else self._stdin,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                )
        except OSError as error:
            return ExecResult(where, 127, "", f"Cannot run {order.cmd[0]}: {error}\n")
        stdout, stderr = (data.decode(errors="replace") for data in await process.communicate())
        if self._writer.transport.get_write_buffer_size():  # A child that it left behind may hold the pipe unread.
            self._writer.transport.abort()
        self._writer.close()
        exit_status = code if (code := await process.wait()) >= 0 else 128 - code
        if order.output_dir is None:
            return ExecResult(where, exit_status, stdout, stderr)
        folder = Path(order.output_dir, f"rank_{current_rank().rank}")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "stdout.txt").write_text(stdout)
        (folder / "stderr.txt").write_text(stderr)
        return ExecResult(where, exit_status, "", "")


async def _feed(shells: Sequence[_Shell], stdin: int | None) -> None:
    """Copy `stdin` to the commands, at the pace of the slowest, until none of them reads any more."""
    while shells and stdin is not None:
        chunk = await piping.read(stdin)
        answers = [shell.write.call(chunk) for shell in shells]
        shells = [shell for shell, answer in zip(shells, answers, strict=True) if any((await answer).values())]


async def _run_all(shells: Sequence[_Shell], order: ExecOrder) -> list[ExecResult]:
    answers = await asyncio.gather(*(shell.run.call(order) for shell in shells))
    return [outcome for answer in answers for outcome in answer.values()]


@returns_future
async def run_on(
    meshes: Sequence[HostMesh],
    order: ExecOrder,
    per_host: Mapping[str, int] | None = None,
    choose: Callable[[ProcMesh], ProcMesh] = lambda procs: procs,
) -> list[ExecResult]:
    async with contextlib.AsyncExitStack() as stack:
        shells = []
        for hosts in meshes:
            procs = hosts.spawn_procs(per_host=dict(per_host) if per_host else None, name="exec")
            stack.push_async_callback(procs.stop)
            shells.append(choose(procs).spawn("exec", _Shell))
        for opened in [shell.open_input.call() for shell in shells]:
            await opened
        running = asyncio.create_task(_run_all(shells, order))
        feeding = asyncio.create_task(_feed(shells, order.stdin))
        stack.callback(running.cancel)
        stack.callback(feeding.cancel)
        await asyncio.wait([running, feeding], return_when=asyncio.FIRST_COMPLETED)
        if feeding.done():
            feeding.result()
        return await running


def show(outcomes: Iterable[ExecResult]) -> int:
    """Print each distinct outcome once, under the hosts that gave it, and return the highest status."""
    groups: dict[ExecResult, list[str]] = {}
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

    return show(await run_on([hosts], ExecOrder(cmd, env, workdir, output_dir), per_host, choose))


def meshes_of(current: status.Status, only: str | None = None) -> list[HostMesh]:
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


def command(handle: str | None, verb: Literal["stop_procs", "bounce"]) -> None:
    meshes = meshes_of(status.find(handle))
    for done in [command_hosts(mesh, verb) for mesh in meshes]:
        wait(done)
    if verb == "bounce":  # A daemon answers before it ends, so the next attach could still reach the old one.
        processes.wait_for(lambda: all(map(are_lost, meshes)), 30)
