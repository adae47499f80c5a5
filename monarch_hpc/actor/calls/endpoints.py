"""The ways to call an endpoint on a mesh."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from functools import partial
from types import GenericAlias
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

from monarch_hpc.actor.calls.declaration import MethodFacts, named_arguments
from monarch_hpc.actor.calls.mapping import MapResults, MapRun
from monarch_hpc.actor.calls.value_mesh import ValueMesh
from monarch_hpc.actor.tensors import engine, takes_shards
from monarch_hpc.keywords import aliases
from monarch_hpc.runtime.base.future import Background, Future
from monarch_hpc.runtime.calls import context
from monarch_hpc.runtime.calls.channel import PendingSend, Port, leads_anywhere
from monarch_hpc.runtime.calls.pending import Pending, PendingAll, PendingEach, PendingStream
from monarch_hpc.runtime.calls.senders import ActorSender, Route
from monarch_hpc.runtime.execution.wiring import runtime
from monarch_hpc.runtime.messaging import codec
from monarch_hpc.runtime.protocol import tree, wire
from monarch_hpc.shape import Shape, shape_of

P = ParamSpec("P")
R = TypeVar("R")
A = TypeVar("A")
_ANY_ARGUMENTS = MethodFacts(True, False, [("args", int(inspect.Parameter.VAR_POSITIONAL), False)])


class AnswerStream(Iterator[Future[R]]):
    """One future per actor, in order of arrival. `async for` gives the values."""

    def __init__(self, futures: Iterable[Future[R]]) -> None:
        self._futures = iter(futures)

    def __next__(self) -> Future[R]:
        return next(self._futures)

    async def __aiter__(self) -> AsyncIterator[R]:
        for future in self._futures:
            yield await future


class Endpoint(Generic[P, R]):
    """One method of a mesh's actors. Arguments are checked and pickled during the call."""

    __class_getitem__: Any = classmethod(GenericAlias)
    _propagate: Any = None  # From `as_endpoint`.

    def __init__(self, mesh: Any, name: str, facts: MethodFacts, adds_port: bool = False) -> None:
        self._mesh, self._name, self._facts, self._adds_port = mesh, name, facts, adds_port
        self._sender: ActorSender = mesh._sender
        self._shape: Shape = shape_of(mesh)
        self._view = tree.encode_view(self._shape)
        self._route = self._sender.route(self._view)
        self._method = f"+{name}" if adds_port else name
        self._title = f"{self._sender.spec.name}.{name}"
        self._accepted: set[Any] = set()

    def _pickle(self, route: Route, args: tuple[Any, ...], kwargs: dict[str, Any]) -> wire.Body:
        form = (len(args), *kwargs) if kwargs else len(args)
        if form not in self._accepted:
            try:
                self._signature().bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{self._title}(): {error}") from None
            self._accepted.add(form)
        if not kwargs and codec.QUICK.issuperset(map(type, args)):
            return codec.dumps_plain(self._sender.messenger, (args, kwargs), route.reader)
        roots = partial(self._name_arguments, args, kwargs)
        return codec.dumps(self._sender.messenger, (args, kwargs), route.audience, roots, route.reader)

    def _signature(self) -> inspect.Signature:
        return self._facts.signature(self._facts.has_port or self._adds_port)

    def _name_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return named_arguments(self._title, self._signature().bind(*args, **kwargs))

    @takes_shards
    def call(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[ValueMesh[R]]:
        """Call every actor. The future fails on the first error, without waiting for the other ranks."""
        body = self._pickle(self._route, args, kwargs)
        wrap = partial(ValueMesh, self._shape)
        return PendingAll(self._sender, self._route, self._view, self._method, wrap).start(body)

    @takes_shards
    def call_one(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Call the only actor."""
        if len(self._route.ranks) != 1:
            raise ValueError(
                f"call_one needs a mesh of one actor, but {self._title} has {self._shape.extent}. "
                "Slice the mesh, or use call or choose."
            )
        body = self._pickle(self._route, args, kwargs)
        return Pending(self._sender, self._route, self._view, self._method).start(body)

    @takes_shards
    def choose(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Call the actor with the fewest unanswered calls from this process."""
        return self._call_rank(self._sender.least_busy(self._route), args, kwargs)

    def _call_rank(self, rank: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Future[R]:
        body = self._pickle(route := self._sender.route_to(rank), args, kwargs)
        return Pending(self._sender, route, self._view, self._method).start(body)

    @takes_shards
    def stream(self, /, *args: P.args, **kwargs: P.kwargs) -> AnswerStream[R]:
        """Call every actor, and take the answers as they come."""
        body = self._pickle(self._route, args, kwargs)
        return AnswerStream(PendingStream(self._sender, self._route, self._view, self._method).start(body).futures)

    @takes_shards
    def broadcast(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Call every actor, for no answer. An exception fails the actor that raises it."""
        self._send(self._route, self._pickle(self._route, args, kwargs), None)

    def rref(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call every actor without waiting, and leave the results there, as distributed tensors."""
        return engine().rref(self, args, kwargs)

    def map(
        self, items: Iterable[Any], *, ordered: bool = True, retries: int = 0, progress: bool | None = None
    ) -> MapResults[R]:
        """Give each item to the next free actor, and yield the results, in `for` or `async for`.

        Args:
            ordered: Yield in the order of the items, rather than as results come.
            retries: How often to rerun an item elsewhere when its actor dies.
            progress: Show a progress bar. By default, on a terminal or in a notebook.
        """

        def call(rank: int, item: Any) -> Future[R]:
            return self._call_rank(rank, (item,), {})

        return MapResults(MapRun(self._title, call, self._route.ranks, self._sender, items, ordered, retries, progress))

    def _send(self, route: Route, body: wire.Body, port: Port[Any] | None) -> None:
        sender, now = self._sender, context.running.get()
        if port and leads_anywhere(port):
            PendingSend(sender, route, self._view, self._method, port).send(body)
            return
        actor = now[0].id if now else ""
        call = wire.Call(sender.spec.id, 0, sender.messenger.address, 0, self._view, self._method, body, 0, actor)
        for rank in sender.send(route, call):
            notice = wire.Undeliverable(actor, call.mesh, rank, self._title, sender.ended[rank])
            sender.messenger.soon(partial(runtime().registry.on_undeliverable, notice))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(
            f"{self._title} is an endpoint. Use {self._name}.call(), .call_one(), .choose() or .broadcast()."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Endpoint, (self._mesh, self._name, self._facts, self._adds_port)

    def __repr__(self) -> str:
        return f"<Endpoint {self._title} on {self._shape.extent}>"


class PlainMethod:
    """What a mesh offers for a method that is no endpoint."""

    def __init__(self, mesh: Any, name: str, facts: MethodFacts) -> None:
        self._mesh, self._name, self._facts = mesh, name, facts

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(
            f"{self._name} is not an endpoint, so a mesh cannot call it. Mark it with @endpoint, or use as_endpoint()."
        )

    call = call_one = choose = stream = broadcast = rref = map = __call__


@aliases(method="not_an_endpoint")
def as_endpoint(
    not_an_endpoint: Any, *, explicit_response_port: bool = False, propagate: Any = None
) -> Endpoint[..., Any]:
    """Return an endpoint for `mesh.method`, which its class did not mark as one."""
    if not isinstance(method := not_an_endpoint, PlainMethod):
        raise ValueError(f"as_endpoint takes a plain method of a spawned mesh, such as mesh.method, not {method!r}.")
    made: Endpoint[..., Any] = Endpoint(method._mesh, method._name, method._facts, explicit_response_port)
    made._propagate = propagate
    return made


@takes_shards
def _send_to(endpoint: Endpoint[..., Any], route: Route, args: Any, kwargs: Any, port: Port[Any] | None) -> None:
    endpoint._send(route, endpoint._pickle(route, tuple(args), kwargs), port)


def send(
    endpoint: Endpoint[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    port: Port[Any] | None = None,
    selection: str = "all",
) -> None:
    """Call "all" actors or "choose" one. Answers go to `port`; without one, this is a broadcast."""
    if selection not in ("all", "choose"):
        raise ValueError(f'selection is "all" or "choose", not {selection!r}.')
    sender, route = endpoint._sender, endpoint._route
    _send_to(endpoint, route if selection == "all" else sender.route_to(sender.least_busy(route)), args, kwargs, port)


class EndpointInfo(NamedTuple):
    """What the tensor engine needs to know of an endpoint."""

    actors: Any
    name: str
    title: str  # With the name of its mesh, for errors.
    propagate: Any  # What `endpoint` or `as_endpoint` was given, if this process knows.
    has_port: bool


def describe_endpoint(endpoint: Endpoint[..., Any]) -> EndpointInfo:
    """Return an endpoint's `actors`, `name`, `title`, `propagate` and `has_port`."""
    actors, name = endpoint._mesh, endpoint._name
    options = getattr(getattr(actors._kind, name, None), "_monarch_endpoint", None)
    propagate = endpoint._propagate or getattr(options, "propagate", None)
    return EndpointInfo(actors, name, endpoint._title, propagate, endpoint._facts.has_port or endpoint._adds_port)


def run_in_turn(actors: Any, function: Callable[..., Any], if_async: Callable[..., Any], *args: Any) -> None:
    """Broadcast `function(actor, *args)` like a call of an endpoint. Async actors await `if_async` in its place."""
    name, chosen = ("__apply_async__", if_async) if actors._sender.spec.is_async else ("__apply__", function)
    Endpoint[..., Any](actors, name, _ANY_ARGUMENTS).broadcast(chosen, *args)


def after_queued_calls(actors: Any) -> Future[Any]:
    """Return a future that is done when each actor has ended, or has taken all that this process has sent it."""
    sender, view = actors._sender, tree.encode_view(shape_of(actors))
    return PendingEach(sender, sender.route(view), view, wire.READY).start(b"")


class Accumulator(Generic[P, R, A]):
    """Folds the answers of all actors, in their order of arrival."""

    __class_getitem__: Any = classmethod(GenericAlias)

    def __init__(self, endpoint: Endpoint[P, R], identity: A, combine: Callable[[A, R], A]) -> None:
        self._endpoint, self._identity, self._combine = endpoint, identity, combine

    def accumulate(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[A]:
        answers = self._endpoint.stream(*args, **kwargs)

        def fold() -> A:
            value = self._identity
            for answer in answers:
                value = self._combine(value, answer.get())
            return value

        return Background("the answers that an Accumulator folds.", fold, lazy=True)
