"""How procs are started."""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import monarch_hpc
from monarch_hpc import config
from monarch_hpc.actor.procs import gpus
from monarch_hpc.runtime.base import inheritance, system
from monarch_hpc.runtime.execution.wiring import runtime
from monarch_hpc.runtime.messaging import codec
from monarch_hpc.runtime.messaging.messenger import timeouts
from monarch_hpc.runtime.pickling import main_module
from monarch_hpc.runtime.pickling.pickler import NEW
from monarch_hpc.runtime.protocol import wire
from monarch_hpc.shape import Extent, Point

_BIND_KEYS = ("cpus", "physcpubind", "cpunodebind")


@dataclass
class BootstrapCommand:
    """The command that starts a proc. It must end by running `default_bootstrap_cmd()`, with descriptors left open.

    `env` is laid over the host's environment, or stands alone without `inherit_env`. `None` unsets a variable.
    """

    program: str
    arg0: str | None = None
    args: list[str] = field(default_factory=list)
    env: dict[str, str | None] = field(default_factory=dict)
    inherit_env: bool = True

    def with_env(self, env: Mapping[str, str | None]) -> BootstrapCommand:
        return replace(self, args=list(self.args), env={**self.env, **env})


def default_bootstrap_cmd() -> BootstrapCommand:
    return BootstrapCommand(sys.executable, None, list(system.FORK_SERVER_ARGS))


Commands = BootstrapCommand | Callable[[Point], BootstrapCommand] | None


class Wishes(NamedTuple):
    """What `spawn_procs` is asked for."""

    bootstrap: Callable[[], Any] | None = None
    name: str | None = None
    proc_bind: list[dict[str, str]] | None = None
    bootstrap_command: Commands = None
    python: str | None = None


def _encoded(command: BootstrapCommand, python: str | None) -> wire.ProcCommand:
    if not isinstance(command, BootstrapCommand):
        raise TypeError(f"bootstrap_command takes a BootstrapCommand, or a function that returns one, not {command!r}.")
    for name, value in command.env.items():
        if not isinstance(name, str) or not isinstance(value, str | None):
            raise TypeError(f"Environment variables are strings, but {name!r} is {value!r}.")
    program, args = os.fspath(command.program), [os.fspath(arg) for arg in command.args]
    if (program, command.arg0, args) != (sys.executable, None, system.FORK_SERVER_ARGS):
        return wire.ProcCommand(program, command.arg0, args, command.env, command.inherit_env)
    if python:
        env = {**command.env, system.PYTHON_VARIABLE: python}
        return wire.ProcCommand(python, None, args, env, command.inherit_env)
    return wire.ProcCommand("", None, [], command.env, command.inherit_env)


def describe_spawn(group: wire.Group, extent: Extent, wishes: Wishes) -> wire.Spawn:
    """Return the request for a group's procs, which get this process's script, directory and settings."""
    messenger, settings = runtime().messenger, config.read_variables()
    bootstrap, name, proc_bind, commands, python = wishes
    if proc_bind is not None and len(proc_bind) != group.per_host:
        raise ValueError(f"proc_bind length ({len(proc_bind)}) must equal procs_per_host ({group.per_host})")
    if unknown := [key for binding in proc_bind or () for key in binding if key not in _BIND_KEYS]:
        raise ValueError(f"proc_bind does not know {unknown[0]!r}. It takes {', '.join(_BIND_KEYS)}.")
    if bootstrap is not None and not callable(bootstrap):
        raise TypeError(f"bootstrap is a function of no arguments, not {bootstrap!r}.")
    if callable(commands):
        by_rank = {rank: _encoded(commands(Point(rank, extent)), python) for rank in range(extent.nelements)}
    else:
        by_rank = {-1: _encoded(commands or default_bootstrap_cmd(), python)}
    # A bootstrap may set variables that torch reads only when it is imported.
    with_torch = config.current["preload_torch"] and not (bootstrap or proc_bind)
    loaded = [module for module in ("asyncio", *["torch"] * with_torch) if module in sys.modules]
    loaded += ["monarch"] * (sys.modules.get("monarch") is monarch_hpc)
    is_here = set(group.hosts) == {messenger.host}
    return wire.Spawn(
        group=group,
        name=name or "procs",
        owner=messenger.address,
        controller=messenger.controller,
        python=system.VERSIONS,
        cwd=os.getcwdb(),
        path=inheritance.import_path(),
        env=dict(os.environb) if is_here else None,
        shell={} if is_here else inheritance.shell_variables(),
        env_changes=inheritance.environment_changes(set(group.hostnames) == {socket.gethostname()}),
        script=main_module.describe(),
        torch=inheritance.torch_settings(),
        commands=by_rank,
        bind=[{key: str(value) for key, value in binding.items()} for binding in proc_bind or ()],
        gpus=gpus.places(extent, group.per_host),
        preload=loaded,
        bootstrap=codec.dumps_in_band(bootstrap, NEW, lambda: {"bootstrap": bootstrap}) if bootstrap else b"",
        settings=settings,
        timeouts=timeouts("host_spawn_ready_timeout"),
    )
