"""The actor that runs the calling code, and the endpoint that it is in."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from monarch_hpc.actor.instance import Identity
from monarch_hpc.runtime.calls import context
from monarch_hpc.runtime.calls.context import current as current_actor
from monarch_hpc.runtime.execution import runner
from monarch_hpc.runtime.execution.wiring import runtime

RunningActor = Any  # Only the functions of this module look inside one.


def act_as(actor: RunningActor) -> None:
    """Make this thread part of an actor, for `current_rank()`, the debugger, and the ownership of what it spawns."""
    context.running.set((actor, None))


def fail(actor: RunningActor, where: str, error: BaseException) -> None:
    """Fail an actor, so that its owner hears "`where` raised `error`"."""
    actor.fail(where, error)


def proc_rank() -> int:
    """Return the rank of the running actor's proc in its `ProcGroup`, or -1 outside an actor."""
    actor, _ = context.running.get() or (None, None)
    return getattr(actor, "rank", -1)


def after_this_call(action: Callable[[], None]) -> None:
    """Have the running actor's thread do something before it takes its next message."""
    actor: RunningActor = current_actor()
    actor.chores.append(lambda _: action())


def nearest_actor() -> RunningActor:
    """Return the running actor. A thread that an actor has started knows of none, and gets the proc's first."""
    if now := context.running.get():
        return now[0]
    registry = runtime().registry
    cells = [registry.main_actor, *registry.actors()]
    return next((cell for cell in cells if cell and cell.runner), None) or runtime().owner


def identity_of(actor: RunningActor) -> Identity:
    """Return an actor's `name` and `rank`."""
    return Identity(actor.lineage)


def is_stopping(actor: RunningActor) -> bool:
    """Say whether an actor, or its whole proc, has been told to end."""
    return bool(getattr(actor, "exit_reason", None) or runtime().exit.reason)


def is_in_endpoint(stack: Iterable[FrameType]) -> bool:
    """Say whether a stack runs under an endpoint's own call, and not in a task or thread that one has started."""
    return any(runner.runs_endpoint(frame.f_code) for frame in stack)


def debug_session(make: Callable[[], Any]) -> Any:
    """Return the running endpoint's session, which is made once. The debugger's `end` gets it after the call."""
    sessions, call = runtime().breakpoints.sessions, id((context.running.get() or (None, None))[1])
    if call not in sessions:
        sessions[call] = make()
    return sessions[call]
