"""Actor classes: declaring endpoints, and what a handle needs to know of a class."""

from __future__ import annotations

import functools
import inspect
import logging
from collections.abc import Awaitable, Callable
from types import CellType, CodeType, FunctionType
from typing import TYPE_CHECKING, Any, Concatenate, Literal, NamedTuple, ParamSpec, Protocol, TypeVar, overload

from monarch_hpc.runtime.execution.runner import Options, is_async

if TYPE_CHECKING:
    from monarch_hpc.actor.calls.endpoints import Endpoint
    from monarch_hpc.runtime.base.future import Future
    from monarch_hpc.runtime.calls.channel import Port
    from monarch_hpc.shape import Mesh

    class _Handle(Mesh):
        """`spawn` is typed as returning the actor's class, so that checkers know its endpoints."""

        initialized: Future[None]

        def stop(self, reason: str = ...) -> Future[None]: ...

else:
    _Handle = object

P = ParamSpec("P")
R = TypeVar("R")
Parameters = list[tuple[str, int, bool]]  # Name, kind, and whether it has a default. Without `self`.


class Actor(_Handle):
    """The base of actor classes. Methods marked `@endpoint` can be called through a mesh."""

    @functools.cached_property
    def logger(self) -> logging.Logger:
        logger = logging.getLogger(type(self).__name__)
        logger.setLevel(logging.DEBUG)
        return logger

    def __apply__(self, function: Callable[..., Any], *args: Any) -> Any:
        """Run a function in the actor's turn. This is how `rref` keeps a result in the proc."""
        return function(self, *args)

    async def __apply_async__(self, function: Callable[..., Any], *args: Any) -> Any:
        return await function(self, *args)


class _Decorator(Protocol):
    @overload
    def __call__(self, method: Callable[Concatenate[Any, P], Awaitable[R]], /) -> Endpoint[P, R]: ...
    @overload
    def __call__(self, method: Callable[Concatenate[Any, P], R], /) -> Endpoint[P, R]: ...


class _PortDecorator(Protocol):
    def __call__(self, method: Callable[Concatenate[Any, Port[R], P], Any], /) -> Endpoint[P, R]: ...


class _Marker(Protocol):
    @overload
    def __call__(self, method: Callable[Concatenate[Any, P], Awaitable[R]], /) -> Endpoint[P, R]: ...
    @overload
    def __call__(self, method: Callable[Concatenate[Any, P], R], /) -> Endpoint[P, R]: ...
    @overload
    def __call__(
        self, *, explicit_response_port: Literal[True], instrument: bool = ..., propagate: Any = ...
    ) -> _PortDecorator: ...
    @overload
    def __call__(
        self, *, explicit_response_port: Literal[False] = ..., instrument: bool = ..., propagate: Any = ...
    ) -> _Decorator: ...


def _marker(concurrent: bool, doc: str) -> _Marker:
    def mark(
        method: Any = None, *, explicit_response_port: bool = False, instrument: bool = True, propagate: Any = None
    ) -> Any:
        options = Options(explicit_response_port, instrument, propagate, concurrent)
        return functools.partial(_mark, options) if method is None else _mark(options, method)

    mark.__doc__ = doc
    mark.__name__ = mark.__qualname__ = "concurrent_endpoint" if concurrent else "endpoint"
    return mark


def _mark(options: Options, method: Any) -> Any:
    marked = getattr(method, "_monarch_endpoint", None)
    if marked and (options.concurrent or marked.concurrent):
        raise ValueError("@concurrent_endpoint does not wrap @endpoint, or the reverse. Use it alone.")
    if options.concurrent and not is_async(method, method.__name__):
        raise ValueError(f"@concurrent_endpoint can only wrap async endpoints. Make {method.__name__} an `async def`.")
    method._monarch_endpoint = options
    method._method = method  # Where Monarch keeps the undecorated function.
    return method


endpoint = _marker(
    False,
    """Mark a method that a mesh can call. Messages run one at a time, each to its end.

    With `explicit_response_port`, the method gets a `Port` after `self`, and answers through that, now or later.
    """,
)
concurrent_endpoint = _marker(True, "Mark an `async def` endpoint that lets the next message in as soon as it starts.")


class MethodFacts(NamedTuple):
    """What callers know of a method. It holds none of the class's code, so handles stay small."""

    is_endpoint: bool
    has_port: bool
    parameters: Parameters

    def signature(self, has_port: bool) -> inspect.Signature:
        empty = inspect.Parameter.empty
        parameters = [
            inspect.Parameter(name, inspect._ParameterKind(kind), default=None if has_default else empty)
            for name, kind, has_default in self.parameters
        ]
        return inspect.Signature(_without_first(parameters) if has_port else parameters)


def named_arguments(title: str, bound: inspect.BoundArguments) -> dict[str, Any]:
    """Return a call's arguments by the names that an error should call them."""
    return {f"{title}(): the argument {name}": value for name, value in bound.arguments.items()}


def _without_first(parameters: list[inspect.Parameter]) -> list[inspect.Parameter]:
    return parameters[1:] if parameters and parameters[0].kind < inspect.Parameter.VAR_POSITIONAL else parameters


def _facts(function: Any, is_bound: bool) -> MethodFacts:
    options = getattr(function, "_monarch_endpoint", None)
    # A decorator may supply or add arguments, so the wrapper's own signature is the one that callers must fit.
    if type(function) is FunctionType and not hasattr(function, "__signature__"):
        defaults = len(function.__defaults__ or ()), tuple(function.__kwdefaults__ or ())
        described = _describe_code(function.__code__, *defaults, is_bound)
    else:
        described = _describe(function, is_bound)
    return MethodFacts(options is not None, bool(options and options.explicit_response_port), described)


def _describe(function: Any, is_bound: bool) -> Parameters:
    parameters = list(inspect.signature(function, follow_wrapped=False).parameters.values())
    parameters = parameters if is_bound else _without_first(parameters)
    return [(one.name, int(one.kind), one.default is not one.empty) for one in parameters]


@functools.lru_cache(1024)
def _describe_code(code: CodeType, defaults: int, keywords: tuple[str, ...], is_bound: bool) -> Parameters:
    """The cache must not hold the function itself, which leads to the script's globals."""
    function = FunctionType(code, {}, None, (None,) * defaults, tuple(CellType() for _ in code.co_freevars))
    function.__kwdefaults__ = dict.fromkeys(keywords)
    return _describe(function, is_bound)


def inspect_class(kind: Any, reserved: Callable[[str], bool]) -> tuple[dict[str, MethodFacts], bool]:
    """Check an actor class. Return its methods, and whether it is async."""
    if not (isinstance(kind, type) and issubclass(kind, Actor)):
        raise ValueError(f"Only a subclass of monarch_hpc.actor.Actor can be spawned, and {kind!r} is none.")
    methods, styles = {}, {}
    for name in dir(kind):
        function = None if name.startswith("__") else getattr(kind, name, None)
        if not (inspect.isfunction(function) or inspect.ismethod(function)):
            continue
        is_bound = isinstance(inspect.getattr_static(kind, name), staticmethod | classmethod)
        methods[name] = _facts(function, is_bound)
        if methods[name].is_endpoint:
            styles[is_async(function, name)] = name
            if reserved(name):
                raise ValueError(f"The endpoint {kind.__name__}.{name} would hide the mesh's own {name}. Rename it.")
    if len(styles) > 1:
        raise ValueError(
            f"{kind.__name__} mixes both async and sync endpoints ({styles[True]} and {styles[False]}). "
            "Make them all `def`, or all `async def`."
        )
    has_loop = False not in styles
    cleanup, supervise = getattr(kind, "__cleanup__", None), getattr(kind, "__supervise__", None)
    if styles and cleanup and is_async(cleanup, "__cleanup__") != has_loop:
        style = "`async def`" if has_loop else "`def`"
        raise ValueError(f"{kind.__name__}.__cleanup__ must be {style}, like the endpoints of that class.")
    if not has_loop and is_async(supervise, "__supervise__"):
        raise ValueError(f"{kind.__name__}.__supervise__ must be `def`, because the endpoints of that class are.")
    return methods, has_loop
