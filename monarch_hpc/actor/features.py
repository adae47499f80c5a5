"""Where the actor API reaches the features that are built on it. Each loads on first use."""

from __future__ import annotations

import contextlib
import functools
import importlib
import threading
from typing import Any

from monarch_hpc import config as settings
from monarch_hpc.runtime.calls.messenger import NODE

_LISTING_DELAY = 0.5  # A script that is over by then never touches the store.


def load(module: str) -> Any:
    return importlib.import_module(f"monarch_hpc.{module}")


def debug_controller() -> Any:
    """Return the debugger's actor, and start its server if no breakpoint has."""
    return load("debugger.controller").debug_controller()


def as_table(mesh: Any) -> str:
    return load("observe.tables").html(mesh)


@functools.cache
def enlist_soon() -> None:
    """Let `monarch stacks` and its like find this controller."""

    def enlist() -> None:
        with contextlib.suppress(OSError):  # Even the import fails if there are too many open files.
            load("observe.listing").enlist_quietly()

    thread = threading.Thread(target=enlist, name="monarch-list", daemon=True)
    NODE.later(_LISTING_DELAY, lambda: thread.start() if threading.main_thread().is_alive() else None)


class _Config:
    """Monarch's spelling of a setting that `configure` takes too."""

    __slots__ = ()

    @property
    def prefix_python_logs_with_actor(self) -> bool:
        return settings.current["prefix_python_logs_with_actor"]

    @prefix_python_logs_with_actor.setter
    def prefix_python_logs_with_actor(self, value: bool) -> None:
        settings.configure(prefix_python_logs_with_actor=value)


config = _Config()
