"""Memory of the script that a distributed tensor seems to share, as after `torch.from_numpy` or `Tensor.numpy`.

Before the ranks read the tensor, they get what the script has written to that memory. After they have written the
tensor, the script waits for the new values. This ends when the program can no longer reach the memory.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from monarch_hpc.runtime.sockets import bulk
from monarch_hpc.tensor import sites
from monarch_hpc.tensor.client import Aliases, Shard, active, new_number
from monarch_hpc.tensor.commands import CALL, FETCH, Call, Raw
from monarch_hpc.tensor.payload import Packer
from monarch_hpc.tensor.plans import locally

_UNSHARED = 2  # The references to an object from one attribute, and from the argument of `getrefcount`.
with locally():
    _INPUT = torch.empty(0, device="cpu")  # Stands for the one input of a call.


def _bytes(tensor: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())[start:stop]


def read(tensor: torch.Tensor, start: int, stop: int) -> Raw:
    data = Raw(stop - start)
    torch.frombuffer(data, dtype=torch.uint8).copy_(_bytes(tensor, start, stop))
    return data


def _write(tensor: torch.Tensor, start: int, data: Raw) -> None:
    _bytes(tensor, start, start + len(data)).copy_(torch.frombuffer(data, dtype=torch.uint8))


class Mirror:
    """Some bytes of one storage, and the memory that stands for them."""

    def __init__(self, shard: Shard, start: int, address: int, size: int, owner: Any, storage: Any = None) -> None:
        self._storage = storage  # If the memory is that of a local tensor, which may move it.
        self._was_at = self._storage and storage.data_ptr()
        self.memory: Any = bulk.memory_at(address, size, owner).obj
        self.start, self.stop = start, start + size
        self._is_counted = False  # Whether the references to the owner tell if the program can reach the memory.
        self.is_replayed = False  # Whether a block of commands writes the storage.
        self._known = Raw(self.memory)  # What the ranks have.
        self.are_apart = False  # Whether they have written different values.
        self._aliases = weakref.ref(shard.aliases)
        mirrors, name = shard.aliases.lane.engine.mirrors, shard.aliases.storage
        mirrors.setdefault(name, []).append(self)
        weakref.finalize(shard.aliases, mirrors.pop, name, None)

    def count_references(self, owner: Any) -> None:
        self.memory.owner, self._is_counted = owner, True
        if not isinstance(owner, torch.Tensor):
            self._storage = None  # It refers to the owner.

    @property
    def is_unused(self) -> bool:
        return self._is_counted and max(sys.getrefcount(self.memory), sys.getrefcount(self.memory.owner)) <= _UNSHARED

    def _command(self, kind: int, via: Shard | Aliases, function: Any, *args: Any, raw: Any = ()) -> Any:
        call = Call("a shared array", Packer((function, (_INPUT, *args), {}), lambda _: 0).data, raw=raw)
        lane, site = _aliases_of(via).lane, sites.here()
        return kind, lane.id, new_number(), site, [via.ref if isinstance(via, Shard) else min(via.refs)], (), (), call

    def send(self, shard: Shard | None, start: int = 0, stop: int = sys.maxsize) -> bool:
        """Give the ranks a range of the storage if the script has changed it, and say if it has."""
        if self._storage and self._storage.data_ptr() != self._was_at:
            raise RuntimeError(
                "The script has resized or moved an ordinary tensor that shares its memory with a distributed tensor. "
                "Give the mesh a copy, as with tensor.to(device, copy=True)."
            )
        start, stop = max(start - self.start, 0), max(min(stop, self.stop) - self.start, 0)
        now, via = memoryview(self.memory).cast("B")[start:stop], shard or self._aliases()
        if not now or self._known.startswith(now, start) or via is None or (aliases := _aliases_of(via)).no_read:
            return False
        if self.are_apart or aliases.no_write or (active.block and active.block.engine):
            why = "the ranks have written different values to" if self.are_apart else "a borrow or a block now uses"
            raise RuntimeError(
                "The script has changed a NumPy array or a tensor that shares its memory with a distributed tensor, "
                f"which {why}. Give the mesh a copy, as with torch.tensor(array)."
            )
        engine = aliases.lane.engine
        engine.queue.append(self._command(CALL, via, _write, self.start + start, raw=(Raw(now),)))
        engine.room -= len(now) // 4096
        self._known[start:stop] = now
        return True

    def receive(self, shard: Shard | None) -> None:
        """Wait for what the ranks have written."""
        via = shard or self._aliases()
        if self.are_apart or via is None or (aliases := _aliases_of(via)).no_read:
            return
        engine = aliases.lane.engine
        engine.send()
        first, *others = engine.backend.ask(self._command(FETCH, via, read, self.start, self.stop), list)._result()
        self.are_apart = any(other != first for other in others)
        if not self.are_apart:
            self._known[:] = memoryview(self.memory).cast("B")[:] = first


def _aliases_of(via: Shard | Aliases) -> Aliases:
    return via.aliases if isinstance(via, Shard) else via


class Mirrors(dict[Any, list[Mirror]]):
    """An engine's, by storage."""

    def before(self, inputs: Sequence[Shard], writes: bool) -> None:
        for shard in inputs:
            for mirror in self.get(shard.aliases.storage, ()):
                self._send(shard.aliases.storage, mirror, shard, () if writes else shard.meta.spec.extent())

    def after(self, mutated: Sequence[Shard]) -> None:
        for storage, shard in {shard.aliases.storage: shard for shard in mutated}.items():
            for mirror in self.get(storage, ()):
                if active.block:
                    mirror.is_replayed = True
                else:
                    mirror.receive(shard)

    def before_block(self) -> None:
        for storage, mirrors in list(self.items()):
            for mirror in mirrors:
                self._send(storage, mirror, None, ())

    def after_block(self) -> None:
        for mirror in [mirror for mirrors in list(self.values()) for mirror in mirrors if mirror.is_replayed]:
            mirror.receive(None)

    def _send(self, storage: Any, mirror: Mirror, shard: Shard | None, extent: Sequence[int]) -> None:
        is_last = mirror.is_unused
        others = [other for other in self.get(storage, ()) if other is not mirror]
        if mirror.send(shard, *() if is_last else extent):
            for other in others:
                other.send(shard)
                other.receive(shard)
        if is_last:
            self.update({storage: others}) if others else self.pop(storage, None)
