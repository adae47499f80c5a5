"""A function and its arguments as bytes, with slots for the shards and process groups that are anywhere in them."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import cloudpickle
import torch

from monarch_hpc.extension.encoding import Pickler, open_value
from monarch_hpc.tensor.base.active import active, locally


class GroupHandle:
    """What becomes a process group on the workers."""

    def _identity(self, mesh_stream: Any) -> Any:
        raise NotImplementedError


class Packer(Pickler):
    """Pickles one value into `data`, but for its distributed tensors and groups, and what `slot_of` knows.

    A stream runs a function long after it was called. So a function takes along a copy of its globals, which may be
    distributed tensors too.
    """

    strict = ()

    def __init__(self, value: Any, slot_of: Callable[[Any], int | None] = lambda tensor: None) -> None:
        super().__init__()
        self.tensors: list[Any] = []
        self.groups: list[GroupHandle] = []
        self.local: list[torch.Tensor] = []  # The ordinary tensors.
        self._slot_of = slot_of
        self.data = self.dumps(value)
        self.clear_memo()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if hasattr(value, "_shard"):
                self.tensors.append(value)
                return _tensor, (len(self.tensors) - 1,)
            if (slot := self._slot_of(value)) is not None:
                return _tensor, (slot,)
            self.local.append(value)
            if active.mesh is None:
                return NotImplemented
            with locally():
                return pickle.loads, (cloudpickle.dumps(value),)
        if isinstance(value, GroupHandle):
            self.groups.append(value)
            return _group, (len(self.groups) - 1,)
        return super().reducer_override(value)

    def _reduce_function(self, function: FunctionType) -> Any:
        return self._reduce_with_copies(function)

    def _dump_definitions(self) -> bytes:
        with locally():
            return super()._dump_definitions()


class Slots:
    """Loads as a list of some of a command's inputs."""

    def __init__(self, start: int, count: int) -> None:
        self._part = slice(start, start + count)

    def __reduce__(self) -> tuple[Any, ...]:
        return _tensor, (self._part,)


def _tensor(index: int | slice) -> Any:
    raise AssertionError("Only `unpack` reads a payload.")


def _group(index: int) -> Any:
    return _tensor(index)


class _Unpacker(pickle.Unpickler):
    slots: dict[str, Sequence[Any]]

    def find_class(self, module: str, name: str) -> Any:
        return self.slots[name].__getitem__ if module == __name__ else super().find_class(module, name)


def unpack(data: bytes, tensors: Sequence[Any], groups: Sequence[Any] = ()) -> Any:
    """Load what a `Packer` made in this program. Between procs it travels only inside an actor's message."""
    unpacker = _Unpacker(open_value(data))
    unpacker.slots = {"_tensor": tensors, "_group": groups}
    return unpacker.load()
