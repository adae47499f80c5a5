"""Runs a sync actor's code on its thread."""

from __future__ import annotations

import ctypes
import inspect
import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, CoroutineType
from typing import Any

from monarch_hpc.runtime.base import files, frames, future, system
from monarch_hpc.runtime.base.future import Future
from monarch_hpc.runtime.calls import context, tracebacks
from monarch_hpc.runtime.execution import activity, exporting
from monarch_hpc.runtime.execution.breakpoints import Breakpoints
from monarch_hpc.runtime.execution.cell import Cell, Key, ResponsePort, logger
from monarch_hpc.runtime.messaging import codec
from monarch_hpc.runtime.pickling.functions import closed_over
from monarch_hpc.runtime.protocol import wire

_RUNS_A_LOOP = {"run", "run_until_complete", "run_coroutine_threadsafe"}


@dataclass(frozen=True)
class Options:
    """What `@endpoint` leaves on a function, as its attribute `_monarch_endpoint`."""

    explicit_response_port: bool = False
    instrument: bool = True
    propagate: Any = None
    concurrent: bool = False


@dataclass(frozen=True)
class Method:
    name: str
    has_port: bool
    is_async: bool
    concurrent: bool
    instrument: bool


def is_async(function: Any, name: str) -> bool:
    """Say whether a method gives a coroutine: it is an `async def`, or a decorator's plain wrapper for one."""
    if inspect.iscoroutinefunction(function):
        return True
    function = getattr(function, "__func__", function)
    code = getattr(function, "__code__", None)
    if code and not _RUNS_A_LOOP.isdisjoint(code.co_names):
        return False
    if wrapped := getattr(function, "__wrapped__", None):
        return is_async(wrapped, name)
    inner = closed_over(function).values() if code and not frames.was_defined_as(code, name) else ()
    return any(inspect.iscoroutinefunction(one) and one.__name__ == name for one in inner)


class Interrupted(KeyboardInterrupt):
    """Raised in a running endpoint by `cancel(interrupt=True)`."""


class BaseRunner:
    """What sync and async actors share."""

    def __init__(self, cell: Cell, log: activity.SpanLog, breakpoints: Breakpoints) -> None:
        self.cell, self._log, self._breakpoints = cell, log, breakpoints
        self.actor: Any = None
        self.thread = threading.get_ident()
        self.thread_key = activity.thread_key_of(cell)
        self.methods: dict[str, Method] = {}
        breakpoints.catch()

    def construct(self, spawn: wire.Call) -> None:
        cell = self.cell
        context.running.set((cell, None))
        cell.replies.answer(spawn, wire.OK, codec.NONE)
        if cell.exit_reason:
            return
        cell.current, cell.since = spawn, time.monotonic()
        try:
            kind, args, kwargs = codec.loads(spawn.body)
            spawn.body = b""
            self.actor = kind(*args, **kwargs)
        except BaseException as error:
            cell.fail("Its __init__", error)
        cell.current = None

    def next_call(self) -> wire.Call | None:
        """Take the next call that needs the actor's code, and deal with those before it that do not."""
        cell = self.cell
        while cell.chores:
            try:
                self.follow(cell.chores.popleft()(self.actor))
            except Exception as error:
                cell.fail("Its hook", error)
        while not cell.exit_reason and (call := cell.mailbox.take()):
            if cell.cancelled and (call.sender, call.reply) in cell.cancelled:
                cell.replies.answer(call, wire.CANCELLED, b"")
            elif call.method[0] != "<":
                return call
            elif call.method == wire.READY:
                cell.replies.answer(call, wire.OK, codec.NONE)
            else:
                cell.cancelled.discard((call.sender, wire.decode_as(call.body)))
        return None

    def follow(self, result: Any) -> None:
        """Take what a chore has returned, which may be a coroutine."""

    def method_of(self, call: wire.Call) -> Method:
        """A leading + asks for a response port, for a method that is no endpoint."""
        method = self.methods.get(call.method)
        if method is None:
            name = call.method.removeprefix("+")
            function = getattr(self.actor, name)
            options = getattr(function, "_monarch_endpoint", Options())
            has_port = options.explicit_response_port or name != call.method
            method = Method(name, has_port, is_async(function, name), options.concurrent, options.instrument)
            self.methods[call.method] = method
        return method

    def bind(self, call: wire.Call, method: Method) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
        context.running.set((self.cell, call))
        args, kwargs = codec.loads(call.body)
        call.body = b""
        if method.has_port:
            args = (ResponsePort(self.cell, call), *args)
        if activity.TRACING in sys.modules and method.instrument:
            return exporting.endpoint(getattr(self.actor, method.name), method.name, method.is_async), args, kwargs
        return getattr(self.actor, method.name), args, kwargs

    def may_sleep(self) -> bool:
        """Say whether there is still nothing to do, after asking to be woken when there is."""
        cell = self.cell
        cell.asleep = True
        return not (cell.mailbox.queue or cell.failures or cell.chores or cell.exit_reason)

    def stop_children(self) -> Future[Any]:
        context.running.set((self.cell, None))
        return self.cell.stop_children("its owner has ended", self.cell.exit.patience())

    def let_go(self) -> None:
        """The actor's code has ended. What it has written must be in its files before anybody hears of that."""
        if self.actor is not None and self.cell.spec and not self.cell.spec.internal:
            files.flush_all()
        self.actor = None
        self.cell.finish()

    def log_cleanup_error(self, error: BaseException) -> None:
        logger.warning("__cleanup__ of %s raised:\n%s", self.cell.path, tracebacks.format_exception(error))

    def awaited(self) -> list[Future[Any]]:
        """Return what the actor waits for, and takes no message until it has."""
        return list(filter(None, [future.waits.blocked.get(self.thread)]))

    def work(self, has_queue: bool) -> list[tuple[str, int]]:
        """At the script's end, name what the actor has left to do, each with its kind."""
        call = self.cell.current
        if not call or not (has_queue or self.cell.exit.counts(call.origin)):
            return []
        return [(self.cell.title(call), wire.WAIT if self.awaited() else wire.WORK)]

    def origin(self) -> int:
        """Say what the code that the actor's thread is running is part of."""
        return wire.WORK

    def interrupt(self) -> bool:
        """Have a running sync endpoint unwind, before its proc is killed. Say whether there was one."""
        return False


def runs_endpoint(code: CodeType) -> bool:
    """Say whether this is the code in which a runner calls an endpoint."""
    runners: list[Any] = BaseRunner.__subclasses__()  # The async one is there once an actor has needed it.
    return any(code is runner._run.__code__ for runner in runners)


class SyncRunner(BaseRunner):
    def __init__(self, cell: Cell, log: activity.SpanLog, breakpoints: Breakpoints) -> None:
        super().__init__(cell, log, breakpoints)
        self._waiter = cell.messenger.inbox.waiter()
        self._interruptible: wire.Call | None = None
        self._interrupting = False
        self._interrupt_lock = threading.Lock()

    def run(self, spawn: wire.Call) -> None:
        cell = self.cell
        cell.runner = self
        self.construct(spawn)
        while not cell.exit_reason:
            cell.asleep = False
            if cell.failures:
                self._supervise()
            elif call := self.next_call():
                self._run(call)
                del call
            elif self.may_sleep() and self._waiter.sleep():
                cell.messenger.inbox.read()
        if not cell.exit_reason.orderly:
            cell.refuse_owed()
        future.wait_all([self.stop_children()], cell.exit.limit("mesh_terminate_timeout") + 1)
        if cleanup := getattr(self.actor, "__cleanup__", None):
            try:
                cleanup(cell.error)
            except BaseException as error:
                self.log_cleanup_error(error)
        del cleanup
        self.let_go()

    def _run(self, call: wire.Call) -> None:
        cell = self.cell
        cell.current, cell.since = call, time.monotonic()
        has_port, method = False, None
        try:
            method = self.method_of(call)
            if method.is_async:
                raise TypeError(f"{cell.title(call)} is an async def method, but the actor's endpoints are sync.")
            function, args, kwargs = self.bind(call, method)
            has_port = method.has_port
            try:
                self._interruptible = call
                if cell.cancelled and (call.sender, call.reply) in cell.cancelled:
                    raise Interrupted
                result = function(*args, **kwargs)
            finally:
                self._interruptible = None
                if self._interrupting:
                    self._withdraw_interrupt()
            if type(result) is CoroutineType:
                result.close()
                raise TypeError(f"{cell.title(call)} returned a coroutine. Make the actor's endpoints `async def`.")
            if self._breakpoints.sessions:
                self._breakpoints.end(cell, call)
            if not has_port:
                cell.reply_value(call, result)
        except Interrupted:
            self._interruptible = None
            self._breakpoints.end(cell, call)
            if cell.exit_reason and call.reply:
                cell.owed[id(call)] = call
            else:
                cell.replies.answer(call, wire.CANCELLED, b"")
        except BaseException as error:
            self._breakpoints.end(cell, call, error)
            cell.on_error(call, error, has_port)
        if method and method.instrument:
            self._log.spans.append((activity.ENDPOINT, method.name, self.thread_key, cell.since, time.monotonic()))
        cell.current = None
        cell.calls += 1

    def _supervise(self) -> None:
        failure = self.cell.failures.popleft()
        context.running.set((self.cell, None))
        try:
            if not getattr(self.actor, "__supervise__", lambda _: False)(failure):
                self.cell.escalate(failure, None)
        except BaseException as error:
            self.cell.escalate(failure, error)

    def wake(self) -> None:
        self._waiter.wake()

    def cancel(self, key: Key, interrupt: bool) -> None:
        if interrupt:
            with self._interrupt_lock:
                self._interrupting = True
                if (call := self._interruptible) and (call.sender, call.reply) == key:
                    self._raise_in_thread(ctypes.py_object(Interrupted))

    def interrupt(self) -> bool:
        call = self._interruptible
        if call and self.thread == threading.main_thread().ident:  # Only a signal ends a `sleep`.
            signal.pthread_kill(self.thread, system.INTERRUPT_SIGNAL)
        elif call:
            self.cancel((call.sender, call.reply), True)
        return call is not None

    def on_interrupt_signal(self) -> None:
        if self._interruptible and not future.is_in_runtime():
            raise Interrupted

    def _withdraw_interrupt(self) -> None:
        """An interrupt that comes too late must not land in the runtime's code."""
        with self._interrupt_lock:
            self._interrupting = False
            self._raise_in_thread(None)

    def _raise_in_thread(self, kind: Any) -> None:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self.thread), kind)

    def cancel_all(self) -> None:
        """A running sync endpoint is left to finish."""
