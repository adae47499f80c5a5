"""A function and its arguments as bytes, with slots for the shards and process groups that are anywhere in them."""

from __future__ import annotations

import io
import marshal
import pickle
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import cloudpickle
import torch

from monarch_hpc.tensor.client import active
from monarch_hpc.tensor.plans import locally


class GroupHandle:
    """What becomes a process group on the workers."""

    def _identity(self, lane: Any) -> Any:
        raise NotImplementedError


class Packer(cloudpickle.Pickler):
    """Pickles one value into `data`, but for its distributed tensors and groups, and what `slot_of` knows."""

    def __init__(self, value: Any, slot_of: Callable[[Any], int | None] = lambda tensor: None) -> None:
        file = io.BytesIO()
        super().__init__(file, 5)
        self.tensors: list[Any] = []
        self.groups: list[GroupHandle] = []
        self.local: list[torch.Tensor] = []  # The ordinary tensors.
        self._slot_of = slot_of
        self.dump(value)
        self.clear_memo()
        self.data = file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if hasattr(value, "_shard"):
                self.tensors.append(value)
                return _tensor, (len(self.tensors) - 1,)
            if (slot := self._slot_of(value)) is not None:
                return _tensor, (slot,)
            self.local.append(value)
            if active.mesh is not None:
                with locally():
                    return pickle.loads, (cloudpickle.dumps(value),)
        elif isinstance(value, GroupHandle):
            self.groups.append(value)
            return _group, (len(self.groups) - 1,)
        elif type(value) is CodeType:
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _tensor(index: int) -> Any:
    raise AssertionError("Only `unpack` reads a payload.")


def _group(index: int) -> Any:
    return _tensor(index)


class _Unpacker(pickle.Unpickler):
    slots: dict[str, Sequence[Any]]

    def find_class(self, module: str, name: str) -> Any:
        return self.slots[name].__getitem__ if module == __name__ else super().find_class(module, name)


def unpack(data: bytes, tensors: Sequence[Any], groups: Sequence[Any] = ()) -> Any:
    """Load what a `Packer` made in this program. Between procs it travels only inside an actor's message."""
    unpacker = _Unpacker(io.BytesIO(data))
    unpacker.slots = {"_tensor": tensors, "_group": groups}
    return unpacker.load()
