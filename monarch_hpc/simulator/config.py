"""The simulator's modes, and labels for the work in its traces."""

from __future__ import annotations

import contextlib
import enum
import weakref
from collections.abc import Iterator
from typing import Any, TypeVar

from monarch_hpc.keywords import aliases

E = TypeVar("E", bound=enum.Enum)


class SimulatorBackendMode(enum.Enum):
    SIMULATE = enum.auto()  # A trace and a report.
    SIMULATE_WITH_REPORT_ONLY = enum.auto()
    COMMAND_HISTORY = enum.auto()  # Only record.
    EVERYTHING = enum.auto()


class SimulatorTraceMode(enum.Enum):
    STREAM_ONLY = enum.auto()  # The controller takes no time.
    CONTROLLER_TRACE_ONLY = enum.auto()  # As EVERYTHING, but the trace shows only the controller.
    EVERYTHING = enum.auto()  # Work starts no earlier than it was really issued.


def mode_of(kind: type[E], mode: E | str) -> E:
    if isinstance(mode, kind):
        return mode
    if str(mode).upper() not in kind.__members__:
        raise ValueError(f"{mode!r} is no {kind.__name__}. Use one of {', '.join(kind.__members__).lower()}.")
    return kind[str(mode).upper()]


class Labels:
    """The texts of the open `set_meta` blocks."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self.recorders: weakref.WeakSet[Any] = weakref.WeakSet()

    def announce(self) -> None:
        for recorder in list(self.recorders):
            recorder.relabel()


labels = Labels()


@aliases(text="new_value")
@contextlib.contextmanager
def set_meta(new_value: str) -> Iterator[None]:
    """Append a text to the names, in the simulator's traces, of the work issued inside."""
    labels.texts.append(new_value)
    try:
        labels.announce()
        yield
    finally:
        labels.texts.pop()
        labels.announce()
