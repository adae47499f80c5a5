"""Distributed tensors as the arguments and results of endpoints.

The message carries a ticket. The stream, once it gets that far, leaves the shards in a slot of the proc and waits.
The actor takes them as it unpickles its arguments, and the stream goes on when the endpoint has returned.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from monarch_hpc.actor import Endpoint, Future
from monarch_hpc.errors import CallCancelled
from monarch_hpc.extension import meshes, running
from monarch_hpc.extension.futures import following, gather, on_done, wait
from monarch_hpc.shape import shape_of
from monarch_hpc.tensor.api.mesh import table, view_of
from monarch_hpc.tensor.base.active import active, setting
from monarch_hpc.tensor.commands import LEND, Call, Failure, Loan, layout_of
from monarch_hpc.tensor.engine.checks import mesh_stream_for
from monarch_hpc.tensor.engine.connection import Connection
from monarch_hpc.tensor.engine.shards import MeshStream, mesh_stream_of, new_number, shards_of
from monarch_hpc.tensor.payload import Packer, unpack
from monarch_hpc.tensor.starting import mesh_on, mock_engine
from monarch_hpc.tensor.values import propagation
from monarch_hpc.tensor.values.tensor import Tensor
from monarch_hpc.tensor.worker import shared

__all__ = ["mesh_on", "mock_engine", "rref", "send_with_shards", "table", "view_of"]  # What the actor API calls.

_NOTHING = Call("an endpoint's arguments", Packer((tuple, (), {})).data)


class _Ticket:
    """Pickles once per message, and arrives as the list of shards."""

    def __init__(self, name: str, target: Any) -> None:
        self.name, self._target, self.number = name, target, new_number()
        self.tensors: list[Tensor] = []
        self.mesh_stream: MeshStream | None = None

    def add(self, tensor: Tensor) -> tuple[Any, ...]:
        self.tensors.append(tensor)
        self.go_on(mesh_stream_for(self.name, [self.tensors[0], tensor]))
        return list.__getitem__, (self, len(self.tensors) - 1)

    def go_on(self, mesh_stream: MeshStream) -> None:
        if active.block:
            raise NotImplementedError(
                "An actor cannot get or make distributed tensors inside a held block of commands."
            )
        mesh = mesh_stream.mesh
        if self.mesh_stream is None and not mesh._holds(mesh._sibling(self._target)):
            raise ValueError(f"{self.name} is not on {mesh!r}, the mesh of its tensors. Move them with to_mesh().")
        self.mesh_stream = mesh_stream

    @property
    def connection(self) -> Connection:
        assert self.mesh_stream
        return self.mesh_stream.engine.backend  # type: ignore[return-value]

    def __reduce__(self) -> tuple[Any, ...]:
        return _take_shards, (self.connection.id, self.number)

    def lend(self, actors: Any, outputs: Any = (), mutated: Any = (), specs: Any = None) -> None:
        """Issue the stream's side of a call that has been sent."""
        mesh_stream, shards = self.mesh_stream, shards_of(self.tensors)
        assert mesh_stream
        for shard in shards:
            shard.aliases.constant = None
        loan = Loan(self.number, self.name, layout_of(shape_of(actors)), specs)
        mesh_stream.issue(LEND, shards, outputs, mutated, loan)
        mesh_stream.engine.flush()
        # An actor that is dead, or was not chosen, never takes its shards. This answer comes in any case.
        over = meshes.after_queued_calls(actors)
        on_done(over, functools.partial(self.connection.end_loan, self.number, mesh_stream.id))


def _slot(engine_id: str, ticket: int) -> shared.Slot:
    return shared.slot_for(engine_id, running.proc_rank(), ticket)


def _take_shards(engine_id: str, ticket: int) -> list[Any]:
    slot = _slot(engine_id, ticket)
    shards = slot.out.take()
    running.after_this_call(lambda: slot.back.give(None))
    if type(shards) is Failure:
        raise CallCancelled(f"A tensor among the arguments has failed:\n{shards.text}")
    return [shard.detach() for shard in shards]


def send_with_shards(caller: Any, send: Callable[[], Any]) -> Any:
    """Repeat a call or a spawn whose arguments have turned out to hold distributed tensors."""
    info = meshes.describe_endpoint(caller) if isinstance(caller, Endpoint) else None
    name, target = (info.title, info.actors) if info else (repr(caller), caller)
    ticket = _Ticket(name, target)
    with setting("loan", ticket):
        result = send()
    mesh_stream = ticket.mesh_stream
    assert mesh_stream
    owes_reply = isinstance(result, Future | meshes.AnswerStream)
    try:
        if owes_reply:
            check = mesh_stream.ask(shards_of(ticket.tensors), _NOTHING, tuple)
    finally:
        ticket.lend(target if result is None or owes_reply else result)

    def checked(answer: Future[Any]) -> Future[Any]:
        return following(gather([check, answer]), lambda: (wait(check), wait(answer))[1])

    if isinstance(result, meshes.AnswerStream):
        return meshes.AnswerStream([checked(answer) for answer in result])
    return checked(result) if owes_reply else result


def rref(endpoint: Any, args: Any, kwargs: Any) -> Any:
    """Call an endpoint without waiting, and leave its results on the workers."""
    actors, method, name, propagate, has_port = meshes.describe_endpoint(endpoint)
    if not (callable(propagate) or propagate == "inspect") or has_port:
        raise NotImplementedError(
            f"{name}.rref() needs @endpoint(propagate=...) or as_endpoint(..., propagate=...), with a callable or "
            '"inspect", and no response port.'
        )
    packed, ticket = Packer((args, kwargs)), _Ticket(name, actors)
    ticket.tensors = packed.tensors
    if packed.tensors or (active.mesh is not None and shape_of(active.mesh).ranks() == shape_of(actors).ranks()):
        mesh_stream = mesh_stream_for(name, packed.tensors, args, kwargs)
    else:
        engine_mesh = mesh_on(meshes.group_of(actors), shape_of(actors)) if active.mesh is None else active.mesh
        mesh_stream = mesh_stream_of(engine_mesh._sibling(actors), active.stream)
    ticket.go_on(mesh_stream)
    if len(actors) != len(mesh_stream.mesh):
        raise ValueError(f"{name}.rref() needs an actor on each rank of {mesh_stream.mesh!r}, the mesh of its tensors.")
    prediction = propagation.predict(propagate, packed.tensors, args, kwargs)
    mutated = prediction.mutated_of(name, packed.tensors, args, kwargs)
    outputs, result = prediction.instantiate(mesh_stream, shards_of(packed.tensors))
    meshes.run_in_turn(actors, _keep, _keep_async, ticket.connection.id, ticket.number, method, packed.data)
    ticket.lend(actors, outputs, mutated, prediction.specs or ())
    return result


def _begin(actor: Any, slot: shared.Slot, method: str, data: bytes) -> Any:
    shards = slot.out.take()
    if type(shards) is Failure:
        return None
    args, kwargs = unpack(data, [shard.detach() for shard in shards])
    return getattr(actor, method)(*args, **kwargs)


def _keep(actor: Any, engine_id: str, ticket: int, method: str, data: bytes) -> None:
    slot = _slot(engine_id, ticket)
    try:
        slot.back.give((_begin(actor, slot, method, data), None))
    except Exception as error:
        slot.back.give((None, error))


async def _keep_async(actor: Any, engine_id: str, ticket: int, method: str, data: bytes) -> None:
    slot = _slot(engine_id, ticket)
    try:
        result = _begin(actor, slot, method, data)
        slot.back.give((await result if inspect.isawaitable(result) else result, None))
    except Exception as error:
        slot.back.give((None, error))
