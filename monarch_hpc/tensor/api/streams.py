"""Streams, and the borrows through which they share tensors."""

from __future__ import annotations

import itertools
import warnings
from typing import Any

from monarch_hpc.keywords import aliases
from monarch_hpc.tensor.base import call_sites
from monarch_hpc.tensor.base.active import active
from monarch_hpc.tensor.commands import HANDOVER
from monarch_hpc.tensor.engine.checks import mesh_stream_for, misuse
from monarch_hpc.tensor.engine.shards import Aliases, Shard, mesh_stream_of, shard_of
from monarch_hpc.tensor.values.tensor import Tensor, wrap

_next_number = itertools.count().__next__  # `MAIN` is made first, and workers know it by its 0.


class _Activated:
    def __init__(self, stream: Stream) -> None:
        self._before, active.stream = get_active_stream(), stream

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        active.stream = self._before


class Stream:
    """A sequence of ops that run in order. On each worker it is a thread, with a CUDA stream of its own."""

    def __init__(self, name: str) -> None:
        self.name, self._number = name, _next_number()

    def activate(self) -> _Activated:
        return _Activated(self)

    @aliases(tensor="t")
    def borrow(self, t: Tensor, mutable: bool = False) -> tuple[Tensor, Borrow]:
        """Return a tensor on this stream with the same storage, and the borrow, which you must drop.

        Until then nobody writes to it; or, if it is `mutable`, only this stream has access.
        """
        owner = getattr(getattr(t, "_shard", None), "aliases", None)
        if mutable and owner and owner.loans:
            raise RuntimeError("This tensor is already lent, so it cannot be borrowed mutably. Drop that borrow first.")
        with _Activated(owner.mesh_stream.stream if owner else self):
            mesh_stream_for("borrow", [t], mutated=(0,) * mutable)
        borrow = Borrow(shard_of(t), self, mutable)
        return wrap(borrow._shard).requires_grad_(t.requires_grad), borrow  # type: ignore[return-value]

    def __repr__(self) -> str:
        return f"Stream({self.name!r})"


class Borrow:
    """One stream's use of another's tensor. Leaving its `with` drops it."""

    _is_open = False

    def __init__(self, lent: Shard, stream: Stream, mutable: bool) -> None:
        owner, site, lender = lent.aliases, call_sites.here(), lent.aliases.mesh_stream
        aliases = Aliases(mesh_stream_of(lender.mesh, stream), owner.storage)
        self._lent, self._shard, self._site = lent, Shard(lent.meta, aliases.mesh_stream, aliases), site
        self._owner, self._aliases, aliases.lender = owner, aliases, owner.lender or owner
        lender.engine.issue(HANDOVER, lender, site, [lent], [self._shard], (), aliases.mesh_stream.id)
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
        owner, mesh_stream = self._owner, self._aliases.mesh_stream
        self._aliases.drop(site)
        mesh_stream.engine.post((HANDOVER, mesh_stream.id, 0, site, (), (), (), owner.mesh_stream.id))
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
        if self._is_open and not self._owner.mesh_stream.engine.is_over:
            self._end(self._site)
            warnings.warn(f"A borrow was never dropped. It was made at:\n{call_sites.text(self._site)}", stacklevel=2)


MAIN = Stream("main")


def get_active_stream() -> Stream:
    return active.stream or MAIN  # It has no default before the first engine starts.
