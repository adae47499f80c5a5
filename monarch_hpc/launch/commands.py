"""Servers from Python: what `monarch create`, `info`, `kill`, `stop` and `bounce` do."""

from __future__ import annotations

import asyncio
import getpass
import os
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

from torchx.specs import AppDef, AppDryRunInfo

from monarch_hpc.components import options
from monarch_hpc.errors import UsageError
from monarch_hpc.launch.client.attachments import attachments
from monarch_hpc.launch.scheduler import scheduler_for
from monarch_hpc.launch.servers import copies, lifecycle
from monarch_hpc.launch.store import SLURM, Server, status
from monarch_hpc.launch.store.specs import ServerSpec, server_spec
from monarch_hpc.runtime.base import keys
from monarch_hpc.workspace import Workspace
from monarch_hpc.workspace.staging import Staging

CHECK_INTERVAL = timedelta(seconds=5)


@dataclass
class Config:
    """How to start a server. `scheduler_args` has the keys of `-cfg`."""

    scheduler: str = SLURM
    scheduler_args: dict[str, Any] = field(default_factory=dict)
    workspace: Workspace | str | None = field(default_factory=Workspace.null)
    dryrun: bool = False
    appdef: AppDef = field(default_factory=lambda: AppDef(name=""))

    def __post_init__(self) -> None:
        self.workspace = Workspace.of(self.workspace)


def create(config: Config, name: str | None = None) -> str | AppDryRunInfo:
    """Submit `config.appdef` and return the server's handle; on a dry run, the printable request."""
    scheduler = scheduler_for(config.scheduler)
    copy = keys.home() / "workspaces" / os.urandom(6).hex()
    with copies.deleted_if_refused(copy):
        staging = Staging(Workspace.of(config.workspace), copy)
        roles = [replace(role, env=staging.env_for(role.env)) for role in config.appdef.roles]
        app = replace(config.appdef, name=f"monarch-{getpass.getuser()}" if name is None else name, roles=roles)
        request = scheduler.submit_dryrun(app, options.clean(config.scheduler_args))
        if config.dryrun:
            return request
        return copies.start_server(copy, lambda: Server.at(scheduler.backend, scheduler.schedule(request))).handle


def info(server_handle: str) -> ServerSpec | None:
    try:
        return server_spec(status.find(server_handle))
    except status.UnknownServer:
        return None


def kill(server_handle: str) -> None:
    """End the server and release its nodes. That is no fault for this controller."""
    current = status.find(server_handle)
    if attachments.has(current.server):
        from monarch_hpc.launch.client import connect

        connect.release(current.server)
    lifecycle.kill_unless_over(current)


def stop(server_handle: str) -> None:
    """End every proc on the server, and keep its nodes."""
    from monarch_hpc.launch.client import remote_exec

    remote_exec.command(server_handle, "stop_procs")


def bounce(server_handle: str) -> None:
    """Restart the server's daemons, and keep its nodes."""
    from monarch_hpc.launch.client import remote_exec

    remote_exec.command(server_handle, "bounce")


async def server_ready(server_handle: str, check_interval: timedelta = CHECK_INTERVAL) -> ServerSpec | None:
    """Wait while the server is pending, then return as `info` does.

    Args:
        check_interval: The first pause between queries of the scheduler; later ones grow. Readiness shows at once.
    """
    try:
        current = await asyncio.to_thread(status.find, server_handle)
    except status.UnknownServer:
        return None
    updates = status.watch(current, max(0.5, check_interval.total_seconds()))
    while current.state == "PENDING":
        current = await asyncio.to_thread(next, updates)
    return server_spec(current)


async def get_or_create(
    name: str, config: Config, check_interval: timedelta = CHECK_INTERVAL, force_restart: bool = False
) -> ServerSpec:
    """Return the live server of this name or id, ready for use, and start one if there is none."""
    if config.dryrun:
        raise UsageError("get_or_create needs a real server. For a dry run, call create().")
    scheduler = status.scheduler_named(config.scheduler)
    live = [one for one in await asyncio.to_thread(status.everything) if one.server.scheduler == scheduler]
    handle = next((one.server.handle for one in reversed(live) if name in (one.record.name, one.server.id)), None)
    if handle and force_restart:
        await asyncio.to_thread(kill, handle)
    if not handle or force_restart:
        handle = str(await asyncio.to_thread(create, config, name))
    server = await server_ready(handle, check_interval)
    if not server or not server.is_running:
        raise RuntimeError(f"The server {name!r} did not start. {status.find(handle).explain()}")
    return server
