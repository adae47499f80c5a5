"""Every setting. What is set applies to this process and to the procs that it starts later.

`configure` beats a setting's variable, and that beats the default.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

from monarch_hpc.config import keys
from monarch_hpc.config.durations import parse_duration
from monarch_hpc.config.keys import ChannelTransport, Encoding
from monarch_hpc.errors import UsageError

__all__ = [
    "ChannelTransport",
    "Encoding",
    "clear_runtime_config",
    "configure",
    "configured",
    "get_global_config",
    "get_runtime_config",
    "parse_duration",
]


@functools.cache
def _from_variable(name: str, text: str) -> dict[str, Any]:
    """The cache keeps a warning from coming twice."""
    key = keys.VARIABLES[name]
    try:
        return {key: keys.from_text(key, text)}
    except UsageError as error:
        if "MONARCH_PROC" not in os.environ:  # Or its spawner has said so.
            print(f"monarch: ignoring {name}: {error}", file=sys.stderr)
        return {}


class _ConfigState:
    def __init__(self) -> None:
        self.current = dict(keys.DEFAULTS)
        self.overrides: dict[str, Any] = {}  # Replaced and never changed, so that `configured` can put one back.
        self.chosen: dict[str, Any] = {}  # Those, over what the variables give.

    def replace(self, overrides: dict[str, Any]) -> None:
        chosen: dict[str, Any] = {}
        for name in keys.VARIABLES.keys() & list(os.environ):
            if text := os.environ.get(name):
                chosen |= _from_variable(name, text)
        self.overrides, self.chosen = overrides, chosen | overrides
        self.current.update(keys.DEFAULTS | self.chosen)


_settings = _ConfigState()
current = _settings.current  # Always the same plain dict, since every call reads it.


def read_variables() -> dict[str, Any]:
    """Take up the variables as they are now, and return all the settings that they or `configure` have set."""
    _settings.replace(_settings.overrides)
    return _settings.chosen


def is_set(key: str) -> bool:
    """Say whether a setting has a value from `configure` or a variable."""
    return key in _settings.chosen


def seconds(key: str) -> float:
    """Return a duration setting in seconds."""
    if key == "mesh_terminate_timeout" and is_set("process_exit_timeout") and not is_set(key):
        own = "process_exit_timeout"  # It is the same wait, so it may also shorten it.
    else:
        own = key
    return max(parse_duration(current[one]) for one in (own, *filter(is_set, keys.PATIENCE.get(key, ()))))


def configure(**settings: Any) -> None:
    """Change settings. If any is wrong, none changes."""
    _settings.replace(_settings.overrides | {key: keys.checked(key, value) for key, value in settings.items()})


@contextlib.contextmanager
def configured(**settings: Any) -> Iterator[dict[str, Any]]:
    """Change settings for one block, and yield all of them."""
    before = _settings.overrides
    configure(**settings)
    try:
        yield dict(current)
    finally:
        _settings.replace(before)


def get_global_config() -> dict[str, Any]:
    """Return every setting."""
    read_variables()
    return dict(current)


def get_runtime_config() -> dict[str, Any]:
    """Return only the settings that `configure` has changed, fit for `configure(**settings)`."""
    return dict(_settings.overrides)


def clear_runtime_config() -> None:
    """Undo all calls of `configure`."""
    _settings.replace({})
