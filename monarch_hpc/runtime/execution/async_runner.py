"""Runs an async actor's code under its own event loop."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import inspect
import select
import selectors
import threading
import time
from collections.abc import Callable, Coroutine
from types import CoroutineType
from typing import Any

from monarch_hpc import config
from monarch_hpc.runtime.base.future import Future
from monarch_hpc.runtime.calls import context
from monarch_hpc.runtime.calls.reports import MeshFailure
from monarch_hpc.runtime.execution import activity, tasks
from monarch_hpc.runtime.execution.breakpoints import Breakpoints
from monarch_hpc.runtime.execution.cell import Cell, Key, logger
from monarch_hpc.runtime.execution.runner import BaseRunner
from monarch_hpc.runtime.messaging.inbox import Inbox
from monarch_hpc.runtime.protocol import wire
from monarch_hpc.runtime.sockets.loop import Poller

_YIELD_EVERY = 32


class _Selector(selectors.EpollSelector):
    """Makes an idle loop a waiter of the inbox."""

    def __init__(self, inbox: Inbox) -> None:
        super().__init__()
        self._epoll: select.epoll = self._selector  # type: ignore[attr-defined]
        self._keys, self._inbox, self._shared = self.get_map(), inbox, inbox.shared
        self._wait = Poller(self._epoll).wait
        inbox.share(self._epoll)

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        ready = []
        for fd, event in self._wait(-1 if timeout is None else min(max(timeout, 0), 3600)):
            if fd in self._shared:
                self._inbox.read()
            elif key := self._keys.get(fd):
                # An error or a hang-up counts as both.
                may_read, may_write = bool(event & ~select.EPOLLOUT), bool(event & ~select.EPOLLIN)
                ready.append((key, key.events & (may_read * selectors.EVENT_READ | may_write * selectors.EVENT_WRITE)))
        return ready


def _is_cancelling(task: Any, if_unknown: bool) -> bool:
    return task.cancelling() > 0 if hasattr(task, "cancelling") else if_unknown  # Python 3.10 keeps no count.


def _name_of(task: asyncio.Task[Any]) -> str:
    return getattr(task.get_coro(), "__qualname__", task.get_name())


class AsyncRunner(BaseRunner):
    """One task, the pump, runs messages one at a time. Concurrent endpoints and hooks get tasks of their own."""

    def __init__(self, cell: Cell, log: activity.SpanLog, breakpoints: Breakpoints) -> None:
        super().__init__(cell, log, breakpoints)
        self._loop = asyncio.SelectorEventLoop(_Selector(cell.messenger.inbox))
        self._wakeup: asyncio.Future[None] | None = None
        self.running: dict[asyncio.Task[Any], wire.Call] = {}
        self._cancelled: set[asyncio.Task[Any]] = set()
        self._side_tasks: set[asyncio.Task[None]] = set()
        self._doomed: dict[asyncio.Task[Any], float] = {}  # Endless loops, and since when they are to be cancelled.
        self._context = contextvars.copy_context()  # What the latest pump left.

    def run(self, spawn: wire.Call) -> None:
        loop = self._loop
        asyncio.set_event_loop(loop)
        self._pump = loop.create_task(self._live(spawn))
        self.cell.runner = self
        try:
            self._run_pump()
            while not self.cell.exit_reason:  # The actor has cancelled all its loop's tasks, the pump among them.
                self._pump = self._context.run(loop.create_task, self._live(None))
                self._run_pump()
            self._pump = self._context.run(loop.create_task, self._clean_up())
            self._run_pump()
            loop.run_until_complete(self._cancel_and_wait(asyncio.all_tasks(loop), config.seconds("cleanup_timeout")))
            loop.run_until_complete(loop.shutdown_asyncgens())
        finally:
            asyncio.set_event_loop(None)
            loop.close()
        self.let_go()

    def _run_pump(self) -> None:
        self._pump.add_done_callback(lambda _: self._loop.stop())
        while not self._pump.done():
            try:
                self._loop.run_forever()
            except (SystemExit, KeyboardInterrupt) as error:
                self.cell.fail("One of its tasks", error)
        if not self._pump.cancelled():
            self._pump.result()

    async def _live(self, spawn: wire.Call | None) -> None:
        try:
            if spawn:
                self.construct(spawn)
            await self._serve()
        finally:
            self._context = contextvars.copy_context()

    async def _serve(self) -> None:
        cell, loop, streak = self.cell, self._loop, 0
        while not cell.exit_reason:
            cell.asleep = False
            if cell.failures:
                self._start_hooks()
            # Endpoints that never await would otherwise starve the actor's other tasks.
            if loop._ready or streak > _YIELD_EVERY:  # type: ignore[attr-defined]
                streak = 0
                await asyncio.sleep(0)
            if call := self.next_call():
                streak += 1
                await self._dispatch(call)
                del call
            elif self.may_sleep():
                streak, self._wakeup = 0, loop.create_future()
                await self._wakeup

    async def _clean_up(self) -> None:
        cell = self.cell
        await self._cancel_and_wait(self._side_tasks, None)
        if not cell.exit_reason.orderly:  # type: ignore[union-attr]
            cell.refuse_owed()
        await asyncio.wait([self.stop_children().as_asyncio()], timeout=cell.exit.limit("mesh_terminate_timeout") + 1)
        if cleanup := getattr(self.actor, "__cleanup__", None):
            is_set = config.is_set("cleanup_timeout")
            limit = config.seconds("cleanup_timeout") if is_set else cell.exit.limit("cleanup_timeout")
            try:
                if inspect.isawaitable(result := cleanup(cell.error)):
                    await asyncio.wait_for(result, limit)
            except BaseException as error:
                self.log_cleanup_error(error)

    async def _cancel_and_wait(self, left: set[asyncio.Task[Any]], timeout: float | None) -> None:
        for task in left - self._cancelled:
            self._cancel(task)
        if left:
            await asyncio.wait(list(left), timeout=timeout)

    def _dispatch(self, call: wire.Call) -> Coroutine[Any, Any, None]:
        try:
            concurrent = self.method_of(call).concurrent
        except AttributeError:  # `_run` reports it.
            concurrent = False
        if not concurrent:
            return self._run(call, self._pump)
        task = self._start(lambda: self._run(call, asyncio.current_task()))
        task.add_done_callback(lambda _: self._on_cancelled(call, False) if task.cancelled() else None)  # Unstarted.
        return asyncio.sleep(0)

    def _start(self, work: Callable[[], Coroutine[Any, Any, None]]) -> asyncio.Task[None]:
        async def begin() -> None:
            await work()

        task = self._loop.create_task(begin())
        self._side_tasks.add(task)
        task.add_done_callback(self._side_tasks.discard)
        return task

    async def _run(self, call: wire.Call, task: Any) -> None:
        cell, began = self.cell, time.monotonic()
        if task is self._pump:
            cell.current, cell.since = call, began
        else:
            self._log.open[id(call)] = (activity.ENDPOINT, call.method.strip("+"), self.thread_key, began)
        self.running[task] = call
        has_port, method = False, None
        try:
            method = self.method_of(call)
            function, args, kwargs = self.bind(call, method)
            has_port = method.has_port
            result = function(*args, **kwargs)
            if type(result) is CoroutineType or (method.is_async and inspect.isawaitable(result)):
                result = await result
            if self._breakpoints.sessions:
                self._breakpoints.end(cell, call)
            if not has_port:
                cell.reply_value(call, result)
        except BaseException as error:
            self._breakpoints.end(cell, call, error)
            if isinstance(error, asyncio.CancelledError) and self._is_cancelled(task):
                self._on_cancelled(call, has_port)
            else:
                cell.on_error(call, error, has_port)
        del self.running[task]
        self._cancelled.discard(task)
        while _is_cancelling(task, False):
            task.uncancel()
        if method and method.instrument:
            self._log.spans.append((activity.ENDPOINT, method.name, self.thread_key, began, time.monotonic()))
        if task is self._pump:
            cell.current = None
        else:
            del self._log.open[id(call)]
        cell.calls += 1

    def _is_cancelled(self, task: asyncio.Task[Any]) -> bool:
        """At the script's end, an endless loop that it awaits may have been cancelled in its place."""
        return task in self._cancelled or _is_cancelling(task, True) or self.cell.exit.origin is not None

    def _on_cancelled(self, call: wire.Call, has_port: bool) -> None:
        if not self.cell.exit_reason:
            self.cell.replies.answer(call, wire.CANCELLED, b"")
        elif not has_port and call.reply:
            self.cell.owed[id(call)] = call

    def follow(self, result: Any) -> None:
        async def finish() -> None:
            try:
                await result
            except Exception as error:
                self.cell.fail("Its hook", error)

        if inspect.isawaitable(result):
            self._start(finish)

    def _start_hooks(self) -> None:
        while self.cell.failures and not self.cell.exit_reason:
            failure = self.cell.failures.popleft()
            self._start(lambda failure=failure: self._supervise(failure))  # type: ignore[misc]

    async def _supervise(self, failure: MeshFailure) -> None:
        context.running.set((self.cell, None))
        try:
            handled = getattr(self.actor, "__supervise__", lambda _: False)(failure)
            if not (await handled if inspect.isawaitable(handled) else handled):
                self.cell.escalate(failure, None)
        except BaseException as error:
            if not self.cell.exit_reason:
                self.cell.escalate(failure, error)

    def _in_loop(self, action: Callable[..., None], *args: Any) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(action, *args)

    def wake(self) -> None:
        if threading.get_ident() == self.thread and not self.cell.failures:
            self._notify()
        else:
            self._in_loop(self._notify)

    def _notify(self) -> None:
        if self.cell.failures:
            self._start_hooks()
        if self._wakeup and not self._wakeup.done():
            self._wakeup.set_result(None)

    def _cancel(self, task: asyncio.Task[Any]) -> None:
        if task not in self._cancelled:
            self._cancelled.add(task)
            task.cancel()

    def _cancel_running(self, key: Key | None) -> None:
        for task, call in self.running.items():
            if key is None or key == (call.sender, call.reply):
                self._cancel(task)

    def cancel(self, key: Key, interrupt: bool) -> None:
        self._in_loop(self._cancel_running, key)

    def cancel_all(self) -> None:
        self._in_loop(self._cancel_running, None)

    def work(self, has_queue: bool) -> list[tuple[str, int]]:
        cell, found = self.cell, []
        if (call := cell.current) and self._pump not in self.running:
            return [(cell.title(call), wire.WORK)]
        for task in asyncio.all_tasks(self._loop):
            call, seen = self.running.get(task), tasks.TaskView(task, self.thread)
            if not call and (task is self._pump or self._is_a_librarys(task, seen)):
                continue
            name = cell.title(call) if call else f"the task {_name_of(task)} of {cell.lineage[-1][0]}"
            state, blocks_queue = seen.state, has_queue and task is self._pump
            if state == tasks.TaskState.BUSY:
                if blocks_queue or not call or cell.exit.counts(call.origin):
                    found.append((name, wire.WAIT if tasks.calls_awaited_by(task) else wire.WORK))
            elif state == tasks.TaskState.LOOPING:
                found.append((name, wire.WORK if blocks_queue else wire.LOOP))
                if seen.is_endless and not seen.is_consumer and (blocks_queue or cell.exit.stage > wire.DRAINING):
                    self._in_loop(self._end_loop, task, name)
            elif call and (blocks_queue or (call.reply and call.sender != cell.messenger.controller)):
                found += [(name, wire.WAIT)] * blocks_queue
                if cell.exit.stage == wire.UNBLOCKING:
                    self._in_loop(self._cancel_call, task, call)
        return found

    def _is_a_librarys(self, task: asyncio.Task[Any], seen: tasks.TaskView) -> bool:
        """Such a task is cancelled at the end, as `asyncio.run` would."""
        return seen.is_a_librarys and task not in self._side_tasks and task is not self._pump

    def _cancel_call(self, task: asyncio.Task[Any], call: wire.Call) -> None:
        if self.running.get(task) is call:
            self._cancel(task)

    def _end_loop(self, task: asyncio.Task[Any], name: str) -> None:
        """Cancel an endless loop, but give it some time to leave a `with` block first."""
        seen, since = tasks.TaskView(task, self.thread), self._doomed.setdefault(task, time.monotonic())
        is_late = time.monotonic() > since + config.seconds("stop_actor_timeout")
        if seen.is_endless and task not in self._cancelled and (is_late or not seen.is_in_block):
            if seen.is_in_block:
                logger.warning("The endless loop of %s is cancelled inside a `with` block.", name)
            self._cancel(task)

    def origin(self) -> int:
        task = asyncio.current_task(self._loop)
        if task is None or self._is_a_librarys(task, seen := tasks.TaskView(task, self.thread)):
            return wire.DAEMON
        return wire.LOOP if seen.is_endless else wire.WORK

    def awaited(self) -> list[Future[Any]]:
        return super().awaited() + (tasks.calls_awaited_by(self._pump) if self.cell.current else [])
