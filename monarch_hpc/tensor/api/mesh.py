"""Device meshes and process groups."""

from __future__ import annotations

import warnings
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from monarch_hpc.actor import ActorMesh, ProcMesh
from monarch_hpc.extension.meshes import group_of
from monarch_hpc.shape import Mesh, Shape, Slice
from monarch_hpc.tensor.base.active import active
from monarch_hpc.tensor.commands import Layout, Spec, layout_of, peers, place_in, ranks_of
from monarch_hpc.tensor.dispatch.activation import Activation, deactivate
from monarch_hpc.tensor.engine.client import Engine
from monarch_hpc.tensor.engine.fakes import meta_of
from monarch_hpc.tensor.engine.shards import MeshStream, active_mesh_stream, mesh_stream_of, new_number
from monarch_hpc.tensor.payload import GroupHandle
from monarch_hpc.tensor.values.movement import Dims, dims_in
from monarch_hpc.tensor.values.tensor import Tensor, made_by

_INDEX = meta_of(Spec((), (), 0, torch.int64, "cpu", 8))


class DeviceMesh(Mesh):
    """Ranks of one engine, which is `client`. Views with the same ranks and names are one object."""

    def __init__(self, client: Engine, shape: Shape) -> None:
        self.client, self._shape, self._layout = client, shape, layout_of(shape)
        self._mesh_streams: dict[Any, MeshStream] = {}

    def _view(self, shape: Shape) -> DeviceMesh:
        return view_of(self.client, shape)

    def _sibling(self, mesh: Any) -> DeviceMesh:
        """Return a mesh of devices, procs or actors as one of this engine."""
        if isinstance(mesh, DeviceMesh) and mesh.client is self.client:
            return mesh
        group = group_of(mesh) if isinstance(mesh, ProcMesh | ActorMesh) else None
        own = getattr(self.client.backend, "group", None)
        if group is None or own is None or group.id != own.id or not self.client_mesh._holds(mesh):
            raise ValueError(f"{mesh!r} is not on the tensor engine of {self!r}. Use views of one proc mesh.")
        return self._view(mesh._shape)

    @property
    def client_mesh(self) -> DeviceMesh:
        """All ranks of the engine."""
        return self._view(self.client.shape)

    def _holds(self, mesh: Mesh) -> bool:
        return mesh is self or set(mesh._shape.ndslice) <= set(self._shape.ndslice)

    def __call__(self, **dims: Any) -> DeviceMesh:
        warnings.warn("mesh(**dims) is deprecated. Use mesh.slice(**dims).", DeprecationWarning, stacklevel=2)
        return self.slice(**dims)

    @property
    def names(self) -> tuple[str, ...]:
        return self._layout[0]

    @property
    def processes(self) -> Slice:
        """The engine's ranks that this mesh holds."""
        index, own = self.client.shape.ndslice.index, self._shape.ndslice
        first = index(own.offset)
        steps = [
            index(own.offset + step) - first if n > 1 else step for n, step in zip(own.sizes, own.strides, strict=True)
        ]
        return Slice(offset=first, sizes=own.sizes, strides=steps)

    def activate(self) -> Activation:
        """Run torch ops on this mesh: for a `with` block, or until `deactivate()`."""
        return Activation(self)

    def deactivate(self) -> None:
        deactivate(self)

    def rank(self, dims: Dims) -> Tensor:
        """Return each rank's coordinate, or its row-major index over several dimensions, on the active mesh."""
        names, mesh_stream = dims_in(self, dims), active_mesh_stream()
        if mesh_stream.engine is not self.client or not self._holds(mesh_stream.mesh):
            raise ValueError(
                f"The active mesh {mesh_stream.mesh!r} has ranks that {self!r} has not. Activate a slice of that."
            )
        return made_by(mesh_stream, "rank", _INDEX, _index_over, (self._layout, names))

    @property
    def ranks(self) -> dict[str, Tensor]:
        return {name: self.rank(name) for name in self.names}

    def process_idx(self) -> Tensor:
        """Return each rank's number in the engine."""
        return self.client_mesh.rank(self.client_mesh.names)

    def process_group(self, dims: Dims) -> RemoteProcessGroup:
        return RemoteProcessGroup(self, dims_in(self, dims))

    def to_table(self) -> str:
        if group := getattr(self.client.backend, "group", None):
            return table(self._shape, group)
        per_host = (self.client.shape.extent.sizes or [1])[-1]
        return _grid(self._shape, lambda rank: (f"host{rank // per_host}", rank % per_host))

    def exit(self) -> None:
        """Wait for the issued work, stop the engine, and raise the first failure that no fetch has reported."""
        self.client.shutdown()

    def __reduce__(self) -> tuple[Any, ...]:
        return _on_worker, (self._layout,)

    def __repr__(self) -> str:
        return f"DeviceMesh({self.extent})"


def view_of(engine: Engine, shape: Shape) -> DeviceMesh:
    key = layout_of(shape)
    return engine.meshes.get(key) or engine.meshes.setdefault(key, DeviceMesh(engine, shape))


def _index_over(mesh: Layout, dims: tuple[str, ...]) -> torch.Tensor:
    rank = active.worker.shards.rank
    return torch.tensor(peers(mesh, dims, rank).index(rank))


@dataclass(frozen=True)
class Dim:
    """One dimension as a worker sees it. `members` are the engine's ranks along it."""

    name: str
    rank: int
    size: int
    members: list[int]


@dataclass(frozen=True)
class WorkerMesh:
    """A `DeviceMesh` as an argument of a remote function. On a rank outside the mesh, `dims` is empty."""

    dims: dict[str, Dim]


def _on_worker(mesh: Layout) -> WorkerMesh:
    if active.worker is None:
        raise TypeError("A DeviceMesh can only be passed to a remote function. Send an actor its ProcMesh.")
    shards = active.worker.shards
    lines = {name: (at, peers(mesh, (name,), shards.rank)) for name, at in (place_in(mesh, shards.rank) or {}).items()}
    return WorkerMesh({n: Dim(n, at, len(line), list(map(shards.index_of, line))) for n, (at, line) in lines.items()})


class RemoteProcessGroup(GroupHandle):
    """In a remote function, the `torch.distributed` group of the ranks that differ only in `dims`."""

    def __init__(self, device_mesh: DeviceMesh, dims: tuple[str, ...]) -> None:
        self.device_mesh, self.dims, self._number = device_mesh, dims, new_number()
        mesh_stream = mesh_stream_of(device_mesh, active.stream)
        self._drop = weakref.finalize(self, device_mesh.client.forget, mesh_stream, self._number)

    def size(self) -> int:
        return self.device_mesh.size(self.dims)

    def drop(self) -> None:
        """Close the group on the workers. Collecting the handle does too."""
        self._drop()

    def _identity(self, mesh_stream: MeshStream) -> tuple[int, Layout, tuple[str, ...]]:
        if not self._drop.alive:
            raise TypeError("DROPPED: this process group has been dropped. Make another with process_group().")
        layout, ranks = self.device_mesh._layout, set(ranks_of(mesh_stream.id[0]))
        is_whole = mesh_stream.mesh is self.device_mesh or (
            self.device_mesh.client is mesh_stream.engine
            and self.device_mesh._holds(mesh_stream.mesh)
            and all(ranks.issuperset(peers(layout, self.dims, rank)) for rank in ranks)
        )
        if not is_whole:
            raise TypeError(
                f"WRONG_MESH: a call on {mesh_stream.mesh!r} would leave out members of its group over {self.dims}."
            )
        return self._number, layout, self.dims

    def __repr__(self) -> str:
        return f"RemoteProcessGroup({self.dims} of {self.device_mesh.extent})"


def _grid(shape: Shape, place: Any) -> str:
    cells = ["{}.gpu[{}]".format(*place(rank)) for rank in shape.ndslice]
    width, columns = max(map(len, cells)), (shape.extent.sizes or [1])[-1]
    rows = [cells[start : start + columns] for start in range(0, len(cells), columns)]
    return "\n".join("  ".join(cell.ljust(width) for cell in row).rstrip() for row in rows)


def table(shape: Shape, group: Any) -> str:
    """Return a grid with a row for each line of ranks along the last dimension."""
    return _grid(shape, lambda rank: (group.hostname(rank), rank % group.per_host))
