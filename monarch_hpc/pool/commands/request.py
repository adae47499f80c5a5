"""All that `monarch map` is asked to do, which a batch job reads from the store."""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from monarch_hpc.errors import UsageError
from monarch_hpc.launch import store
from monarch_hpc.pool.commands import inputs
from monarch_hpc.pool.commands.inputs import Inputs
from monarch_hpc.pool.commands.template import names_in
from monarch_hpc.pool.options import TaskOptions


@dataclass
class Request:
    command: list[str]
    source: str  # "range", "inputs" or "table"; or "rows", once a file has been read for a batch job.
    text: str  # The value of that flag.
    options: dict[str, str]  # Those of `Pool.options`.
    cfg: dict[str, str]
    name: str
    jobs: int | None = None
    max_hosts: int | None = None
    results: str | None = None
    rerun: bool = False
    max_failures: int | None = None
    keep_order: bool = False
    tag: bool = False
    columns: list[str] = field(default_factory=list)
    rows: list[list[str]] = field(default_factory=list)

    def task_options(self) -> TaskOptions:
        try:
            return replace(TaskOptions().changed(**self.options), is_command=True)
        except UsageError as error:
            raise UsageError(f"--{error}") from None

    def read(self) -> Inputs:
        if self.source == "rows":
            return Inputs(tuple(self.columns), map(tuple, self.rows), len(self.rows))
        if self.source == "table":
            return inputs.from_table(self.text, names_in(self.command))
        return inputs.from_range(self.text) if self.source == "range" else inputs.from_lines(self.text)

    def save(self, read: Inputs) -> Path:
        """Keep it with its rows as they are now. `cfg` may hold secrets, so it goes on no command line."""
        folder = store.home() / "maps"
        for old in folder.glob("*.json"):
            with contextlib.suppress(OSError):
                if time.time() - old.stat().st_mtime > 3 * store.KEEP_SECONDS:
                    old.unlink()
        saved, path = self, folder / f"{os.urandom(6).hex()}.json"
        if self.source != "range":
            saved = replace(self, source="rows", columns=list(read.columns), rows=list(map(list, read.rows)))
        with store.writing():
            store.write_json(path, asdict(saved))
        return path

    @staticmethod
    def load(path: Path) -> Request:
        if (content := store.read_json(path)) is None:
            raise UsageError(f"{path} is gone, and with it this job's tasks. Run `monarch map --batch` again.")
        try:
            return Request(**content)
        except TypeError:
            raise store.DamagedRecord(path) from None
