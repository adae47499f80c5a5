"""What a debugger needs to know of the code that has stopped, and a place for its session while an endpoint runs."""

from __future__ import annotations

from typing import Any

from monarch_hpc.actor.instance import Identity
from monarch_hpc.runtime.calls import context
from monarch_hpc.runtime.execution.runner import runs_endpoint
from monarch_hpc.runtime.execution.wiring import runtime

__all__ = ["identity_of", "is_stopping", "keep_session", "kept_session", "nearest_actor", "runs_endpoint"]


def nearest_actor() -> Any:
    """Return the running actor. A thread that an actor has started knows of none, and gets the proc's first."""
    if now := context.running.get():
        return now[0]
    registry = runtime().registry
    cells = [registry.main_actor, *registry.actors()]
    return next((cell for cell in cells if cell and cell.runner), None) or runtime().owner


def identity_of(actor: Any) -> Identity:
    """Return an actor's `name` and `rank`."""
    return Identity(actor.lineage)


def is_stopping(actor: Any) -> bool:
    """Say whether an actor, or its whole proc, has been told to end."""
    return bool(getattr(actor, "ending", None) or runtime().exit.reason)


def _running_call() -> int:
    return id((context.running.get() or (None, None))[1])


def keep_session(session: object) -> None:
    """Keep a session until the running endpoint ends. Then the debugger's `end` gets it."""
    runtime().breakpoints.sessions[_running_call()] = session


def kept_session() -> Any:
    """Return the session of the running endpoint, if it has one."""
    return runtime().breakpoints.sessions.get(_running_call())
