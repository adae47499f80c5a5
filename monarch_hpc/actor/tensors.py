"""Where the actor API reaches the tensor engine, which loads, with torch, only then."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from monarch_hpc.runtime.base.hooks import Hook
from monarch_hpc.runtime.pickling.base import PickleAgain

F = TypeVar("F", bound=Callable[..., Any])


class HoldsShards(PickleAgain):
    """Pickling has met a distributed tensor."""


def engine() -> Any:
    return Hook.TENSOR_ENGINE.load()


def takes_shards(verb: F) -> F:
    """Let a way to call or spawn actors take distributed tensors. It must pickle before it sends anything."""

    @functools.wraps(verb)
    def send(target: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return verb(target, *args, **kwargs)
        except HoldsShards:
            pass
        return engine().send_with_shards(target, functools.partial(verb, target, *args, **kwargs))

    return cast(F, send)
