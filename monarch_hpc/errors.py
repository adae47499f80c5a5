"""Every public exception."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class UsageError(ValueError):
    """A mistake in what the user asked for. The command line prints it with no traceback."""


class _Located(Exception):
    """An error that says where in a mesh it began: `rank` and `point` are in the view that was called."""

    rank: int | None = None
    point: Any = None
    hostname: str | None = None


class ActorError(_Located):
    """An endpoint raised `exception`. The actor lives on."""

    def __init__(self, exception: BaseException, message: str = "A remote actor call has failed.") -> None:
        super().__init__(exception, message)
        self.exception = exception

    def __str__(self) -> str:
        return self.args[1]


class SupervisionError(_Located, RuntimeError):
    """A call went to an actor that has failed or stopped, or whose proc or host has."""


class DeadlockError(RuntimeError):
    """A wait could never end, because what it waits for is in turn waiting for it."""


class TaskCrashed(RuntimeError):
    """A pool's task has ended with no result and no exception: it exited, was killed, or was lost with its host."""


class RunAgain(Exception):
    """A pool's task raises this once it has saved its state, to run again without spending a retry."""


class CallCancelled(Exception):
    """The call's future was cancelled."""


class CallTimeout(TimeoutError):
    """A wait ran out. The text asks the late ranks what they are running, so it is built only when read."""

    def __init__(self, describe: Callable[[], str]) -> None:
        super().__init__()
        self._describe = describe
        self._text: str | None = None

    def __str__(self) -> str:
        if self._text is None:
            self._text = self._describe()
        return self._text

    def __reduce__(self) -> tuple[Any, ...]:
        return TimeoutError, (str(self),)
