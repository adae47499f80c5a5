"""Procs' output as the controller shows it. Remote lines are tagged with their rank; local ones are as printed.

All but `remember_streams`, `choose`, `say` and `flush` runs on the I/O thread.
"""

from __future__ import annotations

import codecs
import contextlib
import sys
import time
from functools import partial
from typing import NamedTuple, TextIO

from monarch_hpc import config
from monarch_hpc.runtime.base.future import Future, Promise, wait_all
from monarch_hpc.runtime.base.redraws import Redraws
from monarch_hpc.runtime.controller import folding
from monarch_hpc.runtime.controller.screen import Screen
from monarch_hpc.runtime.messaging.messenger import Messenger
from monarch_hpc.runtime.protocol import wire

_HOLD = 1.0  # How long an unfinished line waits for its end, and a line for its equals from a large mesh.
_BAR_PERIOD = 10.0  # Between two lines for one progress bar.
_LONGEST_LINE = 1 << 16


class Forwarding(NamedTuple):
    """What `logging_option` has chosen for a rank."""

    is_on: bool
    window: float | None


class Console:
    def __init__(self, messenger: Messenger) -> None:
        self.messenger, self.screen = messenger, Screen()
        self._groups: dict[str, _ProcsOutput] = {}

    def remember_streams(self, group: str) -> None:
        """Have a group's procs write to this process's streams as they are now."""
        self.screen.start()
        self._groups.setdefault(group, _ProcsOutput(self)).streams = (sys.stdout, sys.stderr)

    def forget_streams(self, group: str) -> None:
        """A group's procs have ended."""
        if group in self._groups:
            self._groups.pop(group).release()
            self.screen.catch_up()

    def choose(self, group: str, ranks: list[int], forwarding: Forwarding) -> Future[None]:
        """Show what is held back, and then forward some ranks' output in another way."""
        done: Promise[None] = Promise("the output of procs to be shown.")

        def change() -> None:
            known = self._groups.setdefault(group, _ProcsOutput(self))
            known.release()
            known.choices.update(dict.fromkeys(ranks, forwarding))
            self.screen.then(partial(done.set, None))

        self.screen.start()
        self.messenger.soon(change)
        return done

    def say(self, line: str) -> None:
        """Show a line of our own, in its turn among the procs' output."""
        self.screen.start()
        self.screen.write(sys.stderr, f"{line}\n")

    def flush(self, timeout: float | None) -> None:
        """Wait until all that has come is shown."""
        released: Promise[None] = Promise("")

        def release() -> None:
            for group in list(self._groups.values()):
                group.release()
            released.set(None)

        self.messenger.soon(release)
        with contextlib.suppress(KeyboardInterrupt):
            wait_all([released], 5)
            self.screen.flush(timeout)

    def on_output(self, output: wire.Output) -> None:
        group = self._groups.get(output.group) or self._groups.setdefault(output.group, _ProcsOutput(self))
        key = (output.rank, output.stream)
        source = group.sources.pop(key, None) or _StreamOutput(group, output)
        source.take(output.data)
        if output.data:
            group.sources[key] = source
            printed = wire.Printed(self.messenger.address, len(output.data))
            self.screen.then(partial(self.messenger.post, wire.address(output.host), printed))
        elif not (group.sources or group.streams):  # An actor spawned these procs, so nobody else tells of their end.
            self.forget_streams(output.group)
        self.screen.catch_up()


class _ProcsOutput:
    """The output of one group of procs."""

    def __init__(self, console: Console) -> None:
        self.console = console
        self.streams: tuple[TextIO, TextIO] | None = None
        self.choices: dict[int, Forwarding] = {}
        self.sources: dict[tuple[int, int], _StreamOutput] = {}  # By rank and stream.
        self.ranks: set[int] = set()  # Those that have printed.
        self.folds: dict[tuple[int, float | None], folding.Fold] = {}  # By stream and window.

    def stream(self, index: int) -> TextIO:
        now = (sys.stdout, sys.stderr)
        stream = (self.streams or now)[index]
        return now[index] if getattr(stream, "closed", False) else stream

    def fold(self, name: str, index: int, window: float | None) -> folding.Fold:
        key = (index, window)
        if key in self.folds and self.folds[key].is_full:
            self._close_fold(key, self.folds[key])
        if key not in self.folds:
            self.folds[key] = folding.Fold(name, 0 if window else folding.RANKS_SHOWN)
            self.console.messenger.timers.later(window or _HOLD, partial(self._close_fold, key, self.folds[key]))
        return self.folds[key]

    def _close_fold(self, key: tuple[int, float | None], fold: folding.Fold) -> None:
        if self.folds.get(key) is fold:
            self.console.screen.write(self.stream(key[0]), self.folds.pop(key).summary())

    def release(self) -> None:
        """Show what is held back."""
        for source in self.sources.values():
            source.release()
        for key, fold in list(self.folds.items()):
            self._close_fold(key, fold)


class _StreamOutput:
    """One stream of one proc."""

    def __init__(self, group: _ProcsOutput, output: wire.Output) -> None:
        self.group, self._screen, self._timers = group, group.console.screen, group.console.messenger.timers
        group.ranks.add(output.rank)
        self._name, self._rank, self._index = output.name, output.rank, output.stream - 1
        self._is_local = output.host == group.console.messenger.host
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._redraws = Redraws()
        self._unfinished = ""
        self._due = 0.0  # When what is held must be shown.
        self._bar_shown = -_BAR_PERIOD
        self._has_timer = False

    def _is_as_printed(self) -> bool:
        return self._is_local and not self.group.choices.get(self._rank, Forwarding(False, None)).is_on

    def take(self, data: bytes) -> None:
        if b"\n" in data or not (self._unfinished or self._redraws.held):
            self._due = time.monotonic() + _HOLD
        draws_in_place = self._is_as_printed() and b"\r" in data and _is_terminal(self.group.stream(self._index))
        self._take_text(self._decode(self._redraws.release() + data if draws_in_place else self._redraws.feed(data)))
        if not data:
            self._take_text(self._decode(self._redraws.release(), final=True))
        if not data or len(self._unfinished) > _LONGEST_LINE:
            self.release()
        elif (self._unfinished or self._redraws.held) and not self._has_timer:
            self._has_timer = True
            self._timers.later(_HOLD, self._on_timer)

    def _take_text(self, text: str) -> None:
        if self._is_as_printed():
            return self._screen.write(self.group.stream(self._index), text)
        *lines, self._unfinished = (self._unfinished + text).split("\n")
        self._show([_as_drawn(line) for line in lines] if "\r" in text else lines)

    def _on_timer(self) -> None:
        due = self._due
        if self._redraws.held and not self._is_as_printed():
            due = max(due, self._bar_shown + _BAR_PERIOD)
        # While the screen is behind, the rest of the line may be waiting in the proc's pipe.
        if (wait := max(due - time.monotonic(), _HOLD * self._screen.is_behind)) > 0:
            return self._timers.later(wait, self._on_timer)
        self._has_timer = False
        self.release()

    def release(self) -> None:
        if bar := self._redraws.release():
            self._bar_shown = time.monotonic()
            self._take_text(self._decode(bar))
        line, self._unfinished = _as_drawn(self._unfinished), ""
        self._show([line] if line.strip() else [])

    def _show(self, lines: list[str]) -> None:
        group = self.group
        is_wanted = config.current["enable_log_forwarding"] or not config.is_set("enable_log_forwarding")
        is_on, window = group.choices.get(self._rank, Forwarding(is_wanted, None))
        if lines and is_on:
            if window or len(group.ranks) > folding.RANKS_SHOWN:
                lines = group.fold(self._name, self._index, window).add(self._rank, lines)
            tag = f"[{self._name} {self._rank}] " if config.current["prefix_with_rank"] else ""
            self._screen.write(group.stream(self._index), tag + f"\n{tag}".join(lines) + "\n" if lines else "")


def _as_drawn(line: str) -> str:
    return line.rstrip("\r").rpartition("\r")[2].replace("\x1b[A", "")


def _is_terminal(stream: TextIO) -> bool:
    return getattr(stream, "isatty", bool)()
