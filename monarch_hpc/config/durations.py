"""Lengths of time, as text."""

from __future__ import annotations

import re

from monarch_hpc.errors import UsageError

# Nanoseconds -> spellings. The first is the one that is written.
_SPELLINGS = {
    86400 * 10**9: "days d day",
    3600 * 10**9: "h hr hrs hour hours",
    60 * 10**9: "m min mins minute minutes",
    10**9: "s sec secs second seconds",
    10**6: "ms msec millis millisecond milliseconds",
    10**3: "us usec",
    1: "ns nsec",
}
_UNITS = {
    spelling: length
    for length, spellings in {**_SPELLINGS, 7 * 86400 * 10**9: "w week weeks"}.items()
    for spelling in spellings.split()
}
_PART = re.compile(r"([0-9]{1,12})(?:\.([0-9]{1,9}))? *([a-z]+) *")


class NotADuration(UsageError, TypeError):
    """Monarch's programs catch the second."""


def _nanoseconds(text: str) -> int:
    clean = text.strip().lower()
    parts = _PART.findall(clean)
    if not parts or _PART.sub("", clean) or any(unit not in _UNITS for *_, unit in parts):
        raise NotADuration(f'{text!r} is not a duration. Write a number and a unit, such as "500ms", "5s" or "1m".')
    return sum(int(whole + digits) * _UNITS[unit] // 10 ** len(digits) for whole, digits, unit in parts)


def parse_duration(text: str) -> float:
    """Return the seconds in a duration such as "500ms", "5 sec" or "1h30m"."""
    return _nanoseconds(text) / 10**9


def normalized(text: str) -> str:
    """Return a duration in the largest units that fit: "90s" is "1m 30s"."""
    left, parts = _nanoseconds(text), []
    for length, spellings in _SPELLINGS.items():
        count, left = divmod(left, length)
        if count:
            parts.append(f"{count}{spellings.split()[0]}")
    return " ".join("1day" if part == "1days" else part for part in parts) or "0s"
