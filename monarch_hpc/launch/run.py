"""`monarch run`: start or find a server, and run a script as its controller."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import tokenize
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from monarch_hpc.components import options
from monarch_hpc.components.meshes import DEFAULT_MESH, SPARES, MeshRequest, needs_of, parse_meshes
from monarch_hpc.errors import UsageError
from monarch_hpc.launch import processes
from monarch_hpc.launch.plan import Plan
from monarch_hpc.launch.servers import copies, direct, lifecycle, snapshot
from monarch_hpc.launch.store import SERVER_VARIABLE, SLURM, End, Server, logs, status
from monarch_hpc.runtime.base import exits

if TYPE_CHECKING:
    from torchx.specs import AppDryRunInfo


@dataclass
class Request:
    """The hosts that a user asks for."""

    name: str
    scheduler: str | None = None  # None: the nodes already held, or else this machine.
    meshes: list[MeshRequest] = field(default_factory=list)
    spares: int = 0
    cfg: dict[str, Any] = field(default_factory=dict)
    port: int = 0
    env: dict[str, str] = field(default_factory=dict)

    def all_meshes(self) -> list[MeshRequest]:
        meshes = self.meshes or [MeshRequest(DEFAULT_MESH, 1)]
        return with_spares(meshes, self.spares)


def with_spares(meshes: list[MeshRequest], spares: int) -> list[MeshRequest]:
    return parse_meshes(map(str, [*meshes, MeshRequest(SPARES, spares, meshes[0].host_type)] if spares else meshes))


def check_script(script: str) -> Path:
    """Find a wrong path or a syntax error now, and not after the wait in the queue."""
    path = Path(script)
    try:
        with tokenize.open(path) as file:
            compile(file.read(), script, "exec", dont_inherit=True)
    except OSError as error:
        raise UsageError(f"Cannot read the script {script}: {error.strerror}.") from None
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"The script {script} is not valid Python: {error}.") from None
    return path


def describe(request: Request, **controller: Any) -> AppDryRunInfo:
    """Return what the scheduler would submit. Its text is what a dry run prints."""
    from monarch_hpc.components import host_mesh
    from monarch_hpc.launch import scheduler  # TorchX is slow to import, and a local run does without it.

    app = host_mesh(meshes=[str(mesh) for mesh in request.all_meshes()], env=request.env, port=request.port)
    app.name, app.metadata[scheduler.CONTROLLER] = request.name, json.dumps(controller)
    return scheduler.scheduler_for(request.scheduler or "local").submit_dryrun(app, options.clean(request.cfg))


def start(request: Request, **controller: Any) -> Server:
    """Start a server.

    Args:
        controller: The fields of a `Plan` that say who drives the server.
    """
    if request.scheduler == SLURM:
        from monarch_hpc.launch.scheduler import SlurmScheduler

        return Server.at(SLURM, SlurmScheduler().schedule(describe(request, **controller)))
    held = request.scheduler is None and direct.held_nodes()
    if request.scheduler is None and not held:
        direct.mention_login_node()
    meshes = (
        with_spares(direct.deal_held(request.meshes, request.spares), request.spares) if held else request.all_meshes()
    )
    for mesh in meshes:
        needs_of(mesh.host_type)  # The type means nothing here, but a mistake in it should show before the cluster.
    chosen_options = options.resolve(request.cfg) if held else options.without_defaults(request.cfg)
    env = {mesh.name: request.env for mesh in meshes}
    plan = Plan(request.name, meshes, sys.executable, chosen_options, request.port, env=env, **controller)
    return direct.start_held(plan) if held else direct.start_local(plan)


def _raise_exit(number: int, frame: object) -> NoReturn:
    raise exits.abrupt(SystemExit(128 + number))


def start_owned(request: Request, stack: contextlib.ExitStack) -> status.Status:
    """Start a server that ends with `stack`, however this process ends."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _raise_exit)
    with processes.interrupts_deferred():
        server = start(request, leased=True)
        stack.enter_context(lifecycle.owned(server))
    return status.find(server.handle)


def run_owned(request: Request, command: Sequence[str]) -> int:
    """Run the script here on a server of its own, and return its status."""
    with contextlib.ExitStack() as stack:
        # The script does its imports while the daemons do theirs.
        server = status.wait_until_ready(start_owned(request, stack), or_starting=True).server
        with snapshot.beside_batch_jobs(command[0]):
            result = processes.run_script([sys.executable, *command], {**os.environ, SERVER_VARIABLE: server.handle})
        server.last_run().end(End.of_script(result))
    return result


def run_attached(handle: str, command: Sequence[str]) -> NoReturn:
    """Become the script, on a server that outlives it."""
    server = status.wait_until_ready(status.find(handle)).server
    os.execve(sys.executable, [sys.executable, *command], {**os.environ, SERVER_VARIABLE: server.handle})


@contextlib.contextmanager
def _copied(command: Sequence[str]) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Copy the project as it is now. Yields the copy's folder, and the fields of a `Plan` that run the script."""
    path = check_script(command[0])
    script, *arguments = str(path.parent.resolve() / path.name), *command[1:]
    archive = snapshot.take(script, arguments)
    with copies.deleted_if_refused(archive.parent):
        yield archive.parent, {"script": [script, *arguments], "snapshot": str(archive)}


def describe_batch(request: Request, command: Sequence[str]) -> AppDryRunInfo:
    with _copied(command) as (_, controller):
        return describe(request, **controller)


def submit_batch(request: Request, command: Sequence[str]) -> Server:
    """Start a server that runs the script itself."""
    with _copied(command) as (copy, controller):
        return copies.start_server(copy, lambda: start(request, **controller), snapshot.forget_old_writes)


def follow_batch(server: Server) -> int:
    """Print a batch job's output until it ends, through any requeues, and return its script's status."""
    current, tail, progress = status.find(server.handle), logs.Tail(), status.Progress()
    try:
        for current in status.watch(current):  # noqa: B020
            progress.show(current)
            for line in tail.read(Path(current.record.log), to_end=current.over):
                print(line, flush=True)
            if current.over:
                break
    except KeyboardInterrupt:
        if server.last_run().has("hosts"):
            status.say(f"{server.handle} keeps running. `monarch kill {server.handle}` ends it.")
        else:
            lifecycle.kill(server)
        raise
    lifecycle.wait_for_job(server, lambda job: job.state != "RUNNING", 20)  # Its daemons are still stopping.
    if current.state != "SUCCEEDED":
        status.say(current.explain(quote_log=False))
    return current.exit_code or int(current.state != "SUCCEEDED")
