"""Runs the commands of a request on a pool."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor
from functools import partial
from pathlib import Path

from monarch_hpc.errors import UsageError
from monarch_hpc.extension.dealing import Bar
from monarch_hpc.pool.commands.inputs import Inputs, Row
from monarch_hpc.pool.commands.report import MapReport, Outcome, Records
from monarch_hpc.pool.commands.request import Request
from monarch_hpc.pool.commands.template import Template
from monarch_hpc.pool.executor import Pool, sweep_of_commands
from monarch_hpc.pool.task import CommandFailed, TaskFuture


def _outcome(future: TaskFuture) -> Outcome:
    number, row = future.label
    error, attempts = future.exception(), len(future.attempts)
    if error is None:
        runs = runs if isinstance(runs := future.result(), list) else [runs]
        return Outcome(number, row, runs, attempts + 1, "", future.is_reused)
    if isinstance(error, UsageError | BrokenExecutor):  # All the others would fail alike.
        raise error
    if isinstance(error, CommandFailed):
        return Outcome(number, row, [error.run], attempts, f"{error.cause} on {error.run.host}", False)
    return Outcome(number, row, [], attempts, f"has failed. {error}", False)


def run(request: Request, inputs: Inputs, template: Template, pool: Pool, on_progress: Callable[[], object]) -> int:
    """Return the exit status. `on_progress` hears of the first task that succeeds in this run."""

    def commands() -> Iterator[tuple[tuple[int, Row], tuple[str, ...]]]:
        for number, row in enumerate(inputs.rows, 1):
            yield (number, row), template.fill(row, number)

    with contextlib.ExitStack() as stack:
        stack.callback(pool.terminate)
        records = Records(Path(request.results).expanduser(), inputs.columns) if request.results else None
        report, bar = MapReport(records, request.tag), Bar(request.name, inputs.total, None)
        stack.callback(report.close, inputs.total)
        sweep = sweep_of_commands(pool, request.task_options(), commands(), bar, request.keep_order)
        sweep.on_pause, clear_screen = report.flush, partial(bar.stop, erase=True)
        for future in stack.enter_context(contextlib.closing(sweep.futures())):
            report.add(outcome := _outcome(future), clear_screen)
            if report.succeeded - report.reused == 1 and not (outcome.error or outcome.is_reused):
                on_progress()
            if len(report.failures) == request.max_failures:
                break
    return int(bool(report.failures))
