"""Learning what a remote function returns and mutates: from a propagator, from its run, or from a trial run."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from monarch_hpc.extension.futures import wait
from monarch_hpc.tensor.base.active import active, locally, setting
from monarch_hpc.tensor.commands import CALL, FREE, Call, Spec, describe, peers
from monarch_hpc.tensor.engine.checks import mesh_stream_for
from monarch_hpc.tensor.engine.fakes import CUDA, OutputMeta, fake_mode, faking, meta_of
from monarch_hpc.tensor.engine.shards import MeshStream, Shard, new_number, new_shards, shard_of
from monarch_hpc.tensor.payload import Packer, unpack
from monarch_hpc.tensor.values.invocation import Invocation
from monarch_hpc.tensor.values.tensor import Tensor, rebind, wrap
from monarch_hpc.tensor.worker import outcomes
from monarch_hpc.tensor.worker.groups import GroupRegistry
from monarch_hpc.tensor.worker.outcomes import CallOutcome
from monarch_hpc.torch_internals import TorchDispatchMode, tree_flatten, tree_map_only, tree_unflatten, version_of


def split(tree: Any, kind: type) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """Return the leaves of one kind, and a function that builds the pytree with others in their places."""
    leaves, structure = tree_flatten(tree)
    places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, kind)]
    others = [None if isinstance(leaf, kind) else leaf for leaf in leaves]

    def build(values: Sequence[Any]) -> Any:
        given = dict(zip(places, values, strict=True))
        return tree_unflatten([given.get(index, leaf) for index, leaf in enumerate(others)], structure)

    return [leaves[index] for index in places], build


class Prediction(NamedTuple):
    outputs: list[OutputMeta] | None  # With None, the result is discarded.
    mutated: list[int]
    build: Callable[[Sequence[Any]], Any]
    reshaped: Sequence[int] = ()  # The inputs whose layout changes. They are the last outputs.

    @staticmethod
    def of(outcome: CallOutcome) -> Prediction:
        build = functools.partial(unpack, outcome.skeleton)
        return Prediction(_outputs(outcome.outputs), outcome.mutated, build, outcome.reshaped)

    @property
    def specs(self) -> tuple[Spec, ...] | None:
        return None if self.outputs is None else tuple(output.meta.spec for output in self.outputs)

    def mutated_of(self, name: str, tensors: list[Tensor], args: Any, kwargs: Any) -> list[Shard]:
        if self.mutated:
            mesh_stream_for(name, tensors, args, kwargs, self.mutated)
            torch.autograd.graph.increment_version([tensors[index] for index in self.mutated])
        return [shard_of(tensors[index]) for index in self.mutated]

    def instantiate(self, mesh_stream: MeshStream, inputs: list[Shard]) -> tuple[list[Shard], Any]:
        shards = new_shards(self.outputs or (), mesh_stream, inputs)
        return shards, self.build([wrap(shard) for shard in shards])

    def issue(self, invocation: Invocation, call: Call) -> Any:
        """Have the workers make the outputs with a call, and return the result."""
        mesh_stream, tensors = invocation.mesh_stream, invocation.tensors
        mutated = self.mutated_of(invocation.name, tensors, invocation.args, invocation.kwargs)
        outputs, result = self.instantiate(mesh_stream, invocation.shards)
        mesh_stream.engine.room -= len(call.payload) // 256
        call = call._replace(specs=self.specs)
        mesh_stream.issue(CALL, invocation.shards, outputs, mutated, call)
        for index in reversed(self.reshaped):
            rebind(tensors[index], outputs.pop())
        if active.block:
            active.block.kept += invocation.groups
        return result


def _outputs(described: list[tuple[Spec, int]]) -> list[OutputMeta]:
    return [OutputMeta(meta_of(spec), source) for spec, source in described]


class _OneGpu(TorchDispatchMode):
    """Whichever GPU a propagator names is the one where its stand-ins are."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (device := kwargs.get("device")) and device.type == "cuda":
            kwargs = {**kwargs, "device": CUDA}
        return op(*args, **kwargs)


def predict(propagate: Any, tensors: list[Tensor], args: Any, kwargs: Any) -> Prediction:
    """Run a propagator on fakes."""
    if propagate == "inspect":
        return Prediction(None, [], lambda _: None)
    with faking(), torch.inference_mode(False):
        fakes = {id(tensor): shard_of(tensor).meta.fake() for tensor in tensors}
        versions = [version_of(fake) for fake in fakes.values()]

        def stand_in(tensor: Tensor) -> torch.Tensor:
            if id(tensor) not in fakes:
                with locally():
                    fakes[id(tensor)] = shard_of(tensor).meta.fake()
            return fakes[id(tensor)]

        args, kwargs = tree_map_only(Tensor, stand_in, (args, kwargs))
        with setting("stand_in", stand_in), setting("mesh", None), fake_mode(), _OneGpu():
            made, build = split(propagate(*args, **kwargs), torch.Tensor)
        made = [stand_in(tensor) if isinstance(tensor, Tensor) else tensor for tensor in made]
        inputs = list(fakes.values())[: len(tensors)]
        mutated = [index for index, fake in enumerate(inputs) if version_of(fake) != versions[index]]
        return Prediction(_outputs(describe(made, inputs)), mutated, build)


def run_and_wait(name: str, function: Any, args: Any, kwargs: Any) -> Any:
    """Run a function once on each rank, and return its result, whose tensors stay there. The ranks must agree."""
    return run(Invocation(name, function, args, kwargs))[0]


def run(invocation: Invocation, watches: bool = False) -> tuple[Any, CallOutcome]:
    """Run an invocation and wait. Its tensors are parked on the workers until the script has named them."""
    mesh_stream, place = invocation.mesh_stream, (new_number(), None)
    if active.block:
        active.block.release()
    try:
        with setting("block", None):
            answers = mesh_stream.ask(invocation.shards, invocation.through(outcomes.park, place, watches), list)
            outcome = outcomes.agreed(invocation.name, wait(answers))
            call = Call(invocation.name, Packer((outcomes.parked, (place,), {})).data)
            return Prediction.of(outcome).issue(invocation, call), outcome
    finally:
        mesh_stream.engine.post((FREE, mesh_stream.id, 0, 0, (place,), (), (), None))


class _TrialWorker:
    """Stands for a worker's stream, as far as a trial run needs one."""

    def __init__(self, mesh_stream: MeshStream) -> None:
        ranks = mesh_stream.engine.shape.ndslice
        self.shards, self.rank, self.index_of = self, mesh_stream.id[0][3], ranks.index
        self.registry = GroupRegistry(self.rank, ranks, lambda rank: None)


def try_out(invocation: Invocation) -> CallOutcome:
    """With no workers, run a function here: on zeros, and with process groups that do nothing."""
    specs, worker = [shard.meta.spec for shard in invocation.shards], _TrialWorker(invocation.mesh_stream)
    groups = [worker.registry.idle_group(peers(mesh, dims, worker.rank)) for _, mesh, dims in invocation.call.groups]
    try:
        with locally(), setting("mesh", None), setting("worker", worker), torch.enable_grad():
            storages = {first: specs[first].zeros("cpu").untyped_storage() for first in set(invocation.sharing)}
            inputs = [
                spec.over(torch.empty(0, dtype=spec.dtype).set_(storages[first])).detach()
                for spec, first in zip(specs, invocation.sharing, strict=True)
            ]
            with torch.random.fork_rng([]):
                outcome = outcomes.observe(invocation.call.payload, inputs, groups)[1]
    finally:
        for group in groups:
            worker.registry.unregister(group)
        worker.registry.close(is_idle=True)
    device = specs[0].device if specs else "cpu"
    return outcome._replace(outputs=[(spec._replace(device=device), source) for spec, source in outcome.outputs])
