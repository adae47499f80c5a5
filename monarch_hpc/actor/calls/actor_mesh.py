"""Handles to meshes of actors."""

from __future__ import annotations

import inspect
from collections.abc import Generator
from typing import Any, Generic, TypeVar

from monarch_hpc.actor.calls.declaration import MethodFacts, inspect_class, named_arguments
from monarch_hpc.actor.calls.endpoints import Endpoint, PlainMethod
from monarch_hpc.runtime.base.future import Future, failed, finished
from monarch_hpc.runtime.base.hooks import Hook
from monarch_hpc.runtime.calls.senders import ActorSender
from monarch_hpc.runtime.calls.supervision import OwnedActors, Owner
from monarch_hpc.runtime.execution.wiring import runtime
from monarch_hpc.runtime.messaging import codec
from monarch_hpc.runtime.pickling.pickler import CONTROLLER, NEW
from monarch_hpc.runtime.protocol import wire
from monarch_hpc.shape import Mesh, Shape

T = TypeVar("T")
M = TypeVar("M", bound="Awaited")
_SLICES_KEPT = 1024


class Awaited(Mesh):
    """A mesh that is usable at once, and can be waited for."""

    @property
    def initialized(self) -> Future[Any]:
        raise NotImplementedError

    def __await__(self: M) -> Generator[Any, None, M]:
        yield from self.initialized.__await__()
        return self

    def get(self: M, timeout: float | None = None) -> M:
        """Wait for `initialized`, and return the mesh."""
        self.initialized.get(timeout)
        return self

    def _repr_html_(self) -> str:
        return Hook.HTML_TABLE.load()(self)


class ActorMesh(Awaited, Generic[T]):
    """Actors, one per proc. Each endpoint of their class is an attribute."""

    def __init__(
        self, sender: ActorSender, shape: Shape, methods: dict[str, MethodFacts], ready: Future[None] | None = None
    ) -> None:
        self._sender, self._shape, self._methods = sender, shape, methods
        self._ready = ready or finished(None)
        self._owned: OwnedActors | None = None
        self._kind: type | None = None  # Known only to the process that spawned it.
        self._spawner: Any = None  # And so is the proc mesh's own handle.
        self._slices: dict[tuple[Any, ...], ActorMesh[T]] = {}
        if "get" in methods and methods["get"].is_endpoint:
            self.__getattr__("get")

    def _view(self, shape: Shape) -> ActorMesh[T]:
        view: ActorMesh[T] = ActorMesh(self._sender, shape, self._methods, self._ready)
        view._kind, view._spawner = self._kind, self._spawner
        return view

    def slice(self, **dims: Any) -> ActorMesh[T]:
        """Pick along dimensions: an int drops the dimension, and a slice keeps it."""
        if not {int}.issuperset(map(type, dims.values())):
            return super().slice(**dims)
        # A view makes its endpoints on first use, which takes as long as a call.
        if (view := self._slices.get(key := tuple(dims.items()))) is None:
            if len(self._slices) >= _SLICES_KEPT:
                self._slices.clear()
            view = self._slices[key] = super().slice(**dims)
        return view

    @property
    def _proc_mesh(self) -> Any:
        """The procs on which the actors were spawned. Private in Monarch too, but libraries stop procs through it."""
        if self._spawner is None:
            return Hook.MESH_OF_GROUP.load()(self._sender.membership.group, self._sender.shape)
        return self._spawner

    def __getattr__(self, name: str) -> Any:
        facts = vars(self).get("_methods", {}).get(name)
        if facts is None:
            if name.startswith("_"):
                raise AttributeError(name)
            endpoints = ", ".join(name for name, facts in self._methods.items() if facts.is_endpoint) or "none"
            raise AttributeError(f"{self._sender.spec.kind} has no endpoint {name!r}. Its endpoints: {endpoints}.")
        return vars(self).setdefault(name, (Endpoint if facts.is_endpoint else PlainMethod)(self, name, facts))

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *(name for name, facts in self._methods.items() if facts.is_endpoint)})

    @property
    def initialized(self) -> Future[None]:
        """Done once the procs have accepted the actors. It does not wait for `__init__`."""
        return self._ready

    def stop(self, reason: str = "stopped by client") -> Future[None]:
        """Drop queued messages, let a running sync endpoint finish or cancel async ones, and run `__cleanup__`."""
        if self._owned is None:
            advice = "Only the handle that spawn returned can stop an actor mesh, not a view or copy."
            return failed(RuntimeError(advice))
        return self._owned.stop(reason)

    def __reduce__(self) -> tuple[Any, ...]:
        sender = self._sender
        return _received, (wire.encode((sender.spec, sender.membership.group, self._methods)), self._shape)

    def __repr__(self) -> str:
        return f"ActorMesh({self._sender.spec.name!r}, {self._sender.spec.kind}, {self.extent})"


def sender_of(mesh: ActorMesh[Any]) -> ActorSender:
    return mesh._sender


def _received(encoded: bytes, shape: Shape) -> ActorMesh[Any]:
    spec, group, methods = wire.decode_as(encoded, type=tuple[wire.ActorSpec, wire.Group, dict[str, MethodFacts]])
    return ActorMesh(runtime().senders.sender_for(spec, group), shape, methods)


def spawn_actors(
    owner: Owner,
    group: wire.Group,
    shape: Shape,
    name: str,
    kind: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    internal: bool = False,
) -> ActorMesh[Any]:
    """Start an actor of the class `kind` on each of the group's procs that `shape` holds."""
    if not isinstance(name, str):
        raise TypeError(
            f'spawn takes a name and then a class, as in spawn("trainer", Trainer), but got {name!r} first.'
        )
    methods, is_async = inspect_class(kind, lambda name: name != "get" and hasattr(ActorMesh, name))
    try:
        if kind.__init__ is not object.__init__:
            inspect.signature(kind.__init__, follow_wrapped=False).bind(None, *args, **kwargs)
        elif args or kwargs:
            raise TypeError("takes no arguments")
    except TypeError as error:
        raise TypeError(f"{kind.__name__}(): {error}") from None

    def parts() -> dict[str, Any]:
        bound = inspect.signature(kind.__init__, follow_wrapped=False).bind(None, *args, **kwargs)
        return named_arguments(kind.__name__, bound)

    messenger, supervisor = runtime().messenger, runtime().supervisor
    is_here = group.address(shape.ndslice.offset) == messenger.controller
    body = codec.dumps(messenger, (kind, args, kwargs), CONTROLLER if is_here else NEW, parts)
    spec = supervisor.new_actor_spec(owner, name, kind, shape, is_async, internal)
    owned = OwnedActors(supervisor, owner, spec, group, body)
    mesh: ActorMesh[Any] = ActorMesh(owned.sender, shape, methods, owned.initialized)
    mesh._owned, mesh._kind = owned, kind
    return mesh
