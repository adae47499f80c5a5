"""Every setting. What is set applies to this process and to the procs that it starts later."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from monarch_hpc.errors import UsageError

# A setting takes values of its default's type.
_DURATIONS = {
    "host_timeout": "10s",
    "outage_timeout": "10m",
    "fault_timeout": "10m",
    "exit_timeout": "10m",
    "message_delivery_timeout": "30s",
    "host_spawn_ready_timeout": "30s",
    "stop_actor_timeout": "10s",
    "cleanup_timeout": "3s",
    "mesh_terminate_timeout": "10s",
    "mesh_orphan_timeout": "1m",
    "mesh_attach_config_timeout": "1m",
}
_DEFAULTS: dict[str, Any] = {
    **_DURATIONS,
    "default_transport": "ipc",
    "enable_log_forwarding": False,
    "enable_file_capture": False,
    "tail_log_lines": 0,
    "prefix_python_logs_with_actor": True,
    "post_mortem": False,
    "preload_torch": True,
    "codec_max_frame_length": 10 << 30,
    "mailbox_bytes": 256 << 20,
    "rdma_allow_tcp_fallback": True,
    "rdma_disable_ibverbs": False,
    "rdma_max_chunk_size_mb": 64,
}
_UNITS = {
    spelling: length
    for length, spellings in {
        0.001: "ms msec millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
    }.items()
    for spelling in spellings.split()
}
_PART = re.compile(r"([0-9]{1,12}(?:\.[0-9]{1,9})?) *([a-z]+) *")


class _ConfigState:
    def __init__(self) -> None:
        self.overrides: dict[str, Any] = {}  # Replaced and never changed, so that `configured` can put one back.
        self.current = dict(_DEFAULTS)

    def replace(self, overrides: dict[str, Any]) -> None:
        self.overrides = overrides
        self.current.update({**_DEFAULTS, **overrides})


_settings = _ConfigState()
current = _settings.current  # Always the same plain dict, since every call reads it.


def parse_duration(text: str) -> float:
    """Return the seconds in a duration such as "500ms", "5 sec" or "1h30m"."""
    clean = text.strip().lower()
    parts = _PART.findall(clean)
    if not parts or _PART.sub("", clean) or any(unit not in _UNITS for _, unit in parts):
        raise UsageError(f'{text!r} is not a duration. Write a number and a unit, such as "500ms", "5s" or "1m".')
    return sum(float(number) * _UNITS[unit] for number, unit in parts)


def seconds(key: str) -> float:
    """Return a duration setting in seconds."""
    return parse_duration(current[key])


def _checked(key: str, value: Any) -> Any:
    if key not in _DEFAULTS:
        import difflib

        nearest = difflib.get_close_matches(key.lower(), _DEFAULTS, n=1, cutoff=0)[0]
        raise UsageError(f"Unknown setting {key!r}. The nearest is {nearest!r}; get_global_config() lists them all.")
    default = _DEFAULTS[key]
    if not isinstance(value, type(default)):
        raise TypeError(f"{key} takes a value like {default!r}, not {value!r}.")
    if key in _DURATIONS:
        parse_duration(value)
    elif isinstance(value, int) and value < 0:
        raise UsageError(f"{key} cannot be negative, but got {value}.")
    return value


def configure(**settings: Any) -> None:
    """Change settings. If any is wrong, none changes."""
    _settings.replace({**_settings.overrides, **{key: _checked(key, value) for key, value in settings.items()}})


@contextmanager
def configured(**settings: Any) -> Iterator[dict[str, Any]]:
    """Change settings for one block, and yield all of them."""
    before = _settings.overrides
    configure(**settings)
    try:
        yield get_global_config()
    finally:
        _settings.replace(before)


def get_global_config() -> dict[str, Any]:
    """Return every setting."""
    return dict(current)


def get_runtime_config() -> dict[str, Any]:
    """Return only the settings that were changed, fit for `configure(**settings)`."""
    return dict(_settings.overrides)


def clear_runtime_config() -> None:
    """Go back to the defaults."""
    _settings.replace({})
