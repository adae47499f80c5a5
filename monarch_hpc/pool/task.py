"""One task in the pool's own process, its future, and its outcome as a result or an exception."""

from __future__ import annotations

import _thread
import functools
import reprlib
import shlex
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from concurrent.futures._base import PENDING
from typing import Any, NamedTuple, Protocol

from monarch_hpc.errors import TaskCrashed, UsageError
from monarch_hpc.extension import dealing, encoding
from monarch_hpc.pool.messages import Kind, Order
from monarch_hpc.pool.options import TaskOptions
from monarch_hpc.pool.packing import Blob, Packed

LOSSES, SIGNALLED_LOSSES = 3, 10


class RemoteTraceback(Exception):
    """The cause of a task's exception, which shows where on its host that was raised."""


class OutOfTime(UsageError):
    """The pool's hosts end too soon for a task, and it can get no others."""


class CommandRun(NamedTuple):
    """How a command has ended, on one rank."""

    status: int  # Or minus its signal.
    seconds: float
    peak_kib: int
    stdout: bytes
    stderr: bytes
    host: str


class CommandFailed(TaskCrashed):
    def __init__(self, message: str, cause: str, run: CommandRun) -> None:
        super().__init__(message)
        self.cause, self.run = cause, run


class _Manager(Protocol):
    def on_cancel(self) -> None: ...
    def follow(self, future: TaskFuture) -> None: ...


class _Condition(_thread.RLock):  # type: ignore[misc]
    """As much of `threading.Condition` as a future needs, in one object. That has eight, which the collector visits."""

    __slots__ = ("_waiters",)

    def wait(self, timeout: float | None = None) -> bool:
        self._waiters = getattr(self, "_waiters", [])
        return threading.Condition.wait(self, timeout)  # type: ignore[arg-type]

    def notify_all(self) -> None:
        if hasattr(self, "_waiters"):
            threading.Condition.notify(self, len(self._waiters))  # type: ignore[arg-type]


class TaskFuture(Future[Any]):
    attempts: Sequence[BaseException] = ()
    """The errors of the task's runs that have failed, the first first."""

    is_reused = False
    """Whether its result comes from an earlier run."""

    is_killed = False
    label: Any  # For whoever has submitted it.
    call: Any = None  # That which runs this task alone.
    manager: _Manager

    def __init__(self) -> None:
        self._condition, self._state, self._result, self._exception = _Condition(), PENDING, None, None  # type: ignore[assignment]
        self._waiters = []
        self._done_callbacks: list[Any] = []

    def result(self, timeout: float | None = None) -> Any:
        if self.call and not self._done_callbacks and (timeout is None or timeout >= 1):
            self.manager.follow(self)
        return super().result(timeout)

    def cancel(self) -> bool:
        if is_cancelled := super().cancel():
            self.manager.on_cancel()
        return is_cancelled

    def set_pending(self) -> None:
        """The task waits again, and so can be cancelled."""
        self._state = PENDING


class Task(dealing.DealtTask):
    __slots__ = ("arguments", "awaited", "call", "function", "future", "key", "options", "refusal", "results")
    function: Packed
    arguments: Packed | list[Any]

    def __init__(self, options: TaskOptions, pace: dealing.Pace, call: tuple[Any, Any, Any]) -> None:
        super().__init__(options.needs, pace, options.retries, SIGNALLED_LOSSES if options.signal else LOSSES)
        self.options, self.call, self.future, self.key = options, call, TaskFuture(), b""
        self.awaited: Sequence[Future[Any]] = ()
        self.results: Sequence[Packed] = ()
        self.refusal: Exception | None = None  # Why it cannot be pickled.

    @property
    def size(self) -> int:
        return 0 if self.refusal or isinstance(self.arguments, list) else self.arguments.size

    def order(self, blobs: list[Blob]) -> Order:
        """Return what its worker needs, and add the blobs that must be there first."""
        function, arguments = self.function, self.arguments
        if function.blobs:
            blobs += function.blobs
        if isinstance(arguments, list):
            return function.wire, arguments, ()
        for packed in (arguments, *self.results):
            blobs += packed.blobs
        return function.wire, arguments.wire, tuple([result.wire for result in self.results])

    def __str__(self) -> str:
        function, args, kwargs = self.call
        if self.options.is_command:
            return shlex.join(args)
        words = [*map(reprlib.repr, args), *(f"{name}={reprlib.repr(value)}" for name, value in kwargs.items())]
        while isinstance(function, functools.partial):
            function = function.func
        return f"{getattr(function, '__qualname__', type(function).__qualname__)}({', '.join(words)})"

    def read(self, outcome: tuple[Any, ...], buffers: Sequence[Any], place: str) -> tuple[Any, BaseException | None]:
        """Return the result, or else the exception, in an outcome that is no atom. `place` names its host."""
        if outcome[0] == Kind.VALUE:
            try:
                value = encoding.loads(outcome[1], iter(buffers))
            except Exception as error:
                error.__cause__ = RemoteTraceback(f"The result of the task {self} cannot be loaded here.")
                return None, error
            return CommandRun(*value, place) if self.options.is_command else value, None  # type: ignore[call-arg]
        if outcome[0] == Kind.EXIT:
            message = f"The task {self}, on {place}, {outcome[1]}."
            if self.options.is_command:
                return None, CommandFailed(message, outcome[1], CommandRun(*outcome[2], place))  # type: ignore[call-arg]
            return None, TaskCrashed(message)
        _, data, summary, text = outcome
        try:
            raised = encoding.loads(data)
        except Exception:
            raised = encoding.stand_in(summary)
        cause = RemoteTraceback(f"The task {self} raised this on {place}:\n{encoding.with_source(text)}")
        object.__setattr__(raised, "__cause__", cause)  # Its class may be a frozen dataclass.
        return None, raised
