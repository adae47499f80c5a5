"""`compile`: when a function is recorded, when a recording is replayed, and when the function simply runs.

A run may be replayed if it has left Python's state as it found it, and only while that state stays so. The gradients
of the tensors in the state are the exception. They are further parameters and results of the recording.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from monarch_hpc.tensor.api import surroundings
from monarch_hpc.tensor.base import call_sites, flags
from monarch_hpc.tensor.base.active import active, locally, setting
from monarch_hpc.tensor.compile.guards import Guards, is_handle, plain_key, shared_generators
from monarch_hpc.tensor.compile.recording import Program, Recorder, coalescing
from monarch_hpc.tensor.engine.checks import misuse
from monarch_hpc.tensor.engine.shards import Shard, aliases_of, shard_of, shards_of
from monarch_hpc.tensor.payload import Packer
from monarch_hpc.tensor.values.propagation import split
from monarch_hpc.tensor.values.tensor import Tensor
from monarch_hpc.tensor.worker.outcomes import version_of
from monarch_hpc.torch_internals import hashable, tree_flatten, tree_leaves

_MOST_SIGNATURES, _MOST_VARIANTS = 256, 8
_MOST_MISSES = 8  # After so many recordings in a row with no replay, it records ever more rarely.
_LONGEST_PAUSE = 64


def _modes() -> Any:
    return (
        active.mesh,
        active.stream,
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        repr(flags.current()),
        surroundings.autocasts(),
        surroundings.default_device(),
    )


def _layouts(tensors: Sequence[Any]) -> tuple[Any, ...]:
    """Return what a recording knows of its parameters. In place of a missing gradient is None."""
    first: dict[Any, int] = {}
    return tuple(
        one if one is None else (
            shard_of(one).meta,
            aliases_of(one).mesh_stream,
            first.setdefault(aliases_of(one).storage, index),
            one.requires_grad,
        )
        for index, one in enumerate(tensors)
    )  # fmt: skip


def _grads(leaves: list[Tensor]) -> list[Any]:
    with locally():
        return [leaf.grad for leaf in leaves]


def _refuse_grad(name: str, tensors: Sequence[Tensor]) -> None:
    if torch.is_grad_enabled() and (bad := {id(one): ("REQUIRES_GRAD", 0) for one in tensors if one.requires_grad}):
        raise misuse(name, tensors, {}, bad)


class _Arguments:
    def __init__(self, args: Any, kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs
        self.leaves, structure = tree_flatten((args, kwargs))
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]
        self.objects: list[Any] = []  # The leaves that have state to guard.
        self.identified: list[Any] = []  # Those that the signature knows by their id.
        with locally():
            keys = tuple(map(self._key, self.leaves))
            first: dict[int, int] = {}
            keys += tuple(first.setdefault(id(tensor), index) for index, tensor in enumerate(self.tensors))
            self.signature = hashable(structure), keys, _layouts(self.tensors), _modes()

    def _key(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and len(vars(leaf)) == 1 and not leaf.requires_grad:
            return None
        if key := plain_key(leaf):
            return key
        self.objects.append(leaf)
        kind: Any = type(leaf)
        if kind.__eq__ is not object.__eq__ and not isinstance(leaf, Tensor) and not is_handle(leaf):
            with contextlib.suppress(Exception):  # It holds a file, a lock or the like.
                if not (packed := Packer(leaf)).tensors and not packed.groups:
                    return hashlib.blake2b(packed.data).digest()
        self.identified.append(leaf)
        return id(leaf)

    def are_unchanged(self) -> bool:
        now = _Arguments(self.args, self.kwargs)
        return now.signature == self.signature and all(map(operator.is_, now.leaves, self.leaves))


@contextlib.contextmanager
def _hiding_values(tensors: list[Tensor], recorder: Recorder) -> Iterator[None]:
    """A recording must not rest on the values that the script happens to know, nor on casts that autocast has kept."""
    known = {aliases_of(one): aliases_of(one).constant for one in tensors}
    for aliases in known:
        aliases.constant = None
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.clear_autocast_cache()
    for aliases in known.keys() - {shard.aliases for shard in recorder.captured.values()} if recorder.is_whole else ():
        aliases.constant = known[aliases]


class _Variant:
    """A recording, and the state in which it holds."""

    program: Program
    is_verified = False

    def __init__(self, guards: Guards, arguments: _Arguments) -> None:
        self.guards = guards
        with locally():
            self._leaves = [tensor for tensor in guards.tensors if tensor.is_leaf]
            self._layouts = _layouts([*arguments.tensors, *_grads(self._leaves)])

    def _parameters(self, arguments: _Arguments) -> list[Shard]:
        return [shard_of(one) for one in (*arguments.tensors, *_grads(self._leaves)) if one is not None]

    def fits(self, arguments: _Arguments) -> bool:
        with locally():
            if _layouts([*arguments.tensors, *_grads(self._leaves)]) != self._layouts:
                return False
        parameters = self._parameters(arguments) if self._pinned else []
        return all(parameters[index].ref == ref for index, ref in self._pinned)

    def record(self, name: str, function: Callable[..., Any], arguments: _Arguments) -> tuple[bool, Any]:
        """Run the function. Either keep its commands for `replay`, or send them and return its result."""
        recorder, parameters, grads = Recorder(), self._parameters(arguments), _grads(self._leaves)
        tensors, generators = [*arguments.tensors, *self.guards.tensors], shared_generators()
        used = [*tensors, *(grad for grad in grads if grad is not None)]
        with locally():
            shards, versions = shards_of(used), list(map(version_of, tensors))
        were_dropped = [shard.aliases.is_dropped for shard in shards]
        try:
            with setting("block", recorder):
                with _hiding_values(used, recorder):
                    result = function(*arguments.args, **arguments.kwargs)
                results, self._build = split(result, Tensor)
                _refuse_grad(name, results)
                changed = [(i, new) for i, new in enumerate(_grads(self._leaves)) if new is not grads[i]]
                made = [grad for _, grad in changed if grad is not None]
                is_repeatable = (
                    recorder.is_whole
                    and bool(recorder.mesh_streams)
                    and self.guards.check()[0]
                    and arguments.are_unchanged()
                    and shards == shards_of(used)
                    and were_dropped == [shard.aliases.is_dropped for shard in shards]
                    and generators == shared_generators()
                    and not any(one.requires_grad for one in (*results, *made))
                    and all(isinstance(leaf, Tensor) or plain_key(leaf) for leaf in tree_leaves(result))
                )
                if is_repeatable:
                    self.program = Program(name, recorder, parameters, [*results, *made])
            if not is_repeatable:
                recorder.send()
                return False, result
            with locally():
                self._mutated = [index for index, one in enumerate(tensors) if version_of(one) != versions[index]]
                for index, _ in changed:
                    self._leaves[index].grad = grads[index]
            recorder.discard(call_sites.here())
        except BaseException:
            recorder.discard(call_sites.here())  # Ctrl-C may have cut the one above short.
            raise
        self._count, self._changed = len(results), [(index, grad is not None) for index, grad in changed]
        # The function may have reached these parameters in another way too, so only they can take their places.
        held = {shard.aliases.storage for shard in (*self.program.captured, *shards_of(self.guards.tensors))}
        self._pinned = [(index, shard.ref) for index, shard in enumerate(parameters) if shard.aliases.storage in held]
        return True, None

    def outline(self) -> list[tuple[Any, int]]:
        result = tree_leaves(self._build([None] * self._count))
        return [*self.program.outline(), ((plain_key(tuple(result)), self._changed), 0)]

    def replay(self, arguments: _Arguments) -> Any:
        outputs, tensors = self.program.replay(self._parameters(arguments)), [*arguments.tensors, *self.guards.tensors]
        grads = iter(outputs[self._count :])
        with locally():
            torch.autograd.graph.increment_version([tensors[index] for index in self._mutated])
            for index, is_set in self._changed:
                self._leaves[index].grad = next(grads) if is_set else None
        return self._build(outputs[: self._count])


class _Signature:
    """The recordings for one kind of arguments."""

    def __init__(self, arguments: _Arguments, forget: Callable[[Any], Any]) -> None:
        self.variants: list[_Variant] = []
        self._misses = self._pause = 0
        self._watchers = [weakref.ref(one, forget) for one in arguments.identified]  # Their ids will be used again.

    def find(self, arguments: _Arguments) -> _Variant | None:
        for variant in list(self.variants):
            is_same, may_return = variant.guards.check()
            if is_same and variant.fits(arguments):
                self._misses = self._pause = 0
                self.variants.sort(key=lambda other: other is not variant)
                return variant
            if not may_return:  # It would only keep old tensors alive.
                self.variants.remove(variant)
        return None

    def is_worth_recording(self) -> bool:
        if self._pause:
            self._pause -= 1
            return False
        self._misses += 1
        self._pause = min(max(self._misses - _MOST_MISSES, 0) ** 2, _LONGEST_PAUSE)
        return True


class _Compiled:
    def __init__(self, function: Callable[..., Any], verify: bool) -> None:
        self._function, self._verify = function, verify
        self._name = getattr(function, "__qualname__", type(function).__qualname__)
        self._signatures: dict[Any, _Signature] = {}

    def _signature(self, arguments: _Arguments) -> _Signature | None:
        key, known = arguments.signature, self._signatures
        if key not in known:
            if not all(type(one).__weakrefoffset__ for one in arguments.identified):
                return None
            if len(known) >= _MOST_SIGNATURES:
                known.pop(next(iter(known)), None)
            known[key] = _Signature(arguments, lambda _: known.pop(key, None))
        return known[key]

    def call(self, args: Any, kwargs: Any) -> Any:
        if local := {id(one): ("LOCAL_TENSOR", 0) for one in tree_leaves((args, kwargs)) if type(one) is torch.Tensor}:
            raise misuse(self._name, args, kwargs, local)
        arguments = _Arguments(args, kwargs)
        _refuse_grad(self._name, arguments.tensors)
        signature = self._signature(arguments)
        found = signature.find(arguments) if signature else None
        if found and (found.is_verified or not self._verify):
            return found.replay(arguments)
        if signature and (found or signature.is_worth_recording()):
            guards = found.guards if found else Guards(self._function, arguments.objects)
            if guards.is_complete:
                return self._record(signature, found, _Variant(guards, arguments), arguments)
        with coalescing():
            result = self._function(*args, **kwargs)
            _refuse_grad(self._name, split(result, Tensor)[0])
        return result

    def _record(self, signature: _Signature, earlier: _Variant | None, variant: _Variant, arguments: _Arguments) -> Any:
        is_kept, result = variant.record(self._name, self._function, arguments)
        if earlier and is_kept:
            _compare(self._name, earlier.outline(), variant.outline())
            earlier.is_verified = True
        elif earlier:
            signature.variants.remove(earlier)
        elif is_kept:
            signature.variants = [variant, *signature.variants[: _MOST_VARIANTS - 1]]
        return (earlier or variant).replay(arguments) if is_kept else result


def compile(fn: Callable[..., Any] | None = None, verify: bool = True) -> Any:
    """Record a function's commands, and replay them without running its Python while all that it reads is the same.

    Args:
        verify: Record again at the first reuse, and raise if the commands differ.
    """
    if fn is None:
        return functools.partial(compile, verify=verify)
    recordings = _Compiled(fn, verify)

    @functools.wraps(fn, updated=())
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs) if active.block else recordings.call(args, kwargs)

    return compiled


def _compare(name: str, first: list[tuple[Any, int]], second: list[tuple[Any, int]]) -> None:
    for (one, one_site), (other, other_site) in zip([*first, (None, 0)], [*second, (None, 0)], strict=False):
        if one != other:
            raise RuntimeError(
                f"The second run of {name} diverges from the first, so it cannot be replayed. Pass what changes as an "
                f"argument.\nThe first run was at:\n{call_sites.text(one_site)}"
                f"The second was at:\n{call_sites.text(other_site)}"
            )
