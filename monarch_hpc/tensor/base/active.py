"""What the running thread has activated."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from monarch_hpc import torch_internals


class ActiveState(threading.local):
    mesh: Any = None
    stream: Any = None  # `wiring` makes the main stream the default.
    block: Any = None  # The `Block` that holds its commands back.
    misuse: str | None = None  # The text of the latest. Python's operators swallow the error.
    stand_in: Callable[[Any], Any] | None = None  # While a propagator runs, this makes a tensor's fake.
    is_faking = False  # Whether it runs an op on fake tensors, to predict the result.
    worker: Any = None  # On a worker's stream, its executor.
    loan: Any = None  # While the arguments of an endpoint are pickled, this takes their tensors.


active = ActiveState()


@contextlib.contextmanager
def setting(name: str, value: Any) -> Iterator[None]:
    """Set one attribute of `active` for a while."""
    before = getattr(active, name)
    setattr(active, name, value)
    try:
        yield
    finally:
        setattr(active, name, before)


@contextlib.contextmanager
def locally() -> Iterator[None]:
    """Make torch act as if no mesh were active."""
    with torch_internals.without_dispatch_modes(), torch_internals.without_functions():
        yield
