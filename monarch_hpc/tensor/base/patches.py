"""Changes to torch and other libraries. A module only lists them, as `CHANGES`, and `wiring` installs them."""

from __future__ import annotations

import atexit
import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

Patch = Callable[[], AbstractContextManager[Any]]
Rewrite = Callable[[Any, Any, Any], tuple[Any, Any, Any]]
_ABSENT = object()


class Changes(NamedTuple):
    """What one module needs to have installed."""

    methods: Mapping[str, Any] = {}  # For our `Tensor`.
    # It changes the function, arguments and keywords of calls to torch. Of the most common calls, those under a mesh
    # that begin with a distributed tensor and have no keyword `device`, it sees only the ones to `rewritten`.
    rewrite: Rewrite | None = None
    rewritten: Collection[Any] = ()
    # It runs when a thread goes from no mesh to one, even for one call, and returns what undoes it.
    per_thread: Callable[[], Callable[[], None]] | None = None
    while_active: Sequence[Patch] = ()  # While any thread has a mesh active.
    while_running: Sequence[Patch] = ()  # From the start of an engine, even one with no workers, until the last exits.
    once_started: Sequence[Patch] = ()  # From the start of the first engine until Python exits.


class Patches:
    """Holds in all threads from the first `acquire` to the last `release`, so a patch checks `active.mesh` itself."""

    def __init__(self) -> None:
        self.patches: list[Patch] = []
        self._users: set[object] = set()
        self._undo = contextlib.ExitStack()
        self._lock = threading.Lock()
        atexit.register(self._undo.close)  # Or a patch would run after Python has emptied its module.

    def acquire(self, user: object) -> None:
        with self._lock:
            for patch in () if self._users else self.patches:
                self._undo.enter_context(patch())
            self._users.add(user)

    def release(self, user: object) -> None:
        with self._lock:
            self._users.discard(user)
            if not self._users:
                self._undo.close()


@contextlib.contextmanager
def replacing(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if before is _ABSENT else setattr(owner, name, before)


def wrapping(owner: Any, name: str, wrapper: Callable[..., Any], *args: Any) -> Patch:
    """Return a patch that replaces an attribute of a module or a class with `wrapper(*args, original)`."""
    return lambda: replacing(owner, name, wrapper(*args, getattr(owner, name)))


def routing(owner: Any, name: str, route: Callable[..., Any], *first: Any) -> Patch:
    """Return a patch that has a module's function call `route(*first, original, ...)`."""
    return wrapping(owner, name, functools.partial, route, *first)


class TorchHooks:
    """The `Changes` of all modules, put together."""

    def __init__(self) -> None:
        self.rewrites: list[Rewrite] = []
        self.rewritten: dict[Any, list[Rewrite]] = {}
        self.per_thread: list[Callable[[], Callable[[], None]]] = []
        self.while_active, self.while_running, self.once_started = Patches(), Patches(), Patches()


hooks = TorchHooks()
