"""Handles to meshes of procs."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from monarch_hpc.actor import mock
from monarch_hpc.actor.calls.actor_mesh import Awaited, spawn_actors
from monarch_hpc.actor.calls.declaration import Actor, endpoint
from monarch_hpc.actor.calls.value_mesh import ValueMesh
from monarch_hpc.actor.procs import gpus
from monarch_hpc.actor.procs.hosts import Host
from monarch_hpc.actor.procs.monitor import ProcMonitor
from monarch_hpc.actor.tensors import engine, takes_shards
from monarch_hpc.keywords import aliases, by_name_too
from monarch_hpc.runtime.base.future import Background, Future, failed, finished, flatten, on_done, then, wait
from monarch_hpc.runtime.base.hooks import Hook
from monarch_hpc.runtime.calls import context, membership, reports
from monarch_hpc.runtime.calls.supervision import OwnedProcs, Owner
from monarch_hpc.runtime.controller import controller
from monarch_hpc.runtime.execution.wiring import runtime
from monarch_hpc.runtime.protocol import wire
from monarch_hpc.shape import Shape

if TYPE_CHECKING:
    from monarch_hpc.actor.procs.host_mesh import HostMesh

A = TypeVar("A")
_MOST_PER_HOST = 4096
_LISTING_DELAY = 0.5  # A script that is over by then never touches the store.
_RESPAWN_PATIENCE = 0.1  # Survivors may be stuck in a collective with the dead.

Siblings = list[OwnedProcs]  # The live procs of one host mesh, which stop with it.


@dataclass
class Procs:
    """What all views of a proc mesh share. Only the process that spawned it knows more than the group."""

    group: wire.Group
    owned: OwnedProcs | None = None
    hosts: list[Host] = field(default_factory=list)
    siblings: Siblings = field(default_factory=list)


def start_procs(owner: Owner, spawn: wire.Spawn, shape: Shape, hosts: list[Host], siblings: Siblings) -> Procs:
    if root := controller.here():
        root.console.remember_streams(spawn.group.id)
        _register_soon()
    lost = {index: host.lost for index, host in enumerate(hosts) if host.lost}
    owned = OwnedProcs(runtime().supervisor, owner, spawn, shape, lost)
    gpus.warn_of_sharing(spawn, shape.extent, hosts)
    siblings.append(owned)
    if root:
        on_done(owned.over, functools.partial(root.console.forget_streams, spawn.group.id))
    on_done(owned.over, lambda: siblings.remove(owned))
    return Procs(spawn.group, owned, hosts, siblings)


@functools.cache
def _register_soon() -> None:
    """Let `monarch stacks` and its like find this controller."""

    def register() -> None:
        with contextlib.suppress(OSError):  # Even the import fails if there are too many open files.
            Hook.REGISTER_CONTROLLER.load()()

    thread = threading.Thread(target=register, name="monarch-list", daemon=True)
    runtime().messenger.later(_LISTING_DELAY, lambda: thread.start() if threading.main_thread().is_alive() else None)


class ProcMesh(Awaited):
    """Processes to spawn actors on."""

    def __init__(self, shape: Shape, procs: Future[Procs], original: bool = False) -> None:
        self._shape, self._procs, self._original = shape, procs, original

    @staticmethod
    def from_alloc(alloc: Any, setup: Callable[[], Any] | None = None) -> ProcMesh:
        """Start the procs of what an allocator's `allocate` returned. `setup` is their `bootstrap`."""
        return alloc._start(setup)

    def _view(self, shape: Shape) -> ProcMesh:
        return ProcMesh(shape, self._procs)

    @property
    def _group(self) -> wire.Group:
        return wait(self._procs).group

    @property
    def initialized(self) -> Future[bool]:
        """Done once every proc has run `bootstrap`."""
        return flatten(then(self._procs, lambda procs: procs.owned.initialized if procs.owned else finished(True)))

    @by_name_too
    @takes_shards
    def spawn(self, name: str, Class: type[A], /, *args: Any, **kwargs: Any) -> A:
        """Start an actor `Class(*args, **kwargs)` on each proc, and return their mesh at once."""
        procs = wait(self._procs)
        if mock.active:
            mock.lend(lambda *work: wait(run_on(self, *work)))
        kind = mock.get_actor_class(Class)
        mesh: Any = spawn_actors(context.current(), procs.group, self._shape, name, kind, args, kwargs)
        mesh._spawner = self
        if procs.owned and procs.owned.membership.stopping:
            mesh._ready = failed(RuntimeError("`ProcMesh` has already been stopped. Spawn new procs for new actors."))
        return mesh

    def _devices(self) -> Any:
        spec = getattr(context.current(), "spec", None)  # That of the running actor.
        if not (patch := spec and mock.find(spec.kind)):
            return engine().mesh_on(self._group, self._shape)
        key = (self._group.id, self._shape if patch.stand_in else None)
        if key not in patch.meshes:
            patch.meshes[key] = patch.stand_in(self) if patch.stand_in else engine().mock_engine(self._group)
        return patch.meshes[key] if patch.stand_in else engine().view_of(patch.meshes[key], self._shape)

    def activate(self) -> Any:
        """Run torch ops on these procs. The first use starts a tensor engine, which all views share."""
        return self._devices().activate()

    @aliases(dims="dim")
    def rank_tensor(self, dim: str | Sequence[str]) -> Any:
        """Return a distributed tensor of each proc's coordinate, or its row-major index over several dimensions."""
        return self._devices().rank(dim)

    def rank_tensors(self) -> dict[str, Any]:
        return {name: self.rank_tensor(name) for name in self.extent}

    def to_table(self) -> str:
        """Return a grid of where the procs are, with a row for each line along the last dimension."""
        return engine().table(self._shape, self._group)

    def logging_option(
        self, stream_to_client: bool = False, aggregate_window_sec: float | None = None, level: int = logging.INFO
    ) -> Future[None]:
        """Set these procs' log level, and how their output reaches the controller. Their log files get all of it.

        Args:
            stream_to_client: Show their lines, tagged with the rank. Without it, only procs on this host show any.
            aggregate_window_sec: Hold lines for so long, and show equal ones once.
        """
        return Hook.LOGGING_OPTION.load()(self, stream_to_client, aggregate_window_sec, level)

    def sync_workspace(self, workspace: Any, conda: bool = False, auto_reload: bool = False) -> Future[None]:
        """Like `HostMesh.sync_workspace`, with these procs' own `$WORKSPACE_DIR` and `$CONDA_PREFIX`."""
        return Hook.SYNC_WORKSPACE.load()(self, workspace, conda, auto_reload)

    def _owned(self, verb: str) -> OwnedProcs:
        owned = wait(self._procs).owned
        if not (owned and self._original):
            raise ValueError(f"Only the handle that spawn_procs returned can {verb} a proc mesh, not a view or a copy.")
        return owned

    def stop(self, reason: str = "stopped by client") -> Future[None]:
        """Stop the actors, and then the procs. Done when the processes are gone."""
        try:
            return self._owned("stop").stop(reason)
        except ValueError as error:
            return failed(error)

    def respawn(self, *, keep_live: bool = False, spares: HostMesh | None = None) -> Future[ProcMesh]:
        """Replace the procs with a new mesh of the same shape, on which you spawn actors again.

        Args:
            keep_live: Replace only the dead.
            spares: Hosts to take the place of dead ones.
        """
        old, procs = self._owned("respawn"), wait(self._procs)

        def replace() -> ProcMesh:
            _hosts_for(procs.hosts, spares)  # If the spares are too few, fail before anything is lost.
            if not keep_live:
                wait(old.stop("it is being respawned", _RESPAWN_PATIENCE))
            hosts, ended = _hosts_for(procs.hosts, spares), dict(old.membership.ended)
            kept = {rank: procs.group.name(rank) for rank in self._shape.ndslice if rank not in ended}
            group = new_group(hosts, procs.group.per_host, kept)
            new = start_procs(old.owner, wire.replace(old.spawn, group=group), self._shape, hosts, procs.siblings)
            runtime().messenger.soon(old.hand_over)
            reports.excuse(runtime().messenger, [*ended.values(), *old.actor_failures])
            return ProcMesh(self._shape, finished(new), original=True).get()

        return Background(f"the procs of {old.spawn.name} to be replaced.", replace)

    def monitor(self) -> Future[ProcMonitor]:
        """Return a future of an async iterator of `ProcEvent`. From now on, failures here count as handled."""
        owned = self._owned("monitor")
        if owned.monitor:
            raise RuntimeError("user already registered a monitor for this proc mesh")
        return finished(ProcMonitor(owned))

    @property
    def host_mesh(self) -> HostMesh:
        """The host of a mesh of one proc."""
        if len(self) != 1:
            raise ValueError(f"host_mesh needs a mesh of one proc, but this has {self.extent}. Slice it first.")
        from monarch_hpc.actor.procs.host_mesh import mesh_over

        index = self._shape.ndslice.offset // self._group.per_host
        host = Host(self._group.hosts[index], self._group.hostnames[index])
        return mesh_over(Shape.of({}), finished([host]))

    async def __aenter__(self) -> ProcMesh:
        owned = wait(self._procs).owned
        if owned and owned.membership.stopping:
            raise RuntimeError("`ProcMesh` has already been stopped.")
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.stop()

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (wire.encode(self._group), self._shape)

    def __repr__(self) -> str:
        return f"ProcMesh({self.extent})"


def mesh_of(group: wire.Group, shape: Shape) -> ProcMesh:
    """Return a handle to procs that somebody else owns."""
    return ProcMesh(shape, finished(Procs(group)))


def group_of(procs: ProcMesh) -> wire.Group:
    return procs._group


def _received(group: bytes, shape: Shape) -> ProcMesh:
    return mesh_of(wire.decode_as(group, type=wire.Group), shape)


def new_group(hosts: list[Host], per_host: int, kept: dict[int, str] | None = None) -> wire.Group:
    if per_host > _MOST_PER_HOST:
        raise ValueError(f"{per_host:,} procs per host is over the limit of {_MOST_PER_HOST:,}.")
    ids, names = [host.id for host in hosts], [host.hostname for host in hosts]
    return wire.Group(membership.new_group_id(), ids, names, per_host, kept or {})


def _hosts_for(hosts: list[Host], spares: HostMesh | None) -> list[Host]:
    used = {host.id for host in hosts}
    free = [host for host in (spares._hosts() if spares is not None else []) if not host.lost and host.id not in used]
    dead = [host for host in hosts if host.lost]
    if len(dead) > len(free):
        names = ", ".join(host.hostname for host in dead)
        raise RuntimeError(
            f"Cannot respawn: {names} died, and {len(free)} spare hosts are free. "
            "Pass enough as respawn(spares=...), or spawn a smaller mesh on hosts.alive()."
        )
    return [free.pop(0) if host in dead else host for host in hosts]


class FunctionRunner(Actor):
    @endpoint(instrument=False)
    def run(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        return function(*args)


def run_on(procs: ProcMesh, function: Callable[..., A], *args: Any) -> Future[ValueMesh[A]]:
    """Call a function once in each proc, whatever its actors are doing. `current_rank()` works in it."""
    name = function.__name__.strip("_")
    runner = spawn_actors(context.current(), procs._group, procs._shape, name, FunctionRunner, (), {}, internal=True)
    try:
        result = runner.run.call(function, args)
    except BaseException:
        runner.stop()
        raise
    on_done(result, runner.stop)
    return result
