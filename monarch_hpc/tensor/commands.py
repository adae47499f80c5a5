"""What the controller tells the workers, or the simulator. Nothing here has a thread, a socket or a clock.

A command is a plain tuple, because those pickle fastest:

    (kind, mesh stream, number, site, inputs, outputs, mutated, detail)

It runs on one stream of one mesh. Numbers give the one order in which all commands were issued, which keeps collectives
matched. The site names the controller's stack. If a command fails, or any of its inputs has, so do its outputs and the
storages of what it mutates. A tensor has failed on its mesh if it has on any rank of that.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import importlib
import itertools
import math
import operator
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from monarch_hpc import torch_internals
from monarch_hpc.shape import Shape, Slice

Ref = tuple[Any, Any]  # A shard's name, and its storage's.
Layout = tuple[tuple[str, ...], tuple[int, ...], tuple[int, ...], int]  # A mesh: names, sizes, strides and offset.
MeshStreamId = tuple[Layout, int, str]  # A mesh, and a stream's number and name.
Command = tuple[int, MeshStreamId, Any, int, Sequence[Ref], Sequence[Ref], Sequence[Ref], Any]

# Each kind, and its detail.
OP = 0  # A pickled `Recipe`, and the numbers that go in its slots.
FREE = 1  # None. The inputs are forgotten.
CALL = 2  # A `Call`.
REDUCE = 3  # A `Reduction`. A second input takes the result.
SEND = 4  # A `Transfer`.
HANDOVER = 5  # The mesh stream that waits for this one to get here, and then has the outputs as aliases of the inputs.
ALIAS = 6  # None. The last inputs become the outputs, and the others pass on only their failures.
LEND = 7  # A `Loan`.
DEFINE = 8  # A `Recording` that gets the command's number.
REPLAY = 9  # The recording's number.
FORGET = 10  # The number of a recording or a process group.
FETCH = 11  # A `Call`, whose ranks answer.
SET = 12  # A function and its arguments, which change the workers' state. It runs after and before all their streams.


UNKNOWN_OFFSET = 1 << 50  # An offset beyond any real one, which views of views keep.


class Effect(enum.IntEnum):
    """How much of the workers' state a command needs. Each includes the ones before it."""

    VIEWS = 0
    READS = 1  # The values of its inputs.
    FLAGS = 2  # Torch's flags, such as the default dtype.
    CALLS = 3  # The generators, as the user's code may.
    DRAWS_ON_GPU = 4
    DRAWS = 5


class Spec(NamedTuple):
    """All that is known of a tensor but its values."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: str
    storage_bytes: int
    conj: bool = False
    neg: bool = False

    @staticmethod
    def of(tensor: torch.Tensor) -> Spec:
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise NotImplementedError("A distributed tensor must be dense. Keep other kinds inside a remote function.")
        layout = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        device = "cuda" if tensor.device.type == "meta" else tensor.device.type
        nbytes = tensor.untyped_storage().nbytes()
        return Spec(*layout, tensor.dtype, device, nbytes, tensor.is_conj(), tensor.is_neg())

    def dense(self, size: Sequence[int]) -> Spec:
        """Return the spec of a new contiguous tensor of this dtype and device."""
        strides = itertools.accumulate([max(length, 1) for length in size[:0:-1]], operator.mul, initial=1)
        nbytes = math.prod(size) * self.dtype.itemsize
        return Spec(tuple(size), tuple(strides)[::-1][: len(size)], 0, self.dtype, self.device, nbytes)

    def over(self, storage: torch.Tensor) -> torch.Tensor:
        """Return a tensor like this one, which views a flat tensor of this dtype."""
        tensor = storage.as_strided(self.size, self.strides, self.offset)
        torch_internals.set_conj(tensor, self.conj)
        torch_internals.set_neg(tensor, self.neg)
        return tensor

    @property
    def has_unknown_offset(self) -> bool:
        """Whether it is a view whose offset only the ranks know."""
        return self.offset >= UNKNOWN_OFFSET

    def extent(self) -> tuple[int, int]:
        """Return the range of the storage's bytes over which the tensor lies."""
        last = sum((size - 1) * stride for size, stride in zip(self.size, self.strides, strict=True))
        return self.offset * self.dtype.itemsize, (self.offset + all(self.size) * (last + 1)) * self.dtype.itemsize

    def on_meta(self) -> torch.Tensor:
        return self.over(torch.empty(self.storage_bytes // self.dtype.itemsize, dtype=self.dtype, device="meta"))

    def zeros(self, device: str | None = None) -> torch.Tensor:
        count = self.storage_bytes // self.dtype.itemsize
        return self.over(torch.zeros(count, dtype=self.dtype, device=device or self.device))


def describe(outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> list[tuple[Spec, int]]:
    """Return the spec of each output, and the first input or output whose storage it shares, or -1."""
    first: dict[int, int] = {}
    for index, tensor in enumerate(inputs):
        first.setdefault(torch_internals.identity_of(tensor.untyped_storage()), index)
    found = []
    for index, tensor in enumerate(outputs, len(inputs)):
        spec, source = Spec.of(tensor), first.setdefault(torch_internals.identity_of(tensor.untyped_storage()), index)
        found.append((spec, -1 if source == index else source))
    return found


class Recipe(NamedTuple):
    """An op on inputs of certain specs. In `args` and `kwargs`, `(i,)` is the slot for the i-th input or number."""

    name: str  # With no dot, that of a function in `module`.
    module: str  # What to import, if the op is unknown.
    args: list[Any]
    kwargs: dict[str, Any]
    picks: tuple[int, ...]  # Where the first outputs are among the leaves of the op's result.
    reshaped: tuple[int, ...]  # The inputs whose layout the op changes. They are the last outputs.
    specs: tuple[Spec, ...]  # Of the outputs.
    default_dtype: torch.dtype | None  # Unused, since the flags have it. Stored histories need the field.
    no_grad: bool = False  # Whether its kernel must see that grad mode is off.


class Raw(bytearray):
    """The elements of a tensor. Unlike a pickle, they may travel in shared memory, or over plain TCP."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Raw, (pickle.PickleBuffer(self),)


class Call(NamedTuple):
    name: str
    payload: bytes  # The function and its arguments.
    groups: tuple[tuple[int, Layout, tuple[str, ...]], ...] = ()  # The number, mesh and dims of each process group.
    specs: tuple[Spec, ...] | None = None  # Of the outputs. None discards the result.
    ranks: Layout | None = None  # Those that run it, if not all.
    raw: tuple[Raw, ...] = ()  # The last positional arguments.
    effect: Effect = Effect.CALLS


class Reduction(NamedTuple):
    dims: tuple[str, ...]
    kind: str
    scatter: bool
    source: Spec
    result: Spec


class Transfer(NamedTuple):
    senders: Layout | None  # With None, only a failure travels.
    target: MeshStreamId
    spec: Spec


class Loan(NamedTuple):
    """The stream gives its inputs to actors on `ranks`, and waits until they are done."""

    ticket: int
    name: str
    ranks: Layout
    specs: tuple[Spec, ...] | None  # Of the outputs, if the endpoint's result stays on the workers.


class Recording(NamedTuple):
    parameters: tuple[Ref, ...]
    results: tuple[Ref, ...]
    commands: tuple[Command, ...]


class Failure(NamedTuple):
    """Of several, the least is the one to report."""

    number: float
    is_echo: bool  # A peer's failure has caused it.
    rank: int
    site: int
    text: str
    lost: int = -1  # The rank whose death is the cause.


def fill(template: list[Any], values: Sequence[Any]) -> list[Any]:
    """Put values in the slots of a `Recipe`'s arguments."""
    return [
        values[item[0]] if type(item) is tuple else fill(item, values) if type(item) is list else item
        for item in template
    ]


def fill_both(args: list[Any], kwargs: dict[str, Any], values: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    return fill(args, values), kwargs and dict(zip(kwargs, fill(list(kwargs.values()), values), strict=True))


def leaves(result: Any) -> list[Any]:
    """Flatten the result of an op."""
    return [leaf for part in result for leaf in leaves(part)] if isinstance(result, list | tuple) else [result]


def op_named(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), torch.ops)


@functools.lru_cache(8192)
def load_recipe(data: bytes) -> Recipe:
    return pickle.loads(data)


@functools.lru_cache(8192)
def prepare(data: bytes) -> tuple[Recipe, Callable[..., Any]]:
    """Return a recipe, and a function that runs it on the values for its slots."""
    recipe = load_recipe(data)
    is_ours = "." not in recipe.name
    op = (
        getattr(importlib.import_module(recipe.module), recipe.name)
        if is_ours
        else torch_internals.bare(_find_op(recipe))
    )
    if recipe.no_grad:
        op = torch.no_grad()(op)
    if any(spec.device == "cuda" for spec in recipe.specs):
        torch.cuda.init()  # A bare op would start CUDA behind torch's back, and so on GPU 0.
    if not recipe.kwargs and recipe.args == [(index,) for index in range(len(recipe.args))]:
        return recipe, op

    def run(*values: Any) -> Any:
        args, kwargs = fill_both(recipe.args, recipe.kwargs, values)
        return op(*args, **kwargs)

    def run_with_rest(*values: Any) -> Any:
        return op(*values, *rest)

    first = next((index for index, arg in enumerate(recipe.args) if arg != (index,)), len(recipe.args))
    rest = recipe.args[first:]
    return recipe, run if recipe.kwargs or not all(map(_is_constant, rest)) else run_with_rest


def _is_constant(item: Any) -> bool:
    return all(map(_is_constant, item)) if type(item) is list else type(item) in (int, bool)


def _find_op(recipe: Recipe) -> Any:
    with contextlib.suppress(AttributeError):
        return op_named(recipe.name)
    with contextlib.suppress(AttributeError, ModuleNotFoundError):
        importlib.import_module(recipe.module)
        return op_named(recipe.name)
    raise RuntimeError(
        f"This worker has no op {recipe.name}. Define it in a module that the workers can import, or load its library "
        "there with a remote() function."
    )


def layout_of(shape: Shape) -> Layout:
    ranks = shape.ndslice
    strides = tuple(stride if size > 1 else 1 for size, stride in zip(ranks.sizes, ranks.strides, strict=True))
    return tuple(shape.labels), tuple(ranks.sizes), strides, ranks.offset


def ranks_of(layout: Layout) -> Slice:
    return Slice(offset=layout[3], sizes=layout[1], strides=layout[2])


@functools.lru_cache(4096)
def place_in(layout: Layout, rank: int) -> dict[str, int] | None:
    """Return a rank's coordinates, if it is in the mesh."""
    ranks = ranks_of(layout)
    return dict(zip(layout[0], ranks.coordinates(rank), strict=True)) if rank in ranks else None


@functools.lru_cache(1024)
def peers(layout: Layout, dims: tuple[str, ...], rank: int) -> tuple[int, ...]:
    """Return the ranks that differ from one only in `dims`, in row-major order over those."""
    place, axes = place_in(layout, rank), [layout[0].index(dim) for dim in dims]
    assert place is not None
    first = rank - sum(place[dim] * layout[2][axis] for dim, axis in zip(dims, axes, strict=True))
    return tuple(Slice(offset=first, sizes=[layout[1][a] for a in axes], strides=[layout[2][a] for a in axes]))


@functools.lru_cache(256)
def routes(source: Layout, senders: Layout | None, target: Layout) -> list[tuple[int, tuple[int, ...], bool]]:
    """Return each sending rank, those that it sends to, and whether it sends data or only word of a failure."""
    receivers: dict[int, list[int]] = {}
    targets = list(ranks_of(target))
    if senders:
        steps = dict(zip(senders[0], senders[2], strict=True))
        for rank, place in zip(targets, itertools.product(*map(range, target[1])), strict=True):
            sender = senders[3] + sum(at * steps.get(name, 0) for name, at in zip(target[0], place, strict=True))
            receivers.setdefault(sender, []).append(rank)
    found, members = [], set(targets)
    for index, rank in enumerate(sorted(ranks_of(source))):
        witness = rank if rank in members else targets[index % len(targets)]
        found.append((rank, tuple(receivers.get(rank, [witness])), rank in receivers))
    return found


def expand(recording: Recording, replay: Command) -> Iterator[Command]:
    """Yield the commands of one replay. What they make gets names of its own, for replays may overlap."""
    _, _, number, _, arguments, results, _, _ = replay
    known = dict(zip((*recording.parameters, *recording.results), (*arguments, *results), strict=True))
    storages = {recorded[1]: actual[1] for recorded, actual in known.items()}
    count = len(recording.commands)
    for index, (kind, mesh_stream, _, site, inputs, outputs, mutated, detail) in enumerate(recording.commands):
        inputs = tuple(map(known.get, inputs, inputs))
        for ref in outputs:
            if ref not in known:
                if ref[0] == ref[1]:  # The first shard of a storage has its name.
                    storages.setdefault(ref[1], (number, ref[1]))
                known[ref] = ((number, ref[0]), storages.get(ref[1], ref[1]))
        outputs, mutated = tuple(map(known.get, outputs, outputs)), tuple(map(known.get, mutated, mutated))
        yield kind, mesh_stream, number + index / count, site, inputs, outputs, mutated, detail
