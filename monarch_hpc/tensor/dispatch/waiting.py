"""Ops for which the script waits: they give a value, their shape depends on data, or they use a `torch.Generator`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from monarch_hpc.extension.futures import wait
from monarch_hpc.tensor.base.active import active, locally
from monarch_hpc.tensor.commands import CALL, Call, Effect, op_named
from monarch_hpc.tensor.dispatch.inference import OpFacts, by_name, on_worker
from monarch_hpc.tensor.engine.shards import MeshStream, shards_of
from monarch_hpc.tensor.failures import RemoteException
from monarch_hpc.tensor.payload import Packer
from monarch_hpc.tensor.values import generators, propagation
from monarch_hpc.tensor.values.local import Disagreement
from monarch_hpc.tensor.values.tensor import guess_for
from monarch_hpc.tensor.worker import shared
from monarch_hpc.torch_internals import tree_map


def _run_op(name: str, args: Any, kwargs: Any) -> Any:
    return op_named(name)(*args, **kwargs)


def value_of(facts: OpFacts, mesh_stream: MeshStream, site: int, args: Any, kwargs: Any) -> Any:
    """Run an op that returns a Python value, or only checks something."""
    op = facts.op
    packed = Packer((_run_op, (str(op), args, kwargs), {}))
    shards, call = shards_of(packed.tensors), Call(str(op), packed.data, effect=Effect.READS)
    if active.block and not facts.gives_value:
        return mesh_stream.engine.issue(CALL, mesh_stream, site, shards, (), (), call, call.effect)
    try:
        values = wait(mesh_stream.ask(shards, call, lambda: op(*guess_for(args), **kwargs)))
    except RemoteException as error:
        if "LinAlgError: " not in error.worker_error_string:
            raise
        raise torch.linalg.LinAlgError(error.worker_error_string.rpartition("LinAlgError: ")[2].strip()) from error
    if any(value != values[0] and (value == value or values[0] == values[0]) for value in values):
        raise Disagreement(str(op), f": the first have {values[:8]}")
    return values[0]


def needs_turns(mesh_stream: MeshStream) -> bool:
    """Ranks that are threads of the script have only its generator, so for a seed to hold each draws from a copy."""
    return len(mesh_stream.mesh) > 1 and generators.is_seeded()


def run(facts: OpFacts, mesh_stream: MeshStream, args: Any, kwargs: Any) -> Any:
    """Run an op that has no plan."""
    op, named = facts.op, by_name(facts, args, kwargs)
    generator = named.get("generator")
    takes_turns = facts.draws and mesh_stream.engine.is_here and needs_turns(mesh_stream)
    for value in named.values():
        if isinstance(value, torch.UntypedStorage | torch.ScriptObject | torch.Stream):
            raise TypeError(
                f"{op} was given a {type(value).__name__}, which cannot go to the workers. Call it inside a remote() "
                "function, or inside `with no_mesh.activate():`."
            )
    if not mesh_stream.engine.has_workers:
        raise RuntimeError(
            f"The shape of the result of {op} depends on the data, which a mesh with no workers does not have. Do this "
            "inside a remote() function that has a propagator, or on what inspect() returns."
        )
    args, kwargs = tree_map(
        lambda one: torch.Generator if one is generator is not None else on_worker(one), (args, kwargs)
    )
    with locally():
        if generator is None and not takes_turns:
            return propagation.run_and_wait(str(op), _run_op, (str(op), args, kwargs), {})
        device, generator = generator and generator.device.type, generator or torch.default_generator
        start = device, generators.bytes_of(generator.get_state())
        result, state = propagation.run_and_wait(str(op), _draw, (str(op), args, kwargs, *start), {})
        generator.set_state(generators.tensor_of(state))
    return result


def _draw(name: str, args: Any, kwargs: Any, device: str | None, state: bytes) -> tuple[Any, bytes]:
    """Run an op with a generator in some state in place of the class, and return the new state too."""
    with _generator(device) as generator:
        generator.set_state(generators.tensor_of(state))
        args, kwargs = tree_map(lambda one: generator if one is torch.Generator else one, (args, kwargs))
        return _run_op(name, args, kwargs), generators.bytes_of(generator.get_state())


@contextlib.contextmanager
def _generator(device: str | None) -> Iterator[torch.Generator]:
    if device:
        yield torch.Generator(device)
    else:
        with shared.state.generator_lock:
            yield torch.default_generator
