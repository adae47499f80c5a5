"""Streams, and the borrows through which they share tensors."""

from __future__ import annotations

import warnings
from typing import Any

from monarch_hpc.tensor.base import call_sites
from monarch_hpc.tensor.commands import HANDOVER
from monarch_hpc.tensor.engine.checks import lane_for, misuse
from monarch_hpc.tensor.engine.client import Active, Aliases, Shard, active, new_number, setting, thread_key_of
from monarch_hpc.tensor.values.tensor import Tensor, wrap


class _Activated:
    def __init__(self, stream: Stream) -> None:
        self._before, active.stream = active.stream, stream

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        active.stream = self._before


class Stream:
    """A sequence of ops that run in order. On each worker it is a thread, with a CUDA stream of its own."""

    def __init__(self, name: str) -> None:
        self.name, self._number = name, new_number()

    def activate(self) -> _Activated:
        return _Activated(self)

    def borrow(self, tensor: Tensor, mutable: bool = False) -> tuple[Tensor, Borrow]:
        """Return a tensor on this stream with the same storage, and the borrow, which you must drop.

        Until then nobody writes to it; or, if it is `mutable`, only this stream has access.
        """
        owner = getattr(getattr(tensor, "_shard", None), "aliases", None)
        if mutable and owner and owner.loans:
            raise RuntimeError("This tensor is already lent, so it cannot be borrowed mutably. Drop that borrow first.")
        with setting("stream", owner.lane.stream if owner else self):
            lane_for("borrow", [tensor], mutated=(0,) * mutable)
        borrow = Borrow(tensor._shard, self, mutable)
        return wrap(borrow._shard).requires_grad_(tensor.requires_grad), borrow  # type: ignore[return-value]

    def __repr__(self) -> str:
        return f"Stream({self.name!r})"


class Borrow:
    """One stream's use of another's tensor. Leaving its `with` drops it."""

    _is_open = False

    def __init__(self, lent: Shard, stream: Stream, mutable: bool) -> None:
        owner, site = lent.aliases, call_sites.here()
        aliases = Aliases(thread_key_of(owner.lane.mesh, stream), owner.storage)
        self._lent, self._shard, self._site = lent, Shard(lent.meta, aliases.lane, aliases), site
        self._owner, self._aliases, aliases.lender = owner, aliases, owner.lender or owner
        owner.lane.engine.issue(HANDOVER, owner.lane, site, [lent], [self._shard], (), aliases.lane.id)
        owner.loans += 1
        owner.constant = None
        owner.no_write = owner.no_write or ("MUTATING_BORROW", site)
        if mutable:
            owner.no_read = ("BORROWED", site)
        else:
            aliases.no_write = ("MUTATING_BORROW", site)
            aliases.is_read_only = True
        self._is_open = True

    def drop(self) -> None:
        """Drop the borrowed tensor and its views, and make the lender's stream wait for the borrower."""
        if self._is_open and self._aliases.loans:
            tensor = wrap(self._shard)
            raise misuse("drop", [tensor], {}, {id(tensor): ("BORROWED", self._site)})
        self._end(call_sites.here())

    def _end(self, site: int) -> None:
        if not self._is_open:
            return
        self._is_open = False
        owner, lane = self._owner, self._aliases.lane
        self._aliases.drop(site)
        lane.engine.post((HANDOVER, lane.id, 0, site, (), (), (), owner.lane.id))
        owner.loans -= 1
        if not owner.loans and not owner.is_dropped:
            owner.no_read = None
            owner.no_write = owner.no_write if owner.is_read_only else None
        del self._lent

    def __enter__(self) -> Borrow:
        return self

    def __exit__(self, *error: Any) -> None:
        self.drop()

    def __del__(self) -> None:
        if self._is_open and not self._owner.lane.engine.is_over:
            self._end(self._site)
            warnings.warn(f"A borrow was never dropped. It was made at:\n{call_sites.text(self._site)}", stacklevel=2)


Active.stream = Stream("main")
Active.stream._number = 0


def get_active_stream() -> Stream:
    return active.stream
