"""What an asyncio task is up to, for the script's end, which waits for some tasks and cancels others."""

from __future__ import annotations

import asyncio
import enum
import gc
import inspect
import linecache
import re
import sys
import traceback
from types import FrameType
from typing import Any

from monarch_hpc.runtime.base.frames import belongs_to, function_in, is_installed, is_ours
from monarch_hpc.runtime.base.future import Future
from monarch_hpc.runtime.execution.tasks.loops import Place, place_of

_WAITS = {("locks.py", "wait"), ("locks.py", "acquire"), ("queues.py", "get"), ("queues.py", "put")}
_FOR_EVER = re.compile(r"await [\w.()]*\b(Future|create_future)\(\)")
_DAY = 86400


class TaskState(enum.IntEnum):
    IDLE = 0  # It waits for an event, a lock, a queue or a channel.
    LOOPING = 1  # It is at work in an endless loop.
    BUSY = 2


class TaskView:
    """A task as it is now, whose loop runs on `thread`."""

    def __init__(self, task: asyncio.Task[Any], thread: int) -> None:
        self._task, self._thread = task, thread
        self.frames = _frames_of(task.get_coro(), thread)
        self._places = _from_endless_loop(self.frames)

    @property
    def is_endless(self) -> bool:
        return bool(self._places)

    @property
    def is_consumer(self) -> bool:
        return self.is_endless and self._places[0].is_consumer

    @property
    def is_in_block(self) -> bool:
        """Say whether its endless loop is in a `with` block, as when it writes a file."""
        return any(place.is_in_block for place in self._places)

    @property
    def is_a_librarys(self) -> bool:
        return all(is_installed(frame.f_code.co_filename) for frame in self.frames)

    @property
    def state(self) -> TaskState:
        waiter = getattr(self._task, "_fut_waiter", None)
        state = TaskState.BUSY
        if waiter is not None and not waiter.done():
            if others := self._awaited_tasks(waiter):
                state = max(TaskView(other, self._thread).state for other in others)
            elif self._is_parked(waiter):
                state = TaskState.IDLE
        return min(state, TaskState.LOOPING) if self.is_endless else state

    def _is_parked(self, waiter: Any) -> bool:
        if hasattr(waiter, "stands_for") or not self.frames:
            return getattr(getattr(waiter, "stands_for", None), "_is_receipt", False)
        code, line = self.frames[-1].f_code, self.frames[-1].f_lineno or 0
        if not (function := function_in(code, asyncio)):
            return bool(_FOR_EVER.search(linecache.getline(code.co_filename, line)))
        if function[1] == "sleep":
            return self.frames[-1].f_locals.get("delay", 0) >= _DAY
        return function[1] == "serve_forever" or function in _WAITS

    def _awaited_tasks(self, waiter: Any) -> list[asyncio.Task[Any]]:
        """Follow a plain `await`, `gather`, `wait`, `wait_for` and a `TaskGroup`."""
        found = [waiter, *getattr(waiter, "_children", ())]
        if self.frames and belongs_to(self.frames[-1].f_code.co_filename, asyncio):
            variables = self.frames[-1].f_locals
            found += [variables.get("fut"), *variables.get("fs", ()), *getattr(variables.get("self"), "_tasks", ())]
        return [task for task in found if isinstance(task, asyncio.Task) and not task.done()]


def calls_awaited_by(task: Any) -> list[Future[Any]]:
    """Follow a task through others and `gather`, which need all their parts, but not `wait` or a timeout."""
    waiters = [task]
    for waiter in waiters:
        waiters += filter(None, [getattr(waiter, "_fut_waiter", None), *getattr(waiter, "_children", ())])
    return [waiter.stands_for for waiter in waiters if hasattr(waiter, "stands_for")]


def _frames_of(coroutine: Any, thread: int) -> list[FrameType]:
    """Return those of a coroutine and all that it awaits, the innermost last."""
    if getattr(coroutine, "cr_running", False) and (top := sys._current_frames().get(thread)):
        stack = [frame for frame, _ in traceback.walk_stack(top)][::-1]
        return [one for one in stack if one.f_code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR)]
    frames = []
    while frame := getattr(coroutine, "cr_frame", None) or getattr(coroutine, "ag_frame", None):
        frames.append(frame)
        coroutine = getattr(coroutine, "cr_await", None) or getattr(coroutine, "ag_await", None)
        if type(coroutine).__name__ == "async_generator_asend":  # It has no attribute for its generator.
            coroutine = gc.get_referents(coroutine)[0]
    return frames


def _from_endless_loop(frames: list[FrameType]) -> list[Place]:
    """Return the places of the outermost frame that is in an endless loop, and of those that it awaits."""
    frames = [one for one in frames if not (is_ours(file := one.f_code.co_filename) or belongs_to(file, asyncio))]
    lines = [(frame.f_code.co_filename, frame.f_lineno or 0) for frame in frames]
    places = [place_of(file, line, not is_installed(file)) for file, line in lines]
    for index, (frame, place) in enumerate(zip(frames, places, strict=True)):
        if frame.f_code.co_flags & inspect.CO_ASYNC_GENERATOR and not (index and places[index - 1].drains_generator):
            break
        if place.is_endless:
            return places[index:]
        if place.is_guarded:
            break
    return []
