"""Commands for a live server's hosts."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from monarch_hpc.actor import Actor, HostMesh, ProcMesh, concurrent_endpoint, current_rank, endpoint, returns_future
from monarch_hpc.errors import UsageError
from monarch_hpc.extension.allocation import are_lost, command_hosts
from monarch_hpc.extension.futures import wait
from monarch_hpc.extension.process import folder, synced_path
from monarch_hpc.keywords import aliases
from monarch_hpc.launch import processes
from monarch_hpc.launch.client import connect, piping
from monarch_hpc.launch.store import status


class ExecOrder(NamedTuple):
    cmd: Sequence[str]
    env: Mapping[str, str] | None = None
    workdir: str | None = None
    output_dir: str | None = None
    stdin: int | None = None  # A descriptor of the caller's, all of whose bytes each copy of the command reads.
    script: bytes | None = None  # For bash, to which `cmd` is then the arguments.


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


def _words(order: ExecOrder) -> list[str]:
    """Return the command as this proc's host runs it."""
    if order.script is not None:
        with tempfile.NamedTemporaryFile(suffix=".sh", dir=folder(), delete=False) as file:  # It goes with the daemon.
            file.write(order.script)
        return ["bash", file.name, *order.cmd]
    first = os.fspath(order.cmd[0])
    program = os.path.join(order.workdir or "", first) if os.sep in first else first
    is_for_python = first == "-m" or (first.endswith(".py") and not shutil.which(program))
    return [sys.executable, *order.cmd] if is_for_python else [*order.cmd]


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
    async def run(self, order: ExecOrder, sink: piping.OutputPort | None) -> ExecResult:
        where, point = socket.gethostname(), current_rank()
        place = {f"MONARCH_RANK_{dim}": str(at) for dim, at in point.items()}
        place |= {f"MONARCH_SIZE_{dim}": str(size) for dim, size in point.extent.items()}
        place |= {"PYTHONUNBUFFERED": "1"} if sink else {}  # Or a Python would hold its lines back from a pipe.
        outputs = piping.Outputs(sink, point.rank)
        try:
            with self._stdin:
                process = await asyncio.create_subprocess_exec(
                    *_words(order),
                    env={**_with_workspace(), **place, **(order.env or {})},
                    cwd=order.workdir and os.path.expanduser(order.workdir),
                    stdin=subprocess.DEVNULL if order.stdin is None else self._stdin,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                )
        except OSError as error:
            outputs.take(1, f"Cannot run {order.cmd[0] if order.script is None else 'bash'}: {error}\n".encode())
            return ExecResult(where, 127, *outputs.close())
        await asyncio.gather(outputs.drain(0, process.stdout), outputs.drain(1, process.stderr))
        code, (stdout, stderr) = await process.wait(), outputs.close()
        if self._writer.transport.get_write_buffer_size():  # A child that it left behind may hold the pipe unread.
            self._writer.transport.abort()
        self._writer.close()
        exit_status = code if code >= 0 else 128 - code
        if order.output_dir is None:
            return ExecResult(where, exit_status, stdout, stderr)
        kept = Path(order.output_dir, f"rank_{point.rank}")
        kept.mkdir(parents=True, exist_ok=True)
        (kept / "stdout.txt").write_text(stdout)
        (kept / "stderr.txt").write_text(stderr)
        return ExecResult(where, exit_status, "", "")


async def _feed(shells: Sequence[_Shell], stdin: int | None) -> None:
    """Copy `stdin` to the commands, at the pace of the slowest, until none of them reads any more."""
    while shells and stdin is not None:
        chunk = await piping.read(stdin)
        answers = [shell.write.call(chunk) for shell in shells]
        shells = [shell for shell, answer in zip(shells, answers, strict=True) if any((await answer).values())]


async def _run_all(shells: Mapping[str, _Shell], order: ExecOrder, screen: piping.Printer | None) -> list[ExecResult]:
    calls = [shell.run.call(order, screen.sink(name) if screen else None) for name, shell in shells.items()]
    waits: list[Awaitable[Any]] = [*calls, *([screen.print_all(sum(map(len, shells.values())))] if screen else [])]
    answers = await asyncio.gather(*waits)
    return [outcome for answer in answers[: len(calls)] for outcome in answer.values()]


@returns_future
async def run_on(
    meshes: Mapping[str, HostMesh],
    order: ExecOrder,
    per_host: Mapping[str, int] | None = None,
    choose: Callable[[ProcMesh], ProcMesh] = lambda procs: procs,
    streams: bool = False,
) -> list[ExecResult]:
    """With `streams`, the output is printed as it comes, and is not in the results."""
    async with contextlib.AsyncExitStack() as stack:
        shells = {}
        for name, hosts in meshes.items():
            procs = hosts.spawn_procs(per_host=dict(per_host) if per_host else None, name="exec")
            stack.push_async_callback(procs.stop)
            shells[name] = choose(procs).spawn("exec", _Shell)
        screen = piping.Printer(with_tags=sum(map(len, meshes.values())) > 1) if streams else None
        for opened in [shell.open_input.call() for shell in shells.values()]:
            await opened
        running = asyncio.create_task(_run_all(shells, order, screen))
        feeding = asyncio.create_task(_feed(list(shells.values()), order.stdin))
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


@aliases(hosts="host_mesh")
@returns_future
async def exec_command(
    host_mesh: HostMesh,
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

    return show(await run_on({"": host_mesh}, ExecOrder(cmd, env, workdir, output_dir), per_host, choose))


def attach_now(current: status.Status) -> connect.JobState:
    """Attach to a server that is running now."""
    if current.state == "PENDING":
        raise UsageError(
            f"{current.server.handle} is not ready ({current.reason}). `monarch info --wait` waits for it."
        )
    return connect.attach(current)


def meshes_of(current: status.Status) -> list[HostMesh]:
    return list(attach_now(current)._hosts.values())


def command(handle: str | None, verb: Literal["stop_procs", "bounce"]) -> None:
    meshes = meshes_of(status.find(handle))
    for done in [command_hosts(mesh, verb) for mesh in meshes]:
        wait(done)
    if verb == "bounce":  # A daemon answers before it ends, so the next attach could still reach the old one.
        processes.wait_for(lambda: all(map(are_lost, meshes)), 30)
