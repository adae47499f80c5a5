"""From a server to its meshes."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Mapping

from monarch_hpc.actor import HostMesh
from monarch_hpc.components.jobspec import JobSpec
from monarch_hpc.components.meshes import DEFAULT_MESH, SPARES
from monarch_hpc.extension import process
from monarch_hpc.extension.allocation import attach_hosts, local_hosts, release_hosts
from monarch_hpc.extension.futures import wait
from monarch_hpc.keywords import aliases
from monarch_hpc.launch import slurm
from monarch_hpc.launch.client import outages, survivors
from monarch_hpc.launch.client.attachments import attachments
from monarch_hpc.launch.servers import direct, lifecycle
from monarch_hpc.launch.store import SCRIPT_ENDED, SERVER_VARIABLE, End, Server, StoreUnwritable, status

_SAME_SIGNAL = 5  # The seconds within which all daemons report one signal.


class JobState:
    """A job's meshes, each an attribute and an item. Where the user named none, any name means all the hosts."""

    # Monarch's services, which are always off.
    admin_url = dashboard_url = telemetry_url = query_engine = query_engine_client = None

    @aliases(meshes="hosts")
    def __init__(self, hosts: Mapping[str, HostMesh]) -> None:
        self._hosts = dict(hosts)

    def __getitem__(self, name: str) -> HostMesh:
        if name in self._hosts:
            return self._hosts[name]
        if set(self._hosts) - {SPARES} == {DEFAULT_MESH}:
            return self._hosts[DEFAULT_MESH]
        raise KeyError(f"The job has no mesh {name!r}. It has: {', '.join(self._hosts)}.")

    def __getattr__(self, name: str) -> HostMesh:
        if name.startswith("_") and name not in vars(self).get("_hosts", ()):
            raise AttributeError(name)
        try:
            return self[name]
        except KeyError as error:
            raise AttributeError(*error.args) from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._hosts)

    def __repr__(self) -> str:
        return f"JobState({', '.join(f'{name}={mesh!r}' for name, mesh in self._hosts.items())})"


def _mention_idle_gpus(current: status.Status) -> None:
    hosts = current.hosts.hosts if current.hosts else []
    if current.job and len(hosts) > 1 and any(host.gpus for host in hosts):
        with contextlib.suppress(slurm.SlurmError):
            for counts in slurm.gpus_of_nodes(current.job.id):
                if len(counts) > 1:
                    status.say(
                        f"the job's nodes have {min(counts)} to {max(counts)} GPUs, so each host uses {min(counts)} "
                        "and the rest are idle. Ask SLURM for --gpus-per-node."
                    )


def _on_notice(kind: str, name: str) -> None:
    """SLURM sends the signal of `--signal` only to steps. A script that is in none gets it if it has a handler."""
    if kind != "signal":
        return
    number, now = signal.Signals[f"SIG{name}"], time.monotonic()
    if attachments.on_signal:
        return attachments.on_signal(number)
    attachments.signals.put(name)
    if name.startswith("USR") and callable(signal.getsignal(number)) and not slurm.is_in_step():
        with attachments.lock:
            if now > attachments.passed_on.get(name, 0):
                attachments.passed_on[name] = now + _SAME_SIGNAL
                os.kill(os.getpid(), number)


def attach(current: status.Status, timeout: float | None = None, all_must_answer: bool = True) -> JobState:
    """Wait until the server is ready and, by default, every daemon has answered."""
    deadline = None if timeout is None else time.monotonic() + timeout
    current = status.wait_until_ready(current, timeout)
    outages.guard(current)
    meshes = {
        name: attach_hosts(
            [host.url for host in hosts],
            current.server.key_file,
            hostnames=[host.hostname for host in hosts],
            on_notice=_on_notice,
        )
        for name, hosts in survivors.deal(current).items()
    }
    attachments.meshes.setdefault(current.server.handle, []).extend(meshes.values())
    _mention_idle_gpus(current)
    for mesh in meshes.values() if all_must_answer else ():
        wait(mesh.initialized, None if deadline is None else max(0.0, deadline - time.monotonic()))
    attachments.latest = current.server
    return JobState(meshes)


def release(server: Server) -> None:
    """End this controller's procs on a server that is about to end, so that its end is no fault."""
    release_meshes(server.handle)


def release_meshes(handle: str) -> None:
    for released in [release_hosts(mesh) for mesh in attachments.meshes.pop(handle, [])]:
        with contextlib.suppress(RuntimeError, TimeoutError):
            wait(released, 30)


def _start_on_held_nodes() -> Server:
    name = os.path.basename(sys.argv[0]) or "python"
    server = direct.start_held(JobSpec(name, leased=True))
    stack = contextlib.ExitStack()
    stack.enter_context(lifecycle.owned(server))
    owner = os.getpid()

    @atexit.register
    def finish() -> None:
        if os.getpid() == owner:
            process.stop_all()  # Actors clean up while their hosts are still there.
            raised = hasattr(sys, "last_value")  # No exit hook can see the status that sys.exit gave.
            server.last_run().end(End("FAILED", "the script raised") if raised else SCRIPT_ENDED)
            stack.close()

    return server


def register_here(name: str = "") -> Server | None:
    """List a controller that uses this machine alone, and keep its output, if the store can be written."""
    direct.mention_login_node()
    try:
        attachments.own = direct.register_script(name)
        os.environ.setdefault("MONARCH_LOG_DIR", str(attachments.own.logs))
    except StoreUnwritable as error:
        status.say(f"this script's output is not kept. {error}")
    return attachments.own


def _own_server() -> Server | None:
    """Return the server of a script that was given none. There is none only if the store cannot be written."""
    with attachments.lock:
        if attachments.own is None and direct.held_nodes():
            attachments.own = _start_on_held_nodes()
        elif attachments.own is None:
            register_here()
        return attachments.own


def connect(server: str | int | None = None, *, timeout: float | None = None) -> JobState:
    """Wait for a job's hosts, and return its meshes.

    Args:
        server: A handle, a job id or a server's name. The default is the server that `monarch run` gave this
            script; else the nodes of the `salloc` or `sbatch` around it; else this machine.
        timeout: The seconds to wait, the queue included. By default there is no limit.
    """
    if server is None and not (server := os.environ.get(SERVER_VARIABLE)):
        own = _own_server()
        if own is None or own.job_id is None:
            return JobState({DEFAULT_MESH: local_hosts()})
        server = own.handle
    process.start()  # This controller's own daemon starts during the wait.
    current = status.find(server)
    try:
        return attach(current, timeout)
    except status.ServerEnded as error:
        never_ready = server == os.environ.get(SERVER_VARIABLE) and not current.server.last_run().has("hosts")
        if never_ready and threading.current_thread() is threading.main_thread():  # No line of the script is to blame.
            raise SystemExit(f"monarch: {error}") from None
        raise
