"""Changes to torch and other libraries that last only while they are needed. Importing the engine makes none."""

from __future__ import annotations

import atexit
import contextlib
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

_ABSENT = object()


class Patches:
    """Holds in all threads from the first `acquire` to the last `release`, so a patch checks `active.mesh` itself."""

    def __init__(self) -> None:
        self._changes: list[Callable[[], AbstractContextManager[Any]]] = []
        self._users: set[object] = set()
        self._undo = contextlib.ExitStack()
        self._lock = threading.Lock()
        atexit.register(self._undo.close)  # Or a patch would run after Python has emptied its module.

    def add(self, change: Callable[[], AbstractContextManager[Any]]) -> None:
        with self._lock:
            self._changes.append(change)
            if self._users:
                self._undo.enter_context(change())

    def wrap(self, owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
        """Replace an attribute of a module or a class with `wrapper(original)`."""
        self.add(lambda: replacing(owner, name, wrapper(getattr(owner, name))))

    def acquire(self, user: object) -> None:
        with self._lock:
            for change in () if self._users else self._changes:
                self._undo.enter_context(change())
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


while_active = Patches()  # While any thread has a mesh active.
while_running = Patches()  # From the start of an engine, even one with no workers, until the last one has exited.
