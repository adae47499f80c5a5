"""Decorators that let a public function take a parameter in more ways than its `def` can say."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def aliases(**parameters: str) -> Callable[[F], F]:
    """Accept further keywords. `aliases(value="obj")` lets `value=` stand for `obj=`."""

    def decorate(function: F) -> F:
        def renamed(kwargs: dict[str, Any]) -> dict[str, Any]:
            for alias in parameters.keys() & kwargs:
                if parameters[alias] in kwargs:
                    raise TypeError(f"{function.__name__}() takes {parameters[alias]}= or {alias}=, not both.")
                kwargs[parameters[alias]] = kwargs.pop(alias)
            return kwargs

        def call(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **renamed(kwargs)) if kwargs else function(*args)

        async def await_call(*args: Any, **kwargs: Any) -> Any:
            return await call(*args, **kwargs)

        return cast(F, functools.wraps(function)(await_call if inspect.iscoroutinefunction(function) else call))

    return decorate


def by_name_too(function: F) -> F:
    """Let the parameters before `/` come by name. Where one came by position, its name is left to `**kwargs`."""
    signature = inspect.signature(function)
    names = [name for name, one in signature.parameters.items() if one.kind is one.POSITIONAL_ONLY]

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        for name in names[len(args) :]:
            if name not in kwargs:
                raise TypeError(f"{function.__name__}() is missing the argument {name!r}.")
            args = (*args, kwargs.pop(name))
        return function(*args, **kwargs)

    shown = [
        one.replace(kind=one.POSITIONAL_OR_KEYWORD) if one.name in names else one
        for one in signature.parameters.values()
    ]
    vars(call)["__signature__"] = signature.replace(parameters=shown)
    return cast(F, call)
