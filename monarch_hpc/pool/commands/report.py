"""What `monarch map` shows of each task and of them all, and the two files in which users look tasks up."""

from __future__ import annotations

import contextlib
import csv
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from monarch_hpc.errors import UsageError
from monarch_hpc.launch.store.status import say
from monarch_hpc.pool.commands.inputs import Row, spelling
from monarch_hpc.pool.task import CommandRun

_COLUMNS = ("status", "exit_code", "host", "seconds", "peak_mib", "runs", "error")
_IS_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE).fullmatch


class Outcome(NamedTuple):
    number: int
    row: Row
    runs: Sequence[CommandRun]  # One for each rank; that of the first to fail; or none, if it was lost.
    earlier: Sequence[tuple[str, bytes]]  # The cause and the stderr of each run that was retried.
    error: str
    is_reused: bool

    @property
    def title(self) -> str:
        return f"task {self.number} ({shlex.join(self.row)})"

    def output(self, stream: str, tag: bytes = b"") -> bytes:
        """Text ends with a newline, so that the next task's begins on a line of its own."""
        parts = [data for run in self.runs if (data := getattr(run, stream))]
        for cause, said in reversed(self.earlier if stream == "stderr" else ()):
            parts[:0] = filter(None, [said, os.fsencode(f"monarch: {self.title} {cause}, and ran again.")])
        data = b"".join(part if part.endswith(b"\n") or b"\0" in part else part + b"\n" for part in parts)
        return b"".join(tag + line for line in data.splitlines(keepends=True)) if tag else data


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    cell = cell.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return (
        f"'{cell}" if cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) and not _IS_NUMBER(cell) else cell
    )


class Records:
    """`tasks.csv` and `output.txt`. Each run writes them anew, with the tasks whose results it has reused."""

    def __init__(self, folder: Path, columns: Row) -> None:
        self._folder, self._rows = folder, dict[int, list[Any]]()
        names = [f"input_{name}" if spelling(name) in ("task", *_COLUMNS) else name for name in columns or ("input",)]
        self._header = ["task", *map(_as_text, names), *_COLUMNS]
        with self._writing():
            for name, beginning in (("tasks.csv", rb"task,.*,peak_mib,runs,error\r?\n"), ("output.txt", rb"==> task ")):
                with contextlib.suppress(FileNotFoundError), open(folder / name, "rb") as file:
                    if (data := file.read(1 << 16)) and not re.match(beginning, data, re.DOTALL):
                        raise UsageError(f"{folder / name} would be overwritten. Move it, or name another folder.")
            self._table, self._output = self._open_table("tasks.csv"), open(folder / "output.txt", "wb")  # noqa: SIM115

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UsageError(
                f"Cannot write to {self._folder}: {error.strerror}. The results that it holds are intact. "
                "Make room there, and run this again."
            ) from None

    def _open_table(self, name: str) -> IO[str]:
        file = open(self._folder / name, "w", encoding="utf-8", newline="")  # noqa: SIM115
        csv.writer(file).writerow(self._header)
        return file

    def add(self, outcome: Outcome) -> None:
        runs, figures = outcome.runs, ["", "", "", ""]
        if runs:
            status, hosts = runs[0].status, " ".join(dict.fromkeys(run.host for run in runs))
            seconds, peak = max(run.seconds for run in runs), max(run.peak_kib for run in runs) / 1024
            figures = [str(status if status >= 0 else 128 - status), hosts, f"{seconds:.3f}", f"{peak:.1f}"]
        cells = [
            *outcome.row,
            "failed" if outcome.error else "ok",
            *figures,
            str(len(outcome.earlier) + 1),
            outcome.error,
        ]
        self._rows[outcome.number] = row = [outcome.number, *map(_as_text, cells)]
        with self._writing():
            csv.writer(self._table).writerow(row)
            for stream in ("stdout", "stderr"):
                if data := outcome.output(stream):
                    self._output.write(os.fsencode(f"==> {outcome.title}, {stream} <==\n") + data)

    def flush(self) -> None:
        with self._writing():
            self._table.flush()
            self._output.flush()

    def close(self) -> None:
        """The rows go into the order of the inputs."""
        draft = self._folder / f".tasks-{os.urandom(4).hex()}.csv"
        with self._writing(), self._table, self._output:
            try:
                with self._open_table(draft.name) as file:
                    csv.writer(file).writerows(row for _, row in sorted(self._rows.items()))
                draft.replace(self._folder / "tasks.csv")
            finally:
                draft.unlink(missing_ok=True)


class MapReport:
    def __init__(self, records: Records | None, has_tags: bool) -> None:
        self._records, self._has_tags = records, has_tags
        self.failures: list[str] = []
        self.succeeded = self.reused = 0

    def add(self, outcome: Outcome, clear_screen: Callable[[], object]) -> None:
        if self._records:
            self._records.add(outcome)
        self.succeeded += not outcome.error
        self.reused += outcome.is_reused
        if outcome.is_reused:
            return
        tag = os.fsencode(f"[{' '.join(outcome.row)}] ") if self._has_tags else b""
        for name in ("stdout", "stderr"):
            if data := outcome.output(name, tag):
                clear_screen()
                (stream := getattr(sys, name)).buffer.write(data)
                stream.flush()
        if outcome.error:
            clear_screen()
            self.failures.append(f"{outcome.title} {outcome.error}")
            say(self.failures[-1])

    def flush(self) -> None:
        if self._records:
            self._records.flush()

    def close(self, total: int | None) -> None:
        ended = self.succeeded + len(self.failures)
        counts = [f"{self.succeeded} succeeded" + f" ({self.reused} reused)" * bool(self.reused)]
        counts += [f"{len(self.failures)} failed", *[f"{(total or 0) - ended} did not end"] * (ended < (total or 0))]
        count = max(ended, total or 0)
        if ended or not total:
            say("\n  ".join([f"{count} task{'s' * (count != 1)}: {', '.join(counts)}.", *self.failures]))
        if self._records:
            self._records.close()
