"""A table of procs and actors. Rates come from two samples."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from monarch_hpc.extension.inspection import LOAD, InspectedProc, JobStats
from monarch_hpc.observe.collecting import ServerInspector

_FIRST_PAUSE = 0.5
_PIPE_WIDTH = 200
_ORDERS = {
    "cpu": "cpu_percent",
    "mem": "memory_bytes",
    "gpu": "gpu_bytes",
    "queue": "queue",
    "calls": "calls_per_second",
    "age": "age",
}


class Row(NamedTuple):
    """One actor, or a proc that has none."""

    proc: str
    host: str
    pid: int
    cpu_percent: float | None
    memory_bytes: int
    gpu_bytes: int | None
    actor: str = ""
    queue: int | None = None
    calls_per_second: float | None = None
    running: str = ""
    age: float | None = None
    also_running: int = 0
    note: str = ""


Sample = tuple[list[Row], list[str]]  # With the hosts that have not answered.


def _calls(proc: InspectedProc) -> dict[tuple[str, int], int]:
    """Count by name and, among namesakes, by order."""
    seen: Counter[str] = Counter()
    calls = {}
    for actor in proc.stats.inside.actors:
        seen[actor.name] += 1
        calls[actor.name, seen[actor.name]] = actor.calls
    return calls


def _rows_of(proc: InspectedProc, before: InspectedProc | None) -> Iterator[Row]:
    stats, cpu, earlier = proc.stats, None, _calls(before) if before else {}
    seconds = max(proc.host.time - before.host.time, 1e-3) if before else 1
    if before:
        cpu = round(100 * max(stats.cpu_seconds - before.stats.cpu_seconds, 0) / seconds, 1)
    row = Row(proc.label, proc.host.hostname, stats.pid, cpu, stats.memory_bytes, stats.inside.gpu_bytes)
    if not stats.inside.actors:
        yield row._replace(note=stats.trouble)
    for actor, key in zip(stats.inside.actors, _calls(proc), strict=True):
        rate = round(max(actor.calls - earlier[key], 0) / seconds, 1) if key in earlier else None
        own = row._replace(actor=actor.name, queue=actor.queued, calls_per_second=rate)
        for name, age in actor.running[:1]:
            own = own._replace(running=name, age=round(age, 3), also_running=len(actor.running) - 1)
        yield own


def _identity(proc: InspectedProc) -> tuple[str, str, int]:
    return proc.host.hostname, proc.stats.name, proc.stats.pid


def rows(now: JobStats, before: JobStats) -> list[Row]:
    earlier = {_identity(proc): proc for proc in before.procs()}
    return [row for proc in now.procs() for row in _rows_of(proc, earlier.get(_identity(proc)))]


def samples(inspector: ServerInspector, interval: float, order: str | None) -> Iterator[Sample]:
    before, pause = inspector.collect(LOAD), min(_FIRST_PAUSE, interval)
    while True:
        inspector.idle(pause)
        now = inspector.collect(LOAD)
        found = rows(now, before)
        yield sorted(found, key=lambda row: -(getattr(row, _ORDERS[order]) or 0)) if order else found, now.silent
        before, pause = now, interval


def _size(count: int | None) -> str:
    if not count:
        return "-"
    return f"{count / 2**20:.0f}M" if count < 1000 << 20 else f"{count / 2**30:.{int(count < 100 << 30)}f}G"


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value / 1000:.0f}k" if value >= 10_000 else f"{value:.{int(0 < value < 10)}f}"


def _age(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if seconds < 100:
        return f"{_number(seconds)}s"
    return f"{seconds // 60:.0f}m" if seconds < 6000 else f"{seconds // 3600:.0f}h"


def _shorten(text: str, width: int) -> str:
    """Ranks and hosts differ in their last characters."""
    tail = min(4, width // 2)
    return text if len(text) <= width else f"{text[: width - tail - 1]}~{text[-tail:]}"


def table(rows: list[Row], silent: list[str], width: int, height: int | None = None) -> Table:
    cells = [["PROC", "HOST", "CPU%", "MEM", "GPU", "ACTOR", "QUEUE", "CALLS/S", "RUNNING", "AGE"]]
    for index, row in enumerate(rows[:height]):
        proc = [row.proc, row.host, _number(row.cpu_percent), _size(row.memory_bytes), _size(row.gpu_bytes)]
        if index and rows[index - 1][:3] == row[:3]:
            proc = [""] * len(proc)
        load = [_number(row.queue), _number(row.calls_per_second)] if row.actor else ["", ""]
        if row.queue is not None and row.queue < 10:
            load[0] = str(row.queue)
        running = row.note or row.running + (f" +{row.also_running}" if row.also_running else "")
        cells.append([*proc, row.actor, *load, running, _age(row.age)])
    # Numbers stay whole. Names give way, the longest first.
    widths, names = [max(map(len, column)) for column in zip(*cells, strict=True)], (0, 1, 5, 8)
    while sum(widths) + len(widths) - 1 > width and widths[longest := max(names, key=widths.__getitem__)] > 5:
        widths[longest] -= 1
    result = Table(box=None, padding=(0, 1, 0, 0), pad_edge=False, header_style="bold")
    for index, title in enumerate(cells[0]):
        result.add_column(title, justify="left" if index in names else "right", no_wrap=True)
    for line in cells[1:]:
        result.add_row(*(Text(_shorten(" ".join(cell.split()), most)) for cell, most in zip(line, widths, strict=True)))
    count = len({row[:3] for row in rows})
    warning = f"; no answer from {', '.join(silent)}" if silent else ""
    result.title = Text(f"{time.strftime('%T')}  {count} process{'es' * (count != 1)}{warning}")
    result.title_justify = "left"
    return result


def show(samples: Iterator[Sample], once: bool) -> None:
    console = Console(highlight=False)
    if once:
        if not console.is_terminal:
            console.width = _PIPE_WIDTH
        return console.print(table(*next(samples), console.width))
    with Live(console=console, auto_refresh=False) as live:
        for rows, silent in samples:
            live.update(table(rows, silent, console.width, console.height), refresh=True)
