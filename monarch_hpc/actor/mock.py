"""Stand-ins for tests: another class for an actor, or a tensor engine with no workers.

A patch holds in the process that made it, and in the procs on which that process spawns actors meanwhile.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, cast

from monarch_hpc.actor.calls.declaration import Actor
from monarch_hpc.errors import SupervisionError
from monarch_hpc.runtime.execution import exporting

F = TypeVar("F", bound=Callable[..., Any])
RunOnProcs = Callable[..., object]  # Takes a function and its arguments, and waits for it.


@dataclass
class ActivePatch:
    target: type | str  # An actor's class; or, for its tensor engine, the full name of that class.
    stand_in: Any
    lent_to: list[RunOnProcs] = field(default_factory=list)
    meshes: dict[Any, Any] = field(default_factory=dict)  # What an engine's stand-in has made.


active: dict[str, ActivePatch] = {}  # By id, the oldest first.


def find(target: type | str) -> ActivePatch | None:
    return next((patch for patch in reversed(list(active.values())) if patch.target == target), None)


def get_actor_class(cls: Any) -> Any:
    """Return the class that `spawn` builds for this one."""
    return patch.stand_in if (patch := find(cls)) else cls


def lend(run: RunOnProcs) -> None:
    """Have the patches hold in some procs too, until they end here."""
    patches = dict(active)
    for patch in patches.values():
        patch.lent_to.append(run)
    with contextlib.suppress(SupervisionError):  # The spawn reports it.
        run(_adopt, {id: replace(patch, lent_to=[], meshes={}) for id, patch in patches.items()})


def _adopt(patches: dict[str, ActivePatch]) -> None:
    for id, patch in patches.items():
        active.setdefault(id, patch)


def _end(id: str) -> None:
    for run in patch.lent_to if (patch := active.pop(id, None)) else ():
        with contextlib.suppress(SupervisionError):
            run(_end, id)


class _MockScope:
    """A context manager, and a decorator of functions, sync or async."""

    def __init__(self, target: type | str, stand_in: Any) -> None:
        self._target, self._stand_in, self._blocks = target, stand_in, contextlib.ExitStack()

    @contextlib.contextmanager
    def _block(self) -> Iterator[None]:
        active[id := os.urandom(8).hex()] = ActivePatch(self._target, self._stand_in)
        try:
            yield
        finally:
            _end(id)

    def __enter__(self) -> None:
        self._blocks.enter_context(self._block())

    def __exit__(self, *error: object) -> None:
        self._blocks.close()

    def __call__(self, function: F) -> F:
        patched = exporting.inside(self._block, function, inspect.iscoroutinefunction(function))
        return cast(F, functools.wraps(function)(patched))


def _checked(kind: type) -> type:
    if not (isinstance(kind, type) and issubclass(kind, Actor)):
        raise TypeError(f"A patch takes a subclass of Actor, not {kind!r}.")
    return kind


def patch_actor(original: type, mock: type) -> _MockScope:
    """Make `spawn` build `mock` where it is asked for `original`, for one `with` block or one decorated function."""
    return _MockScope(_checked(original), _checked(mock))


def patch_tensor_engine(actor_class: type, mock_factory: Callable[[Any], Any] | None = None) -> _MockScope:
    """Like `patch_actor`, for the tensors that this class's actors make in `procs.activate()`.

    Args:
        mock_factory: Returns the `DeviceMesh` for a `ProcMesh`, such as that of a `Simulator`. By default no op
            runs, all checks apply, and fetches give zeros.
    """
    return _MockScope(f"{_checked(actor_class).__module__}.{actor_class.__name__}", mock_factory)
