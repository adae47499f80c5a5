"""The actor that runs the calling code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from monarch_hpc.runtime.calls import context

RunningActor = Any  # Only the functions of this module look inside one.


def current_actor() -> RunningActor:
    """Return the running actor. Outside any actor, the process stands for one."""
    return context.current()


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
    current_actor().chores.append(lambda _: action())
