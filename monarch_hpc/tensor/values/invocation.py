"""A function with its arguments, ready for the workers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from monarch_hpc.actor import Future
from monarch_hpc.shape import shape_of
from monarch_hpc.tensor.commands import Call, Effect, Layout, layout_of
from monarch_hpc.tensor.engine.checks import mesh_stream_for
from monarch_hpc.tensor.engine.shards import MeshStream, shards_of
from monarch_hpc.tensor.payload import Packer
from monarch_hpc.tensor.values.tensor import Tensor
from monarch_hpc.torch_internals import tree_leaves


class Invocation:
    """A function with its arguments, checked and pickled."""

    def __init__(self, name: str, function: Any, args: Any, kwargs: Any, effect: Effect = Effect.CALLS) -> None:
        self.name, self.args, self.kwargs = name, args, kwargs
        packed = Packer((function, args, kwargs))
        self.tensors: list[Tensor] = packed.tensors
        self.shards = shards_of(self.tensors)
        local = [leaf for leaf in packed.local and tree_leaves((args, kwargs)) if _is_local(leaf)]
        self.mesh_stream: MeshStream = mesh_stream_for(name, [*self.tensors, *local], args, kwargs)
        self.groups = packed.groups
        groups = tuple(group._identity(self.mesh_stream) for group in self.groups)
        self.call = Call(name, packed.data, groups, effect=effect)
        for shard in self.shards if effect is Effect.CALLS else ():
            shard.aliases.constant = None

    @property
    def sharing(self) -> tuple[int, ...]:
        """For each tensor, the first one with its storage."""
        storages = [shard.aliases.storage for shard in self.shards]
        return tuple(map(storages.index, storages))

    def ask(self, ranks: Layout | None, guess: Callable[[], Any]) -> Future[list[Any]]:
        return self.mesh_stream.ask(self.shards, self.call._replace(ranks=ranks), guess)

    def through(self, runner: Callable[..., Any], *extra: Any) -> Call:
        """Return a call of `runner(payload, shards, groups, *extra)`, which has the same inputs."""
        packed = Packer((runner, (self.call.payload, self.tensors, self.groups, *extra), {}))
        return self.call._replace(payload=packed.data)

    def rank_at(self, coordinates: dict[str, int] | None) -> Layout:
        mesh = self.mesh_stream.mesh
        coordinates = coordinates or dict.fromkeys(mesh.names, 0)
        mesh.size(list(coordinates))
        if missing := [name for name in mesh.names if name not in coordinates]:
            raise ValueError(f"Missing key {missing[0]!r}: a shard of {mesh.extent} needs each of its coordinates.")
        if not all(isinstance(at, int) for at in coordinates.values()):
            raise TypeError(f"The coordinates of a shard are whole numbers, not {coordinates}.")
        return layout_of(shape_of(mesh.slice(**coordinates)))


def _is_local(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and not isinstance(leaf, Tensor)
