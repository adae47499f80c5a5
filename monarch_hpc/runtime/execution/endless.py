"""Tells the asyncio tasks that would never end by themselves from those that are getting something done.

A task is *endless* if it is in a loop with no way out, or whose only way out is a flag that the loop never touches. It
is *idle* if it is endless, or waits for an event, a queue or a channel. When in doubt, it is neither.
"""

from __future__ import annotations

import ast
import asyncio
import functools
import inspect
import linecache
import os
import re
import site
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from monarch_hpc.runtime import system
from monarch_hpc.runtime.pickling import source

_ASYNCIO = os.path.join(os.path.dirname(asyncio.__file__), "")
_OURS = os.path.join(system.PACKAGE, "")
_INSTALLED = (os.path.dirname(os.__file__), *site.getsitepackages(), site.getusersitepackages(), _OURS)
_WAITS = {("locks.py", "wait"), ("locks.py", "acquire"), ("queues.py", "get"), ("queues.py", "put")}
_FOR_EVER = re.compile(r"await [\w.()]*\b(Future|create_future)\(\)")
_DAY = 86400
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_LOOPS = (ast.While, ast.For, ast.AsyncFor)


def frames_of(task: asyncio.Task[Any], thread: int) -> list[FrameType]:
    """Return the task's coroutines, the innermost last. `thread` runs its loop."""
    coroutine: Any = task.get_coro()
    if getattr(coroutine, "cr_running", False) and (top := sys._current_frames().get(thread)):
        stack = [frame for frame, _ in traceback.walk_stack(top)]
        return [frame for frame in reversed(stack) if frame.f_code.co_flags & inspect.CO_COROUTINE]
    frames = []
    while frame := getattr(coroutine, "cr_frame", None):
        frames.append(frame)
        coroutine = coroutine.cr_await
    return frames


def is_a_librarys(frames: list[FrameType]) -> bool:
    return all(frame.f_code.co_filename.startswith(_INSTALLED) for frame in frames)


def is_endless(frames: list[FrameType]) -> bool:
    places = [(frame.f_code.co_filename, frame.f_lineno or 0) for frame in frames]
    return any(_is_in_endless_loop(file, line) for file, line in places if not file.startswith((_ASYNCIO, _OURS)))


def is_idle(task: asyncio.Task[Any], thread: int) -> bool:
    frames, waiter = frames_of(task, thread), getattr(task, "_fut_waiter", None)
    if is_endless(frames):
        return True
    if waiter is None or waiter.done():
        return False
    if hasattr(waiter, "stands_for") or not frames:
        return getattr(getattr(waiter, "stands_for", None), "_is_receipt", False)
    if others := _awaited_tasks(waiter, frames):
        return all(is_idle(other, thread) for other in others)
    code, line = frames[-1].f_code, frames[-1].f_lineno or 0
    if not code.co_filename.startswith(_ASYNCIO):
        return bool(_FOR_EVER.search(linecache.getline(code.co_filename, line)))
    if code.co_name == "sleep":
        return frames[-1].f_locals.get("delay", 0) >= _DAY
    return code.co_name == "serve_forever" or (os.path.basename(code.co_filename), code.co_name) in _WAITS


def _awaited_tasks(waiter: Any, frames: list[FrameType]) -> list[asyncio.Task[Any]]:
    """Follow a plain `await`, `gather`, `wait`, `wait_for` and a `TaskGroup`."""
    found = [waiter, *getattr(waiter, "_children", ())]
    if frames[-1].f_code.co_filename.startswith(_ASYNCIO):
        variables = frames[-1].f_locals
        found += [variables.get("fut"), *variables.get("fs", ()), *getattr(variables.get("self"), "_tasks", ())]
    return [task for task in found if isinstance(task, asyncio.Task) and not task.done()]


@functools.lru_cache(4096)
def _is_in_endless_loop(file: str, line: int) -> bool:
    module = source.parse("".join(linecache.getlines(file)))
    around = [node for node in ast.walk(module) if isinstance(node, _SCOPES + _LOOPS) and _spans(node, line)]
    scope = max((node.lineno for node in around if isinstance(node, _SCOPES)), default=0)
    loops = [node for node in around if isinstance(node, _LOOPS) and node.lineno > scope]
    # A library's flag, as in `while not self._eof`, is set by work that is under way.
    return any(_never_ends(loop, None if file.startswith(_INSTALLED) else module) for loop in loops)


def _spans(node: Any, line: int) -> bool:
    return node.lineno <= line <= node.end_lineno


def _never_ends(loop: Any, module: ast.Module | None) -> bool:
    if isinstance(loop, ast.While):
        tests = [loop.test]
    elif re.fullmatch(r"(itertools\.)?(count|cycle)\(.*\)", ast.unparse(loop.iter)):
        tests = []
    else:
        return False
    exits = [test for statement in loop.body for test in _exits(statement, None, False)]
    if any(test is None for test in exits):
        return False
    flags = {flag for test in tests + exits for flag in _flags(test)}
    return not flags or bool(module and "" not in flags and not _may_touch(loop, flags, exits, module))


def _exits(node: ast.AST, test: Any, is_nested: bool) -> Iterator[Any]:
    """Yield, for each way out of a loop, the test of the `if` around it."""
    if isinstance(node, ast.Return) or (isinstance(node, ast.Break) and not is_nested):
        yield test
    elif isinstance(node, ast.ExceptHandler) and node.type and ast.unparse(node.type).endswith("CancelledError"):
        return
    elif not isinstance(node, _SCOPES):
        for child in ast.iter_child_nodes(node):
            yield from _exits(
                child, node.test if isinstance(node, ast.If) else None, is_nested or isinstance(node, _LOOPS)
            )


def _flags(test: ast.AST) -> list[str]:
    """Return the attributes of `self` that a test reads, with an empty name for anything else."""
    if isinstance(test, ast.Constant):
        return []
    if isinstance(test, ast.BoolOp):
        return [flag for part in test.values for flag in _flags(part)]
    found = re.fullmatch(r"(?:not )?self\.(\w+)(?:\.is_set\(\))?", ast.unparse(test))
    return [found[1] if found else ""]


def _may_touch(loop: Any, flags: set[str], tests: list[Any], module: ast.Module) -> bool:
    """Say whether the loop, or a function of its file that it reaches, mentions a flag outside those tests."""
    defined = [node for node in ast.walk(module) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    names, skipped = {node.name for node in defined}, {id(node) for test in tests for node in ast.walk(test)}
    bodies, reached = list(loop.body), set()
    for body in bodies:
        for node in ast.walk(body):
            name = getattr(node, "attr", None) or getattr(node, "id", None)
            callee = re.fullmatch(r"self\.(\w+)", ast.unparse(node.func)) if isinstance(node, ast.Call) else None
            if (name in flags and id(node) not in skipped) or (callee and callee[1] not in names):
                return True
            if name not in reached:
                reached.add(name)
                bodies += [function for function in defined if function.name == name]
    return not flags.isdisjoint(names)  # It is a property.
