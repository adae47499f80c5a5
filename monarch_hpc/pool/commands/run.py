"""Runs the commands of a request on a pool."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import BrokenExecutor
from functools import partial
from pathlib import Path

from monarch_hpc.errors import UsageError
from monarch_hpc.extension.dealing import Bar
from monarch_hpc.launch import slurm
from monarch_hpc.launch.client import preemption
from monarch_hpc.pool.commands.inputs import Inputs, Row
from monarch_hpc.pool.commands.report import MapReport, Outcome, Records
from monarch_hpc.pool.commands.request import Request
from monarch_hpc.pool.commands.template import Template
from monarch_hpc.pool.executor import Pool, sweep_of_commands, warn_tasks
from monarch_hpc.pool.task import CommandFailed, OutOfTime, TaskFuture

_FREE_REQUEUES = 10  # After so many, a job is requeued only if it has got some task done.
_REQUEUE_SECONDS = 2  # What is kept of a job's last time, to requeue it.


def _as_they_come(rows: Iterable[Row]) -> Iterator[Row | None]:
    """Yield None while the next line is slow to come, so that what has ended is reported meanwhile."""
    read: queue.Queue[Row | Exception | None] = queue.Queue(1024)

    def fill() -> None:
        try:
            for row in rows:
                read.put(row)
        except Exception as error:
            read.put(error)
        read.put(None)

    threading.Thread(target=fill, name="monarch-inputs", daemon=True).start()
    while True:
        try:
            item = read.get(timeout=0.02)
        except queue.Empty:
            yield None
            continue
        if isinstance(item, Exception):
            raise item
        if item is None:
            return
        yield item


def _commands(inputs: Inputs, template: Template) -> Iterator[tuple[tuple[int, Row], tuple[str, ...]] | None]:
    number = 0
    for row in _as_they_come(inputs.rows) if inputs.total is None else inputs.rows:
        number += row is not None
        yield None if row is None else ((number, row), template.fill(row, number))


def _cause(error: BaseException) -> str:
    return f"{error.cause} on {error.run.host}" if isinstance(error, CommandFailed) else f"has failed. {error}"


def _outcome(future: TaskFuture) -> Outcome:
    error = future.exception()
    if isinstance(error, UsageError | BrokenExecutor):  # All the others would fail alike.
        raise error
    earlier = [(_cause(one), one.run.stderr if isinstance(one, CommandFailed) else b"") for one in future.attempts]
    if error is None:
        runs = runs if isinstance(runs := future.result(), list) else [runs]
        return Outcome(*future.label, runs, earlier, "", future.is_reused)  # type: ignore[call-arg]
    runs = [error.run] if isinstance(error, CommandFailed) else []
    return Outcome(*future.label, runs, earlier[:-1], _cause(error), False)  # type: ignore[call-arg]


class _Requeuer:
    """Has a batch job that keeps its results go on in another run, once its tasks have had their signal."""

    def __init__(self, pool: Pool, has_signal: bool) -> None:
        self._pool, self._has_signal, self._is_armed, self._has_notice = pool, has_signal, False, False
        if slurm.restart_count() < _FREE_REQUEUES:
            self.arm()

    def arm(self) -> None:
        if not self._is_armed:
            self._is_armed = True
            preemption.on_ending(self._on_notice, requeue=True)

    def _on_notice(self, notice: preemption.Notice) -> None:
        self._has_notice, deadline = True, time.monotonic() + notice.seconds_left - _REQUEUE_SECONDS
        warn_tasks(self._pool)
        while self._has_signal and time.monotonic() < deadline and not self._pool.is_broken:
            time.sleep(0.1)

    def requeue(self, has_worked: bool) -> None:
        """Tasks are left for which this run has no time. A fresh one has, unless this one never had."""
        if self._is_armed and has_worked and not self._has_notice:
            preemption.requeue_now()


def run(request: Request, inputs: Inputs, template: Template, pool: Pool, is_batch: bool) -> int:
    """Return the exit status."""
    options, late, has_worked = request.task_options(), None, False
    with contextlib.ExitStack() as stack:
        stack.callback(pool.terminate)
        records = Records(Path(request.results).expanduser(), inputs.columns) if request.results else None
        report, bar = MapReport(records, request.tag), Bar(request.name, inputs.total, None)
        stack.callback(report.close, inputs.total)
        requeuer = _Requeuer(pool, bool(options.signal)) if is_batch and request.results else None
        sweep = sweep_of_commands(pool, options, _commands(inputs, template), bar, request.keep_order)
        sweep.on_pause, clear_screen = report.flush, partial(bar.stop, erase=True)
        for future in stack.enter_context(contextlib.closing(sweep.futures())):
            if isinstance(error := future.exception(), OutOfTime):  # Those that run may still end in time.
                late, has_worked = error, has_worked or bool(future.attempts)
                continue
            report.add(outcome := _outcome(future), clear_screen)
            if not (outcome.error or outcome.is_reused):
                has_worked = True
                if requeuer:
                    requeuer.arm()
            if len(report.failures) == request.max_failures:
                return 1
    if late:
        if requeuer:
            requeuer.requeue(has_worked)
        raise late
    return int(bool(report.failures))
