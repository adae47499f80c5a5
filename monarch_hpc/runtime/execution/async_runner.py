"""Runs an async actor's code under its own event loop."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import select
import selectors
import threading
import time
from collections.abc import Callable, Coroutine
from typing import Any

from monarch_hpc import config
from monarch_hpc.runtime.calls.future import Future
from monarch_hpc.runtime.calls.node import NODE
from monarch_hpc.runtime.calls.reports import MeshFailure
from monarch_hpc.runtime.execution import activity, breakpoints, context
from monarch_hpc.runtime.execution.cell import Cell, Key, answer
from monarch_hpc.runtime.execution.runner import BaseRunner
from monarch_hpc.runtime.protocol import wire

_YIELD_EVERY = 32


class _Selector(selectors.EpollSelector):
    """Makes an idle loop a guest of the inbox."""

    def __init__(self) -> None:
        super().__init__()
        self._epoll: select.epoll = self._selector  # type: ignore[attr-defined]
        self._keys, self._shared = self.get_map(), NODE.inbox.shared
        NODE.inbox.share(self._epoll)

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        ready = []
        for fd, event in self._epoll.poll(-1 if timeout is None else max(timeout, 0), 256):
            if fd in self._shared:
                NODE.inbox.read()
            elif key := self._keys.get(fd):
                # An error or a hang-up counts as both.
                may_read, may_write = bool(event & ~select.EPOLLOUT), bool(event & ~select.EPOLLIN)
                ready.append((key, key.events & (may_read * selectors.EVENT_READ | may_write * selectors.EVENT_WRITE)))
        return ready


class AsyncRunner(BaseRunner):
    """One task, the pump, runs messages one at a time. Concurrent endpoints and hooks get tasks of their own."""

    def __init__(self, cell: Cell) -> None:
        super().__init__(cell)
        self._loop = asyncio.SelectorEventLoop(_Selector())
        self._bell: asyncio.Future[None] | None = None
        self._running: dict[asyncio.Task[Any], wire.Call] = {}
        self._cancelled: set[asyncio.Task[Any]] = set()
        self._side_tasks: set[asyncio.Task[None]] = set()

    def run(self, spawn: wire.Call) -> None:
        loop = self._loop
        asyncio.set_event_loop(loop)
        self._pump = loop.create_task(self._live(spawn))
        self.cell.runner = self
        try:
            while not self._pump.done():
                try:
                    loop.run_until_complete(self._pump)
                except (SystemExit, KeyboardInterrupt) as error:
                    self.cell.fail("One of its tasks", error)
            loop.run_until_complete(self._cancel_and_wait(asyncio.all_tasks(loop), config.seconds("cleanup_timeout")))
            loop.run_until_complete(loop.shutdown_asyncgens())
        finally:
            asyncio.set_event_loop(None)
            loop.close()
            self.actor = None
            self.cell.finish()

    async def _live(self, spawn: wire.Call) -> None:
        cell, loop, streak = self.cell, self._loop, 0
        self.construct(spawn)
        while not cell.ending:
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
                streak, self._bell = 0, loop.create_future()
                await self._bell
        await self._cancel_and_wait(self._side_tasks, None)
        if not cell.ending.orderly:
            cell.refuse_owed()
        await asyncio.wait([self.stop_children().as_asyncio()], timeout=config.seconds("mesh_terminate_timeout") + 1)
        if cleanup := getattr(self.actor, "__cleanup__", None):
            try:
                if inspect.isawaitable(result := cleanup(cell.error)):
                    await asyncio.wait_for(result, config.seconds("cleanup_timeout"))
            except BaseException as error:
                self.log_cleanup_error(error)

    async def _cancel_and_wait(self, tasks: set[asyncio.Task[Any]], timeout: float | None) -> None:
        for task in tasks - self._cancelled:
            self._cancel(task)
        if tasks:
            await asyncio.wait(list(tasks), timeout=timeout)

    def _dispatch(self, call: wire.Call) -> Coroutine[Any, Any, None]:
        try:
            concurrent = self.method_of(call).concurrent
        except AttributeError:  # `_run` reports it.
            concurrent = False
        if not concurrent:
            return self._run(call, self._pump)
        self._start(lambda: self._run(call, asyncio.current_task()))
        return asyncio.sleep(0)

    def _start(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        async def begin() -> None:
            await work()

        task = self._loop.create_task(begin())
        self._side_tasks.add(task)
        task.add_done_callback(self._side_tasks.discard)

    async def _run(self, call: wire.Call, task: Any) -> None:
        cell, began = self.cell, time.monotonic()
        if task is self._pump:
            cell.current, cell.since = call, began
        else:
            activity.open_spans[id(call)] = (activity.ENDPOINT, call.method.strip("+"), self.lane, began)
        self._running[task] = call
        has_port, method = False, None
        try:
            method = self.method_of(call)
            function, args, kwargs = self.bind(call, method)
            has_port = method.has_port
            result = function(*args, **kwargs)
            if method.is_async:
                result = await result
            if breakpoints.sessions:
                breakpoints.end(cell, call)
            if not has_port:
                cell.reply_value(call, result)
        except BaseException as error:
            breakpoints.end(cell, call, error)
            if task not in self._cancelled or not isinstance(error, asyncio.CancelledError):
                cell.on_error(call, error, has_port)
            elif not cell.ending:
                answer(call, wire.CANCELLED, b"")
            elif not has_port and call.reply:
                cell.owed[id(call)] = call
        del self._running[task]
        if task in self._cancelled:
            self._cancelled.remove(task)
            getattr(task, "uncancel", int)()  # Python 3.10 keeps no count to undo.
        if method and method.instrument:
            activity.spans.append((activity.ENDPOINT, method.name, self.lane, began, time.monotonic()))
        if task is self._pump:
            cell.current = None
        else:
            del activity.open_spans[id(call)]
        cell.calls += 1

    def follow(self, result: Any) -> None:
        async def finish() -> None:
            try:
                await result
            except Exception as error:
                self.cell.fail("Its hook", error)

        if inspect.isawaitable(result):
            self._start(finish)

    def _start_hooks(self) -> None:
        while self.cell.failures and not self.cell.ending:
            failure = self.cell.failures.popleft()
            self._start(lambda failure=failure: self._supervise(failure))  # type: ignore[misc]

    async def _supervise(self, failure: MeshFailure) -> None:
        context.running.set((self.cell, None))
        try:
            handled = getattr(self.actor, "__supervise__", lambda _: False)(failure)
            if not (await handled if inspect.isawaitable(handled) else handled):
                self.cell.escalate(failure, None)
        except BaseException as error:
            if not self.cell.ending:
                self.cell.escalate(failure, error)

    def _in_loop(self, action: Callable[..., None], *args: Any) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(action, *args)

    def wake(self) -> None:
        if threading.get_ident() == self.thread and not self.cell.failures:
            self._ring()
        else:
            self._in_loop(self._ring)

    def _ring(self) -> None:
        if self.cell.failures:
            self._start_hooks()
        if self._bell and not self._bell.done():
            self._bell.set_result(None)

    def _cancel(self, task: asyncio.Task[Any]) -> None:
        if task not in self._cancelled:
            self._cancelled.add(task)
            task.cancel()

    def _cancel_running(self, key: Key | None) -> None:
        for task, call in self._running.items():
            if key is None or key == (call.sender, call.reply):
                self._cancel(task)

    def cancel(self, key: Key, interrupt: bool) -> None:
        self._in_loop(self._cancel_running, key)

    def cancel_all(self) -> None:
        self._in_loop(self._cancel_running, None)

    def awaited(self) -> list[Future[Any]]:
        """Follow the pump through tasks and `gather`, which need all their parts, but not `wait` or a timeout."""
        found = super().awaited()
        waiters: list[Any] = [self._pump] if self.cell.current else []
        for waiter in waiters:
            if hasattr(waiter, "stands_for"):
                found.append(waiter.stands_for)
            waiters += filter(None, [getattr(waiter, "_fut_waiter", None), *getattr(waiter, "_children", ())])
        return found
