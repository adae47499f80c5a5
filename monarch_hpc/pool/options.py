"""What a task asks for, as `Pool.options` and `monarch map` take it."""

from __future__ import annotations

import datetime
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from monarch_hpc.components.meshes import parse_count, parse_megabytes
from monarch_hpc.components.options import known_key, parse_signal, parse_time
from monarch_hpc.errors import UsageError
from monarch_hpc.extension.dealing import TaskNeeds


def _number(value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not 0 <= number <= 100_000:
        raise UsageError(f"{value!r} is not a number from 0 to 100,000.")
    return int(number) if number.is_integer() else number


def _cpus(value: Any) -> float:
    if (cpus := _number(value)) < 0.01:
        raise UsageError("a task needs at least 0.01.")
    return cpus


def _gpus(value: Any) -> float:
    if (gpus := _number(value)) > 1 and gpus % 1:
        raise UsageError(f"{value} is neither a whole number nor a share of one GPU, such as 0.25.")
    return gpus


def seconds_in(value: Any) -> float:
    """Read a number of seconds, a `timedelta`, or text as SLURM's times are written."""
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    if not isinstance(value, int | float):
        return parse_time(str(value))
    if not value >= 0:
        raise UsageError(f"{value} is not a number of seconds.")
    return value


def _time(value: Any) -> float:
    return 0 if (seconds := seconds_in(value)) == math.inf else seconds


# The field that each option sets, how its value is read, and its default.
_OPTIONS: dict[str, tuple[str, Callable[[Any], Any], Any]] = {
    "cpus": ("cpus", _cpus, 1),
    "gpus": ("gpus", _gpus, 0),
    "mem": ("mem", lambda value: parse_megabytes(str(value)), 0),
    "time": ("seconds", _time, 0),
    "ranks": ("ranks", lambda value: parse_count(str(value), "it", least=1), 1),
    "retries": ("retries", lambda value: parse_count(str(value), "it"), 0),
    "signal": ("signal", lambda value: int(parse_signal(str(int(value) if isinstance(value, int) else value))), 0),
}
NAMES = tuple(_OPTIONS)


@dataclass(frozen=True, eq=False)
class TaskOptions:
    needs: TaskNeeds = TaskNeeds()  # noqa: RUF009
    retries: int = 0
    signal: int = 0
    has_ranks: bool = False  # Even one rank gets a rank's variables, and its result comes in a list.
    is_command: bool = False  # Its arguments are the words of a command.
    parents: tuple[TaskOptions, ...] = ()  # Those that these were made from.

    def changed(self, **given: Any) -> TaskOptions:
        """Return these options with others over them. None is the default."""
        fields = {}
        for word, value in given.items():
            field, read, default = _OPTIONS[name := known_key(word, NAMES, "option")]
            try:
                fields[field] = default if value is None else read(value)
            except UsageError as error:
                raise UsageError(f"{name}: {error}") from None
            if name == "ranks":
                fields["has_ranks"] = value is not None
        needs = self.needs._replace(**{field: fields.pop(field) for field in TaskNeeds._fields if field in fields})
        return replace(self, needs=needs, parents=(*self.parents, self), **fields)
