"""Remote functions, and fetches."""

from __future__ import annotations

import functools
import hashlib
import pkgutil
import sys
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import cloudpickle
import torch

from monarch_hpc.actor import Future, ValueMesh
from monarch_hpc.extension.encoding import is_importable
from monarch_hpc.extension.futures import following, then, wait
from monarch_hpc.keywords import by_name_too
from monarch_hpc.shape import shape_of
from monarch_hpc.tensor.api import bytecode, surroundings
from monarch_hpc.tensor.base.active import active, locally
from monarch_hpc.tensor.commands import Effect
from monarch_hpc.tensor.engine.shards import shard_of
from monarch_hpc.tensor.values import propagation
from monarch_hpc.tensor.values.invocation import Invocation
from monarch_hpc.tensor.values.propagation import Prediction
from monarch_hpc.tensor.values.tensor import Tensor, zeros_for
from monarch_hpc.tensor.worker import outcomes
from monarch_hpc.torch_internals import tree_leaves

_MOST_SIGNATURES = 4096


class ByName(NamedTuple):
    """A function that only the workers import."""

    path: str

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function = _imported(self.path)
        return (function.function if isinstance(function, Remote) else function)(*args, **kwargs)


_imported = functools.cache(pkgutil.resolve_name)


def _resolve_path(function: Any) -> Any:
    return ByName(function) if isinstance(function, str) else None


def _resolve_decorated(function: Any) -> Any:
    """`@remote` has taken the function's name in its module, so pickle would not find it there."""
    module, name = getattr(function, "__module__", None) or "__main__", getattr(function, "__qualname__", "")
    by_value = any(f"{module}.".startswith(f"{other}.") for other in cloudpickle.list_registry_pickle_by_value())
    found = getattr(sys.modules.get(module), name, None)
    is_decorated = isinstance(found, Remote) and found.function is function
    return ByName(f"{module}:{name}") if is_decorated and module != "__main__" and not by_value else None


def _resolve_callable(function: Any) -> Any:
    return function if callable(function) else None


# Rules that turn what `remote` was given into a picklable callable, or return None to pass.
function_resolvers: list[Callable[[Any], Any]] = [_resolve_path, _resolve_decorated, _resolve_callable]


def resolve(function: Any) -> Any:
    for rule in function_resolvers:
        if (resolved := rule(function)) is not None:
            return resolved
    raise TypeError(f'A remote function is a callable, or a path such as "package.module.name", not {function!r}.')


class Remote:
    """A function that runs on each rank. Make one with `remote`."""

    def __init__(self, function: Any, propagate: Any) -> None:
        resolve(function)
        if not (callable(propagate) or propagate in (None, "cached", "inspect", "mocked")):
            raise ValueError(f'propagate is a callable, "inspect", "cached" or None, not {propagate!r}.')
        if not isinstance(function, str):
            functools.update_wrapper(self, function, updated=())
        self.function, self.propagate = function, propagate
        self.name = function if isinstance(function, str) else getattr(function, "__qualname__", repr(function))
        if isinstance(function, FunctionType):
            surroundings.changed_globals(function)

    def _invocation(self, args: Any, kwargs: Any) -> Invocation:
        function = resolve(self.function)
        by_name = isinstance(self.function, FunctionType) and (type(function) is ByName or is_importable(function))
        # A propagator does not see the default device, and a trial run has no GPU.
        has_device = not callable(self.propagate) and active.mesh and active.mesh.client.has_workers
        around = (
            surroundings.autocasts(),
            surroundings.default_device() if has_device else None,
            surroundings.changed_globals(self.function) if by_name else (),
        )
        function = surroundings.Surrounded(function, *around) if any(around) else function
        return Invocation(self.name, function, args, kwargs)

    def rref(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the function on each rank, and return its result or what `propagate` predicts."""
        if active.mesh is None and (active.worker or active.stand_in):
            is_predicted = active.stand_in and callable(self.propagate)
            return (self.propagate if is_predicted else resolve(self.function))(*args, **kwargs)
        if self.propagate == "mocked":
            raise NotImplementedError('propagate="mocked" is not supported. Give a callable, "cached" or "inspect".')
        for arg in (*args, *kwargs.values()):
            if isinstance(arg, torch.Generator | torch.optim.Optimizer):
                raise TypeError(
                    f"{self.name} would get a copy of the {type(arg).__name__}, whose state would not advance. Use "
                    "it in the script, or keep one on the workers in an OpaqueRef."
                )
        invocation = self._invocation(args, kwargs)
        if callable(self.propagate) or self.propagate == "inspect":
            prediction = propagation.predict(self.propagate, invocation.tensors, args, kwargs)
            return prediction.issue(invocation, invocation.call)
        return self._learning(invocation)

    def _learning(self, invocation: Invocation) -> Any:
        """Wait for the first call of a signature, and for later ones unless shapes alone say what they return."""
        engine, key = invocation.mesh_stream.engine, _signature(invocation)
        known, is_new = engine.trials, key not in engine.trials
        if is_new and len(known) >= _MOST_SIGNATURES:
            del known[next(iter(known))]
        if not engine.has_workers:
            outcome = known[key] = known.get(key) or propagation.try_out(invocation)
            return Prediction.of(outcome).issue(invocation, invocation.call)
        if outcome := known.get(key):
            return Prediction.of(outcome).issue(invocation, invocation.through(outcomes.verified, self.name, outcome))
        result, outcome = propagation.run(invocation, watches=is_new)
        if is_new:
            is_tensors = all(isinstance(leaf, Tensor) for leaf in tree_leaves(result))
            is_steady = is_tensors and outcome.outputs and not outcome.reads_data
            known[key] = outcome if is_steady or (result is None and self._returns_nothing()) else None
        return result

    def _returns_nothing(self) -> bool:
        code = getattr(self.function, "__code__", None)
        return code is not None and not bytecode.facts_of(code).returns_value

    __call__ = rref

    def call(self, /, *args: Any, **kwargs: Any) -> Future[ValueMesh[Any]]:
        """Return a future of the real results over the active mesh, which may be a slice of the tensors' mesh."""
        return self._call(self._invocation(args, kwargs))

    def _call(self, invocation: Invocation) -> Future[ValueMesh[Any]]:
        whole = invocation.mesh_stream.mesh
        mesh = whole if active.mesh is None else active.mesh
        if mesh.client is not whole.client or not whole._holds(mesh):
            raise ValueError(f"The active mesh {mesh!r} is no slice of {whole!r}, where the arguments are.")
        answers = invocation.ask(mesh._layout, functools.partial(self._guess, invocation))
        return then(answers, functools.partial(ValueMesh, shape_of(mesh)))

    def call_one(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        invocation = self._invocation(args, kwargs)
        if len(mesh := invocation.mesh_stream.mesh if active.mesh is None else active.mesh) != 1:
            raise ValueError(f"call_one needs a mesh of one rank, but has {mesh.extent}. Slice it, or use call.")
        return then(self._call(invocation), lambda values: values.get(0))

    def _guess(self, invocation: Invocation) -> Any:
        if not callable(self.propagate):
            return None
        prediction = propagation.predict(self.propagate, invocation.tensors, invocation.args, invocation.kwargs)
        with locally():
            return prediction.build([spec.zeros("cpu") for spec in prediction.specs or ()])

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (resolve(self.function), self.name)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else functools.partial(self, instance)


def _received(function: Any, name: str) -> Remote:
    received = Remote(function, None)
    received.name = name
    return received


def _signature(invocation: Invocation) -> Any:
    """The payload has the other arguments, and the closure and globals of a function that travels by value."""
    digest = hashlib.blake2b(invocation.call.payload, digest_size=16).digest()
    tensors = tuple((shard_of(tensor).meta, tensor.requires_grad) for tensor in invocation.tensors)
    groups = tuple(group[1:] for group in invocation.call.groups)
    return digest, tensors, invocation.sharing, groups, invocation.mesh_stream.id[0], torch.get_default_dtype()


def remote(function: Any = None, *, propagate: Any = None) -> Any:
    """Make a callable, or a dotted path, a function that runs on each rank with shards for tensors.

    Args:
        propagate: How the controller learns the result. A callable is run on data-free stand-ins. "inspect" means that
            there is none. By default the script waits for the result, unless an earlier call tells what it will be.
    """
    return functools.partial(remote, propagate=propagate) if function is None else Remote(function, propagate)


@by_name_too
def call_on_shard_and_fetch(remote: Any, /, *args: Any, shard: Any = None, **kwargs: Any) -> Future[Any]:
    """Run a remote function on one rank, by default the first, and return a future of its real result."""
    remote = remote if isinstance(remote, Remote) else Remote(remote, None)
    invocation = remote._invocation(args, kwargs)
    answers = invocation.ask(invocation.rank_at(shard), functools.partial(remote._guess, invocation))
    return then(answers, lambda values: values[0])


def _listed(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
    return tensors


def fetch_shard(obj: Any, shard: dict[str, int] | None = None, **coordinates: int) -> Future[Any]:
    """Return a future of a pytree, with one rank's shard, on the CPU, in place of each distributed tensor."""
    found, build = propagation.split(obj, Tensor)
    invocation = Invocation("fetch_shard", _listed, found, {}, Effect.READS)
    mesh_stream, rank = invocation.mesh_stream, invocation.rank_at({**(shard or {}), **coordinates})
    answers = invocation.ask(rank, lambda: zeros_for(found))
    if found:
        return then(answers, lambda values: build(values[0]))
    streams = mesh_stream.engine.backend.catch_up(mesh_stream.id)
    return following(streams, lambda: (wait(streams), obj)[1])


def inspect(obj: Any, shard: dict[str, int] | None = None, **coordinates: int) -> Any:
    """`fetch_shard`, and wait for it."""
    return wait(fetch_shard(obj, shard, **coordinates))


def show(obj: Any, shard: dict[str, int] | None = None, **coordinates: int) -> None:
    """Print what `inspect` returns."""
    value = inspect(obj, shard, **coordinates)
    with locally():
        print(value)
