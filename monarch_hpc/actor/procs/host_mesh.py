"""Handles to meshes of hosts."""

from __future__ import annotations

import copy
import math
import os
import socket
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import monarch_hpc
from monarch_hpc.actor.calls.actor_mesh import Awaited
from monarch_hpc.actor.procs.bootstrap import Commands, Wishes, describe_spawn
from monarch_hpc.actor.procs.hosts import Host
from monarch_hpc.actor.procs.proc_mesh import ProcMesh, Procs, Siblings, new_group, start_procs
from monarch_hpc.keywords import aliases
from monarch_hpc.runtime.base import keys, network, system
from monarch_hpc.runtime.base.future import Background, Future, failed, finished, flatten, gather, then, wait
from monarch_hpc.runtime.base.hooks import Hook
from monarch_hpc.runtime.calls import context
from monarch_hpc.runtime.calls.caller import OnNotice
from monarch_hpc.runtime.calls.supervision import OwnedProcs
from monarch_hpc.runtime.execution.wiring import runtime
from monarch_hpc.runtime.protocol import wire
from monarch_hpc.runtime.protocol.wire import HostFacts
from monarch_hpc.shape import Extent, Shape

_SHUT_DOWN = "HostMesh has already been shut down. Start new workers, and attach to those."


@dataclass
class _Shared:
    """What all views of a host mesh share."""

    hosts: Future[list[Host]]
    spawned: Siblings = field(default_factory=list)
    is_shut_down: bool = False


class HostMesh(Awaited):
    """Hosts to spawn procs on. Get one from `this_host`, a job or `attach_to_workers`; or build it on an allocator."""

    is_fake_in_process = False
    _allocator: Any = None
    _python: str | None = None
    _original = True

    def __init__(self, shape: Shape, allocator: Any, alloc_constraints: Any = None) -> None:
        self._shape, self._allocator, self._constraints = shape, allocator, alloc_constraints
        self._shared = _Shared(finished([]))

    def _view(self, shape: Shape) -> HostMesh:
        view = HostMesh.__new__(HostMesh)
        vars(view).update(vars(self), _shape=shape, _original=False)
        return view

    def _hosts(self) -> list[Host]:
        hosts = wait(self._shared.hosts)
        return [hosts[rank] for rank in self._shape.ndslice] if hosts else []

    def _allocate(self, procs: Extent) -> Any:
        return self._allocator._allocate(procs, self._constraints, list(self._shape.ndslice))

    def _facts(self) -> list[HostFacts]:
        hosts = wait(self._allocate(self.extent)._hosts) if self._allocator else self._hosts()
        return [wait(host.facts()) for host in hosts]

    @property
    def initialized(self) -> Future[bool]:
        """Done once every host has answered."""
        facts = then(self._shared.hosts, lambda _: gather(then(host.facts(), _checked) for host in self._hosts()))
        return then(flatten(facts), lambda _: True)

    @property
    def cpus_per_host(self) -> int:
        """The cores that the job has on each host."""
        return min(facts.cpus for facts in self._facts())

    @property
    def gpus_per_host(self) -> int:
        """The GPUs that the job has on each host."""
        return min(facts.gpus for facts in self._facts())

    def spawn_procs(
        self,
        per_host: Mapping[str, int] | None = None,
        bootstrap: Callable[[], Any] | None = None,
        name: str | None = None,
        proc_bind: list[dict[str, str]] | None = None,
        bootstrap_command: Commands = None,
    ) -> ProcMesh:
        """Start processes, and return their mesh at once: the host dimensions, then those of `per_host`.

        Args:
            per_host: Dimensions such as `{"gpus": 8}`. By default, one proc per host.
            bootstrap: Runs in each proc before any actor.
            name: Names the procs in output, logs and errors.
            proc_bind: The cores of each proc of a host, such as `{"cpus": "0-3"}` or `{"cpunodebind": "0"}`.
            bootstrap_command: The command that starts a proc, or a function from its `Point` to one.
        """
        if self._shared.is_shut_down:
            raise RuntimeError(_SHUT_DOWN)
        sizes = checked_sizes(per_host or {})
        if repeated := [label for label in sizes if label in self.extent]:
            raise ValueError(f"per_host repeats the host dimension {repeated[0]!r}. Give it another name.")
        shape = Shape.of({**self.extent, **sizes})
        wishes, siblings = Wishes(bootstrap, name, proc_bind, bootstrap_command, self._python), self._shared.spawned
        if self._allocator:
            return self._allocate(shape.extent)._start_as(wishes, siblings)
        procs = start_processes(shape, self._hosts(), math.prod(sizes.values()), wishes, siblings)
        return ProcMesh(shape, finished(procs), original=True)

    @aliases(path="python_executable")
    def with_python_executable(self, python_executable: str | Path) -> HostMesh:
        """Return a view whose procs run this interpreter."""
        view = self._view(self._shape)
        view._python = os.path.expanduser(python_executable)
        return view

    def sync_workspace(self, workspace: Any, conda: bool = False, auto_reload: bool = False) -> Future[None]:
        """Mirror a `Workspace`'s folders under each host's `$WORKSPACE_DIR`, where its procs can import them.

        Args:
            conda: Also mirror the conda environment to each host's `$CONDA_PREFIX`, with its editable installs.
            auto_reload: Reload the changed modules in live procs. Actors keep their state, and run the new code.
        """
        return Hook.SYNC_WORKSPACE.load()(self, workspace, conda, auto_reload)

    def alive(self) -> HostMesh:
        """Return a mesh of the hosts that have not been lost, with the one dimension `hosts`."""
        hosts = [host for host in self._hosts() if not host.lost]
        if not hosts:
            raise RuntimeError("Every host of this mesh has been lost. Start a new job.")
        mesh = self._view(Shape.of({"hosts": len(hosts)}))
        mesh._shared = copy.copy(self._shared)
        mesh._shared.hosts = finished(hosts)
        return mesh

    def stop(self) -> Future[None]:
        """End the procs that were spawned through this handle. The workers stay up."""
        if not self._original:
            return failed(RuntimeError("Only the original handle can stop a host mesh, not a view or a copy."))
        return _stop_all(self._shared.spawned, "its host mesh was stopped")

    def shutdown(self) -> Future[None]:
        """End the procs, and then the workers."""
        if self._shared.is_shut_down:
            raise RuntimeError(_SHUT_DOWN)
        if not self._original:
            return failed(RuntimeError("Only the original handle can shut a host mesh down, not a view or a copy."))
        self._shared.is_shut_down = True

        def shut_down() -> None:
            wait(self.stop())
            workers = [host for host in self._hosts() if host.id != runtime().messenger.host]
            wait(_release(workers))
            for answer in [host.ask("shutdown") for host in workers]:
                answer.exception()  # A worker that is gone needs no ending.

        return runtime().owner.finish_before_exit(Background("the workers to shut down.", shut_down))

    async def __aenter__(self) -> HostMesh:
        if self._shared.is_shut_down:
            raise RuntimeError(_SHUT_DOWN)
        return self

    async def __aexit__(self, *error: object) -> None:
        if not self._shared.is_shut_down:
            await self.shutdown()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._allocator:
            state = {"_original": False, "_python": self._python}
            return HostMesh, (self._shape, self._allocator, self._constraints), state
        return _received, (self.sizes, [(host.id, host.hostname) for host in self._hosts()], self._python)

    def __repr__(self) -> str:
        return f"HostMesh({self.extent})"


def checked_sizes(sizes: Mapping[str, int]) -> dict[str, int]:
    """Return the dimensions of procs, if they make sense."""
    if not isinstance(sizes, Mapping):
        raise TypeError(f'per_host maps dimensions to sizes, as in {{"gpus": 8}}, but got {sizes!r}.')
    for label, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"The dimension {label!r} needs a whole size of at least 1, not {size!r}.")
    return dict(sizes)


def start_processes(shape: Shape, hosts: list[Host], per_host: int, wishes: Wishes, siblings: Siblings) -> Procs:
    """Start the procs of a mesh, as `spawn_procs` does."""
    spawn = describe_spawn(new_group(hosts, per_host), shape.extent, wishes)
    return start_procs(context.current(), spawn, shape, hosts, siblings)


def _checked(facts: HostFacts) -> None:
    if (facts.python, facts.version) != (system.PYTHON_VERSION, monarch_hpc.__version__):
        raise RuntimeError(
            f"The controller runs {system.VERSIONS}, but the worker on {facts.hostname} runs Python {facts.python} "
            f"with monarch-hpc {facts.version}. Start the workers from the controller's environment."
        )


def _stop_all(meshes: Iterable[OwnedProcs], reason: str, patience: float | None = None) -> Future[None]:
    return then(gather([procs.stop(reason, patience) for procs in list(meshes)]), lambda _: None)


def mesh_over(shape: Shape, hosts: Future[list[Host]]) -> HostMesh:
    mesh = HostMesh.__new__(HostMesh)
    mesh._shape, mesh._shared = shape, _Shared(hosts)
    return mesh


def _received(sizes: dict[str, int], places: list[tuple[str, str]], python: str | None) -> HostMesh:
    mesh = mesh_over(Shape.of(sizes), finished([Host(*place) for place in places]))
    mesh._original, mesh._python = False, python
    return mesh


def this_host() -> HostMesh:
    """Return the host of this process, as a mesh with no dimensions."""
    return local_hosts({})


def local_hosts(sizes: Mapping[str, int] | None = None) -> HostMesh:
    """Return a mesh in which every host is this one. By default it has one, in the dimension `hosts`."""
    shape = Shape.of({"hosts": 1} if sizes is None else sizes)
    return mesh_over(shape, finished([Host(runtime().messenger.host, socket.gethostname())] * len(shape)))


def reach(urls: Iterable[str], key_file: str | Path | None, hostnames: Iterable[str] | None = None) -> list[Host]:
    """Begin to connect to running workers. With no key file, use the user's own key."""
    keys.read_key(key_file or keys.user_key())
    key, urls = os.path.abspath(key_file) if key_file else "", [network.to_url(url) for url in urls]
    names = hostnames or [""] * len(urls)
    hosts = [Host(wire.host_at(url, key), name) for url, name in zip(urls, names, strict=True)]
    for host in hosts:
        host.facts()
    return hosts


def attach_hosts(urls: Iterable[str], key_file: str | Path, hostnames: Iterable[str], on_notice: OnNotice) -> HostMesh:
    """Return running daemons, in the dimension `hosts`. `on_notice` gets each one's `notify`, on a new thread."""
    hosts = reach(urls, key_file, hostnames)
    runtime().host_news.notices.update({host.id: on_notice for host in hosts})
    return mesh_over(Shape.of({"hosts": len(hosts)}), finished(hosts))


def host_facts(hosts: HostMesh) -> Future[list[HostFacts]]:
    """Ask each host anew for its name, its versions, its cores and its GPUs."""
    return gather(host.ask("facts") for host in hosts._hosts())


def command_hosts(hosts: HostMesh, verb: str) -> Future[None]:
    """Have daemons end all procs, whoever owns them ("stop_procs"), or restart ("bounce")."""
    return then(gather(host.ask(verb) for host in hosts._hosts()), lambda _: None)


def release_hosts(hosts: HostMesh) -> Future[None]:
    """Stop this process's procs on the hosts, so that the end of those is no fault."""
    return _release(hosts._hosts())


def _release(hosts: list[Host]) -> Future[None]:
    ids, owned = {host.id for host in hosts}, list(runtime().supervisor.procs.values())
    there = [procs for procs in owned if not ids.isdisjoint(procs.spawn.group.hosts)]
    return _stop_all(there, "its hosts were released", patience=1)
