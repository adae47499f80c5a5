"""A process's answer to an `InspectRequest`. This runs on the I/O thread, while the actors go on."""

from __future__ import annotations

import sys
import threading
import time
import traceback
from concurrent.futures import Future
from types import FrameType
from typing import Any

from monarch_hpc.runtime.execution import activity
from monarch_hpc.runtime.execution.cell import Cell
from monarch_hpc.runtime.execution.registry import ActorRegistry
from monarch_hpc.runtime.messaging.messenger import Messenger
from monarch_hpc.runtime.protocol import stats, wire
from monarch_hpc.runtime.protocol.stats import ActorLoad, Frame, Inside, Thread, printable


def answer(messenger: Messenger, registry: ActorRegistry, log: activity.SpanLog, request: wire.InspectRequest) -> None:
    inside = _inspect(registry, log, request.what)

    def reply(others: Future[list[stats.ProcStats]] | None = None) -> None:
        if others and not (others.cancelled() or others.exception()):
            inside.stands_for = others.result()
        messenger.post(messenger.daemon, wire.InspectReply(request.port, messenger.name, wire.encode(inside)))

    for cell in registry.actors() if request.what == stats.STACKS else ():
        if ask := getattr(type(actor := getattr(cell.runner, "actor", None)), "__stacks__", None):
            return ask(actor).add_done_callback(reply)
    reply()


def _inspect(registry: ActorRegistry, log: activity.SpanLog, what: str) -> Inside:
    cells = [cell for cell in registry.actors() if cell.spec]
    if what == stats.STACKS:
        return Inside(threads=_threads(cells))
    if what == stats.LOAD:
        return Inside(actors=[_load(log, cell) for cell in cells if cell.runner], gpu_bytes=_gpu_bytes())
    return _spans(log, cells)


def _name(cell: Cell) -> str:
    return printable(cell.lineage[-1][0])


def _frame(frame: FrameType) -> Frame:
    return printable(frame.f_code.co_filename), frame.f_lineno or 0, printable(frame.f_code.co_name)


def _threads(cells: list[Cell]) -> list[Thread]:
    names = {thread.ident: printable(thread.name) for thread in threading.enumerate()}
    runners: list[tuple[Cell, Any]] = [(cell, runner) for cell in cells if (runner := cell.runner)]
    names.update({runner.thread: _name(cell) for cell, runner in runners})
    threads = [
        Thread(names.get(ident, ""), [_frame(frame) for frame, _ in traceback.walk_stack(top)][::-1])
        for ident, top in sys._current_frames().items()
        if ident != threading.get_ident()
    ]
    # An endpoint that awaits is on no thread's stack.
    tasks = [(cell, task) for cell, runner in runners for task in list(getattr(runner, "running", ()))]
    return threads + [Thread(_name(cell), frames) for cell, task in tasks if (frames := _awaiting(task.get_coro()))]


def _awaiting(coroutine: Any) -> list[Frame]:
    frames = []
    while (frame := getattr(coroutine, "cr_frame", None)) and not coroutine.cr_running:
        frames.append(_frame(frame))
        coroutine = coroutine.cr_await
    return frames


def _running(log: activity.SpanLog, cell: Cell) -> list[tuple[str, float]]:
    """Return the endpoints that an actor is in, and when each began."""
    running = [
        (name, began)
        for kind, name, (owner, _, _), began in list(log.open.values())
        if owner == id(cell) and kind == activity.ENDPOINT
    ]
    if call := cell.current:
        running.append(("__init__" if call.spawn else call.method.strip("+"), cell.since))
    return sorted(running, key=lambda one: one[1])


def _load(log: activity.SpanLog, cell: Cell) -> ActorLoad:
    running = [(name, time.monotonic() - began) for name, began in _running(log, cell)]
    return ActorLoad(_name(cell), len(cell.mailbox.queue), cell.calls, running)


def _gpu_bytes() -> int | None:
    """Ask torch, and only if the program has started CUDA: inspection must not."""
    cuda: Any = sys.modules.get("torch.cuda")
    if not getattr(cuda, "is_initialized", bool)():
        return None
    return sum(map(cuda.memory_reserved, range(cuda.device_count())))


def _spans(log: activity.SpanLog, cells: list[Cell]) -> Inside:
    unix = time.time() - time.monotonic()
    found: list[tuple[str, str, activity.ThreadKey, float, float | None]] = [*log.spans]
    found += [(*span, None) for span in list(log.open.values()) if span[0] == activity.SPAN]
    for cell in cells:
        if runner := getattr(cell, "runner", None):
            shown = {method.name for method in list(runner.methods.values()) if method.instrument}
            running = [(name, began) for name, began in _running(log, cell) if name in shown]
            found += [(activity.ENDPOINT, name, runner.thread_key, began, None) for name, began in running]
    keys: dict[activity.ThreadKey, int] = {}
    spans = [
        (kind, printable(name), keys.setdefault(key, len(keys)), began + unix, ended and ended + unix)
        for kind, name, key, began, ended in found
    ]
    return Inside(thread_names=[printable(name) for _, name, _ in keys], spans=wire.encode(spans))
