"""The controller's record of each distributed tensor: where it is, what it aliases, and what may be done with it."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from monarch_hpc.extension.futures import Future
from monarch_hpc.shape import shape_of
from monarch_hpc.tensor import commands as kinds
from monarch_hpc.tensor.base import call_sites
from monarch_hpc.tensor.base.active import active
from monarch_hpc.tensor.commands import Call, Effect, MeshStreamId, Spec, layout_of
from monarch_hpc.tensor.engine.fakes import Meta, OutputMeta

if TYPE_CHECKING:
    from monarch_hpc.tensor.engine.client import Engine

_NO_MESH = (
    "Ops and remote functions with no distributed tensor require an active device mesh. Use `with mesh.activate():`."
)
_EFFECTS = {kinds.LEND: Effect.FLAGS, kinds.REPLAY: Effect.FLAGS}
new_number = itertools.count(1).__next__

# The record behind a `Tensor`, and its parts. The path of an op reads the attribute itself, which is faster.
shard_of: Callable[[Any], Shard] = operator.attrgetter("_shard")
aliases_of: Callable[[Any], Aliases] = operator.attrgetter("_shard.aliases")
spec_of: Callable[[Any], Spec] = operator.attrgetter("_shard.meta.spec")


class MeshStream:
    """One stream on one mesh."""

    __slots__ = ("engine", "id", "mesh", "stream")

    def __init__(self, mesh: Any, stream: Any) -> None:
        self.engine: Engine = mesh.client
        self.mesh, self.stream = mesh, stream
        self.id: MeshStreamId = (layout_of(shape_of(mesh)), stream._number, stream.name)

    def issue(
        self, kind: int, inputs: Sequence[Shard], outputs: Sequence[Shard], mutated: Sequence[Shard], detail: Any
    ) -> None:
        """Queue a command other than an op, with the stack of the caller's caller."""
        effect = detail.effect if kind == kinds.CALL else _EFFECTS.get(kind, Effect.READS)
        self.engine.issue(kind, self, call_sites.here(3), inputs, outputs, mutated, detail, effect)

    def ask(self, inputs: Sequence[Shard], call: Call, guess: Callable[[], Any]) -> Future[list[Any]]:
        """Run a function, and give the answers of the ranks that run it. With no workers, `guess` makes them."""
        return self.engine.ask(self, call_sites.here(), inputs, call, guess)


def mesh_stream_of(mesh: Any, stream: Any) -> MeshStream:
    if mesh is None:
        raise TypeError(_NO_MESH)
    return mesh._mesh_streams.get(stream) or mesh._mesh_streams.setdefault(stream, MeshStream(mesh, stream))


def active_mesh_stream() -> MeshStream:
    return mesh_stream_of(active.mesh, active.stream)


class Aliases:
    """The shards of one storage on one mesh stream, and what may be done with them."""

    no_write: tuple[str, int] | None = None  # Like `no_read`.
    loans = 0
    is_read_only = False
    lender: Aliases | None = None  # If these are borrowed, the first owner's.
    copies: Any = ()  # The aliases of copies that in local torch would be views of these.
    is_fixed = False  # Whether its size is, as after it was shared with NumPy.
    is_pinned = False  # As the script sees it.
    origin: Any = None  # The `LocalOrigin` of the one that a local tensor's `to()` gave.
    constant: Any = None  # A local copy of a 0-d tensor that is known to be the same on all ranks.

    def __init__(self, mesh_stream: MeshStream, storage: Any) -> None:
        self.mesh_stream, self.storage = mesh_stream, storage
        # Every op reads these, and Python is quicker to find them here than in the class.
        self.no_read: tuple[str, int] | None = None  # The code of the error, and the site of its cause.
        self.has_inference = False  # Whether any tensor over these has been an inference tensor.
        self.numbers: dict[int, None] = {}  # Of the live shards. Unlike a set, the garbage collector skips it.

    def drop(self, site: int) -> None:
        if not self.is_dropped:
            self.no_read = self.no_write = ("DROPPED", site)
            numbers, self.numbers = self.numbers, {}
            refs = tuple((number, self.storage) for number in numbers)
            self.mesh_stream.engine.post((kinds.FREE, self.mesh_stream.id, 0, 0, refs, (), (), None))

    @property
    def is_dropped(self) -> bool:
        return self.no_read is not None and self.no_read[0] == "DROPPED"


class Shard:
    """One tensor on each rank, which lives as long as this does. Its layout never changes."""

    __slots__ = ("__weakref__", "aliases", "meta", "ref")

    def __init__(self, meta: Meta, mesh_stream: MeshStream, aliases: Aliases | None = None) -> None:
        number = new_number()
        self.meta = meta
        self.aliases = aliases = aliases or Aliases(mesh_stream, number)
        self.ref = (number, aliases.storage)
        aliases.numbers[number] = None

    def __del__(self, kind: int = kinds.FREE) -> None:
        aliases, ref = self.aliases, self.ref
        if aliases.numbers.pop(ref[0], True) is None:
            mesh_stream = aliases.mesh_stream
            mesh_stream.engine.post((kind, mesh_stream.id, 0, 0, (ref,), (), (), None))

    @property
    def constant(self) -> Any:
        """A local copy of its one element, if the script knows that all ranks have it."""
        aliases, spec = self.aliases, self.meta.spec
        if (constant := aliases.constant) is None or spec.dtype is not constant.dtype or spec.conj or spec.neg:
            return None
        is_whole = spec.extent() == (0, constant.nbytes) if spec.size else not spec.offset
        return constant if is_whole and aliases.storage not in aliases.mesh_stream.engine.mirrors else None

    def disown(self, site: int) -> None:
        """Drop a shard that the workers do not have, and leave its aliases alone."""
        self.aliases.numbers.pop(self.ref[0], None)
        self.aliases = Aliases(self.aliases.mesh_stream, self.aliases.storage)
        self.aliases.has_inference = True
        self.aliases.no_read = self.aliases.no_write = ("DROPPED", site)


def shards_of(tensors: Iterable[Any]) -> list[Shard]:
    return list(map(shard_of, tensors))


def new_shards(outputs: Sequence[OutputMeta], mesh_stream: MeshStream, inputs: Sequence[Shard]) -> list[Shard]:
    shards = list(inputs)
    for meta, source in outputs:
        shards.append(Shard(meta, mesh_stream, shards[source].aliases if source >= 0 else None))
    return shards[len(inputs) :]
