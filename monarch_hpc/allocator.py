"""Allocators, the older way to get procs: thin layers over host meshes."""

from __future__ import annotations

import abc
import argparse
import asyncio
import inspect
import math
import os
import sys
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

from monarch_hpc import config
from monarch_hpc.actor import BootstrapCommand, ChannelTransport, Future, ProcMesh, default_bootstrap_cmd
from monarch_hpc.errors import UsageError
from monarch_hpc.extension import allocation, network
from monarch_hpc.extension.allocation import Commands, Host, Procs, Siblings, Wishes
from monarch_hpc.extension.futures import Background, finished, then, wait
from monarch_hpc.extension.system import PYTHON_VARIABLE
from monarch_hpc.shape import Extent, Shape

__all__ = [
    "ALLOC_LABEL_PROC_MESH_NAME",
    "AllocConstraints",
    "AllocHandle",
    "AllocSpec",
    "ChannelAddr",
    "ChannelTransport",
    "LocalAllocator",
    "ProcessAllocator",
    "RemoteAllocInitializer",
    "RemoteAllocator",
    "StaticRemoteAllocInitializer",
    "TorchXRemoteAllocInitializer",
]

ALLOC_LABEL_PROC_MESH_NAME = "procmesh.monarch.meta.com/name"
_DEFAULT_PROGRAM = "monarch_bootstrap"


@dataclass
class AllocConstraints:
    match_labels: dict[str, str] | None = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.match_labels = dict(self.match_labels or {})


class AllocSpec:
    """The dimensions of the procs to allocate."""

    def __init__(self, constraints: AllocConstraints, /, **dims: int) -> None:
        self.constraints, self.extent = constraints, allocation.checked_sizes(dims)


class ChannelAddr:
    @staticmethod
    def any(transport: ChannelTransport) -> str:
        """Return an unused address."""
        if transport == ChannelTransport.Unix:
            return f"unix!@monarch-{os.urandom(12).hex()}"
        is_local = config.keys.checked("default_transport", transport) == ChannelTransport.TcpWithLocalhost
        return f"tcp!{network.join_port('127.0.0.1' if is_local else network.reachable_ip(), network.reserve_port())}"


class AllocHandle:
    """The hosts for some procs, which `ProcMesh.from_alloc` starts."""

    def __init__(self, allocator: Allocator, extent: Extent, hosts: Future[list[Host]]) -> None:
        self._allocator, self._shape, self._hosts = allocator, Shape.of(extent), hosts
        self.initialized: Future[bool] = then(hosts, lambda _: True)

    def __await__(self) -> Generator[Any, None, AllocHandle]:
        yield from self.initialized.__await__()
        return self

    def get(self, timeout: float | None = None) -> AllocHandle:
        self.initialized.get(timeout)
        return self

    def _start(self, setup: Callable[[], Any] | None) -> ProcMesh:
        return self._start_as(Wishes(setup), [])

    def _start_as(self, wishes: Wishes, siblings: Siblings) -> ProcMesh:
        def start() -> Procs:
            return self._allocator._start(self._shape, wait(self._hosts), wishes, siblings)

        is_ready = self._hosts.done() and not self._hosts.exception()
        return ProcMesh(self._shape, finished(start()) if is_ready else Background("an allocation.", start), True)


class Allocator:
    """Starts procs on this machine, unless a subclass finds other hosts."""

    def allocate(self, spec: AllocSpec) -> AllocHandle:
        sizes = list(spec.extent.values())
        return self._allocate(Extent(spec.extent, sizes), spec.constraints, range(math.prod(sizes[:-1])))

    def _allocate(self, extent: Extent, constraints: AllocConstraints | None, ranks: Sequence[int]) -> AllocHandle:
        """Find the hosts with these ranks."""
        labels = dict((constraints and constraints.match_labels) or {})
        found = self._find_hosts(max(ranks) + 1, labels)
        return AllocHandle(self, extent, then(found, lambda hosts: [hosts[rank] for rank in ranks]))

    def _find_hosts(self, count: int, labels: dict[str, str]) -> Future[list[Host]]:
        return finished(allocation.this_host_repeated(count))

    def _commands(self, wishes: Wishes) -> Commands:
        return wishes.bootstrap_command

    def _start(self, shape: Shape, hosts: list[Host], wishes: Wishes, siblings: Siblings) -> Procs:
        wishes = wishes._replace(bootstrap_command=self._commands(wishes))
        return allocation.start_processes(shape, hosts, len(shape) // len(hosts), wishes, siblings)


class LocalAllocator(Allocator):
    """Its actors run on threads of this process."""

    def _start(self, shape: Shape, hosts: list[Host], wishes: Wishes, siblings: Siblings) -> Procs:
        for_processes = {
            "proc_bind": wishes.proc_bind,
            "bootstrap_command": wishes.bootstrap_command,
            "with_python_executable": wishes.python,
        }
        if given := [name for name, value in for_processes.items() if value is not None]:
            raise ValueError(f"A LocalAllocator starts no process, so {given[0]} cannot apply. Use a ProcessAllocator.")
        return allocation.start_in_process(shape, wishes, siblings)


class ProcessAllocator(Allocator):
    """Starts processes on this machine.

    Args:
        program: A Python interpreter, or "monarch_bootstrap" for this one. With `args`, any command that ends by
            running `python -m monarch_hpc.bootstrap_main`.
    """

    def __init__(self, program: str, args: list[str] | None = None, envs: Mapping[str, str] | None = None) -> None:
        self._command = default_bootstrap_cmd().with_env(envs or {})
        if program != _DEFAULT_PROGRAM:
            self._command.program, self._command.args = program, args or self._command.args

    def _commands(self, wishes: Wishes) -> Commands:
        given = wishes.bootstrap_command
        if callable(given):
            return lambda point: self._merged(given(point), wishes.python)
        return self._merged(given or default_bootstrap_cmd(), wishes.python)

    def _merged(self, given: BootstrapCommand, python: str | None) -> BootstrapCommand:
        """Lay a spawn's command over this allocator's. Another interpreter replaces ours, but no other program."""
        if not isinstance(given, BootstrapCommand):
            return given  # Describing the spawn refuses it.
        ours, default = self._command, default_bootstrap_cmd()
        has_program = (given.program, given.arg0, given.args) != (default.program, default.arg0, default.args)
        if not (has_program or python):
            given = replace(given, program=ours.program, args=ours.args)
        elif ours.args != default.args:
            raise ValueError(
                f"This ProcessAllocator starts procs with a command of its own, {ours.program}, so "
                f"{'the program of bootstrap_command' if has_program else 'with_python_executable'} cannot apply. "
                "Name the program in only one of the two."
            )
        return replace(given, env={**ours.env, **given.env})


class RemoteAllocInitializer(abc.ABC):
    """Says where the workers of a `RemoteAllocator` are."""

    @abc.abstractmethod
    async def initialize_alloc(self, match_labels: dict[str, str]) -> list[str]:
        """Return one address per host."""


class StaticRemoteAllocInitializer(RemoteAllocInitializer):
    def __init__(self, *addrs: str) -> None:
        self.addrs = list(addrs)

    async def initialize_alloc(self, match_labels: dict[str, str] | None = None) -> list[str]:
        return list(self.addrs)


class TorchXRemoteAllocInitializer(RemoteAllocInitializer):
    """Waits for a server, and takes its only mesh or the one that the label `ALLOC_LABEL_PROC_MESH_NAME` names."""

    def __init__(self, server_handle: str, /, transport: str | None = None, port: int | None = None) -> None:
        self.server_handle, self.transport, self.port = server_handle, transport, port

    async def initialize_alloc(self, match_labels: dict[str, str]) -> list[str]:
        from monarch_hpc.launch import commands  # TorchX is slow to import.
        from monarch_hpc.launch.store import status

        server = await commands.server_ready(self.server_handle)
        if server is None or not server.is_running:
            state = "does not exist" if server is None else f"is {server.state}"
            raise ValueError(f"The server {self.server_handle} {state}. `monarch list` shows the live ones.")
        names = server.get_mesh_names()
        name = match_labels.get(ALLOC_LABEL_PROC_MESH_NAME) or (names[0] if len(names) == 1 else None)
        if name is None:
            raise RuntimeError(
                f"The server has the meshes {names}. Name one with the label ALLOC_LABEL_PROC_MESH_NAME."
            )
        mesh, key_file = server.get_mesh_spec(name), status.find(self.server_handle).server.key_file
        addresses = mesh.server_addrs(self.transport, self.port)
        _servers.update({address: (key_file, host) for address, host in zip(addresses, mesh.hostnames, strict=True)})
        return addresses


_servers: dict[str, tuple[Any, str]] = {}  # The key and host name of each address that a server has given.


class RemoteAllocator(Allocator):
    """Starts procs on running workers. The last dimension is the procs per host, and the others fill the addresses.

    `world_id` and `heartbeat_interval` have no effect: daemons watch each other, with the setting `host_timeout`.
    """

    def __init__(
        self, world_id: str, initializer: RemoteAllocInitializer, heartbeat_interval: timedelta = timedelta(seconds=5)
    ) -> None:
        self.world_id, self._initializer = world_id, initializer

    def _find_hosts(self, count: int, labels: dict[str, str]) -> Future[list[Host]]:
        initialize: Any = self._initializer.initialize_alloc

        def find() -> list[Host]:
            addresses = asyncio.run(initialize(labels) if inspect.signature(initialize).parameters else initialize())
            if not addresses:
                raise RuntimeError("initializer must return non-empty list of addresses")
            if len(addresses) < count:
                raise RuntimeError(f"The spec needs {count} hosts, but the initializer gave only {len(addresses)}.")
            known = [(address, *_servers.get(address, (None, ""))) for address in addresses[:count]]
            return [allocation.reach([address], key_file, [hostname])[0] for address, key_file, hostname in known]

        return Background("the initializer's addresses.", find)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="process_allocator",
        description="Serve this host to controllers that have your key. Example: process_allocator --port=26600",
    )
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--addr", help="where to listen, such as tcp!HOST:PORT or unix!PATH")
    place.add_argument("--port", default="26600", help="listen on all interfaces at this port (default: 26600)")
    parser.add_argument("--program", default=_DEFAULT_PROGRAM, help="the Python for procs (default: this one)")
    parser.add_argument("--timeout-sec", type=float, help="end after this many seconds with no procs")
    args = parser.parse_args()
    if args.timeout_sec is not None and not args.timeout_sec > 0:
        parser.error("--timeout-sec must be over 0")
    if args.program != _DEFAULT_PROGRAM:
        os.environ[PYTHON_VARIABLE] = args.program
    try:
        allocation.serve(args.addr or f"tcp://0.0.0.0:{args.port}", idle_timeout=args.timeout_sec)
    except (UsageError, OSError) as error:
        sys.exit(f"process_allocator: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
