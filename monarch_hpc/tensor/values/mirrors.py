"""Memory of the script that a distributed tensor seems to share, as after `torch.from_numpy` or `Tensor.numpy`.

Before the ranks read the tensor, they get what the script has written to that memory. After they have written the
tensor, the script waits for the new values. This ends when the program can no longer reach the memory.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from monarch_hpc import torch_internals
from monarch_hpc.extension.encoding import memory_at
from monarch_hpc.extension.futures import wait
from monarch_hpc.tensor.base import call_sites
from monarch_hpc.tensor.base.active import active, locally
from monarch_hpc.tensor.commands import CALL, FETCH, Call, Raw
from monarch_hpc.tensor.engine.shards import Shard, new_number
from monarch_hpc.tensor.payload import Packer

_ADVICE = "its memory with a distributed tensor. Give the mesh a copy, as with torch.tensor(array)."
_UNSHARED = 2  # The references to an object from one attribute, and from the argument of `getrefcount`.


@functools.cache
def _input() -> torch.Tensor:
    """Return what stands for the one input of a call."""
    with locally():
        return torch.empty(0, device="cpu")


def _bytes(tensor: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())[start:stop]


def _read(tensor: torch.Tensor, start: int, stop: int) -> Raw:
    data = Raw(stop - start)
    torch.frombuffer(data, dtype=torch.uint8).copy_(_bytes(tensor, start, stop))
    return data


def _write(tensor: torch.Tensor, start: int, data: Raw) -> None:
    _bytes(tensor, start, start + len(data)).copy_(torch.frombuffer(data, dtype=torch.uint8))


class MemoryMirror:
    """Memory for all of one storage, of which a range stands for the ranks' bytes."""

    def __init__(self, shard: Shard, address: int, size: int, owner: Any, start: int = 0, stop: int | None = None):
        self.memory: Any = memory_at(address, size, owner).obj
        self.start, self.stop = start, size if stop is None else stop
        self.is_behind = False  # Whether the ranks may have written what the script has not seen.
        self._are_apart = False  # Whether they have written different values.
        self._known = Raw(self._now())  # What they have.
        self._was_at = torch.is_storage(owner) and owner.data_ptr()  # A local tensor may move its memory.
        self._block = active.block  # The latest that has used the storage.
        aliases = shard.aliases.lender or shard.aliases
        aliases.constant = None
        mirrors = aliases.mesh_stream.engine.mirrors
        mirrors[aliases.storage] = self
        self.end = weakref.finalize(aliases, mirrors.pop, aliases.storage, None)

    def _now(self) -> memoryview:
        return memoryview(self.memory).cast("B")[self.start : self.stop]

    @property
    def is_unused(self) -> bool:
        if max(sys.getrefcount(self.memory), sys.getrefcount(self.memory.owner)) > _UNSHARED:
            return False
        owner = self.memory.owner
        return not torch.is_storage(owner) or (owner.resizable() and torch_internals.is_unused(owner))

    def _command(self, kind: int, shard: Shard, function: Any, *args: Any, raw: Any = ()) -> Any:
        call = Call("a shared array", Packer((function, (_input(), *args), {}), lambda _: 0).data, raw=raw)
        return kind, shard.aliases.mesh_stream.id, new_number(), call_sites.here(), [shard.ref], (), (), call

    def send(self, shard: Shard, start: int = 0, stop: int = sys.maxsize) -> None:
        """Give the ranks a range of the storage, if the script has changed it."""
        if torch.is_storage(owner := self.memory.owner) and owner.data_ptr() != self._was_at:
            raise RuntimeError(f"The script has resized or moved a tensor that shares {_ADVICE}")
        if self.is_behind:
            self.receive(shard)
        start, stop = max(start - self.start, 0), max(stop - self.start, 0)
        earlier, self._block = self._block, active.block
        if not (now := self._now()[start:stop]) or self._known.startswith(now, start):
            return
        if self._are_apart or shard.aliases.no_write:
            why = "The ranks have written other values to it" if self._are_apart else "A borrow holds it"
            raise RuntimeError(f"The script has changed a NumPy array or a tensor that shares {_ADVICE} {why}.")
        if earlier and earlier is active.block:
            earlier.release()
        engine = shard.aliases.mesh_stream.engine
        engine.queue.append(self._command(CALL, shard, _write, self.start + start, raw=(Raw(now),)))
        engine.room -= len(now) // 4096
        self._known[start : start + len(now)] = now

    def receive(self, shard: Shard, start: int = sys.maxsize, stop: int = 0) -> bool:
        """Wait for the ranks' bytes, and for those of a further range. Say if they agree, and so are the memory's."""
        if self._are_apart and not stop:
            self.is_behind = False
            return False
        start, stop, engine = min(start, self.start), max(stop, self.stop), shard.aliases.mesh_stream.engine
        if active.block:
            active.block.release()
        engine.send()
        first, *others = wait(engine.backend.ask(self._command(FETCH, shard, _read, start, stop), list))
        is_agreed = all(other == first for other in others)
        if is_agreed and self._known.startswith(self._now()):
            memoryview(self.memory).cast("B")[start:stop] = first
            self.start, self.stop, self._known, self._are_apart = start, stop, first, False
        else:  # Where only the script has written, it will be sent.
            self._are_apart |= not all(one.startswith(self._known, self.start - start) for one in (first, *others))
        self.is_behind = False
        return is_agreed


class MemoryMirrors(dict[Any, MemoryMirror]):
    """An engine's, by storage."""

    def before(self, inputs: Sequence[Shard], mutated: Sequence[Shard]) -> None:
        """`mutated` are those that may be."""
        for shard in inputs:
            if mirror := self.get(shard.aliases.storage):
                is_last, spec = mirror.is_unused, shard.meta.spec
                mirror.send(shard, *() if is_last or mutated or spec.has_unknown_offset else spec.extent())
                if shard.aliases.origin:
                    shard.aliases.origin.check_unchanged()
                if is_last:
                    mirror.end()
        for shard in mutated:
            if mirror := self.get(shard.aliases.storage):
                mirror.is_behind = True

    def after(self, mutated: Sequence[Shard]) -> None:
        for shard in mutated:
            if (mirror := self.get(shard.aliases.storage)) and mirror.is_behind:
                mirror.receive(shard)
