"""A progress bar, which can leave the screen and come back."""

from __future__ import annotations

import sys
from typing import Any


class Bar:
    def __init__(self, title: str, total: int | None, wanted: bool | None) -> None:
        """By default it is shown on a terminal or in a notebook."""
        self._title, self._total, self._done, self._note = title, total, 0, ""
        self.is_wanted = sys.stderr.isatty() or "ipykernel" in sys.modules if wanted is None else wanted
        self._shown: Any = None

    def show(self) -> None:
        if self.is_wanted and self._shown is None:
            from rich import console, progress

            note = progress.TextColumn("{task.fields[note]}", markup=False)
            columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn(), note)
            bar = progress.Progress(*columns, console=console.Console(stderr=True), redirect_stdout=sys.stdout.isatty())
            bar.add_task(self._title.replace("[", r"\["), total=self._total, completed=self._done, note=self._note)
            self._shown = bar
            bar.start()

    def advance(self) -> None:
        self.update(self._done + 1)

    def update(self, done: int, note: str = "") -> None:
        self._done, self._note = done, note
        if self._shown is not None:
            self._shown.update(self._shown.task_ids[0], completed=done, note=note)

    def stop(self, erase: bool = False) -> None:
        bar, self._shown = self._shown, None
        if bar is not None:
            bar.live.transient = erase
            bar.stop()
