"""The language of the `monarch_dbg>` prompt."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Numbers = int | list[int] | range
Ranks = Numbers | dict[str, Numbers]

HELP = """\
list, l                    show the paused actors
attach NAME RANK, a        talk to one's pdb, until you type `detach`
cast NAME ranks(SEL) CMD   send one pdb command to several. SEL is like
                             3    1,4,6    2:8:2    hosts=1, gpus=(0,2)
continue, c                clear the breakpoints and resume them all
quit, q                    disconnect, and leave them paused
help, h                    show this
"""

_NAME = r"[-_a-zA-Z0-9]+"
_NUMBER = r"\s*[0-9]{1,19}\s*"
_LIST = rf"{_NUMBER}(?:,{_NUMBER})+"
_RANGE = rf"(?:{_NUMBER}|\s*)(?::(?:{_NUMBER}|\s*)){{1,2}}"
_DIMENSION = rf"\s*([A-Za-z_]\w*)\s*=(\s*\({_LIST}\)\s*|{_RANGE}|{_NUMBER})"


@dataclass
class ListCommand:
    pass


@dataclass
class Help:
    pass


@dataclass
class Quit:
    pass


@dataclass
class Continue:
    pass


@dataclass
class Attach:
    actor_name: str
    rank: int


@dataclass
class Cast:
    actor_name: str
    ranks: Ranks
    command: str


Command = ListCommand | Help | Quit | Continue | Attach | Cast
_BARE: dict[str, type[Any]] = {
    spelling: kind
    for word, kind in {"list": ListCommand, "help": Help, "quit": Quit, "continue": Continue}.items()
    for spelling in (word, word[0])
}


def _numbers(text: str) -> Numbers:
    if ":" not in text:
        numbers = [int(part) for part in text.strip().strip("()").split(",")]
        return numbers if len(numbers) > 1 else numbers[0]
    start, stop, step = [part.strip() for part in f"{text}:".split(":")][:3]
    if int(step or 1) == 0:
        raise ValueError(f"The step of the range {text.strip()} cannot be 0.")
    return range(int(start or 0), int(stop or sys.maxsize), int(step or 1))


def _ranks(text: str) -> Ranks:
    if re.fullmatch(f"{_NUMBER}|{_LIST}|{_RANGE}", text):
        return _numbers(text)
    if not re.fullmatch(f"{_DIMENSION}(?:,{_DIMENSION})*", text):
        raise ValueError(f"ranks({text}) selects nothing. Write it like 3 or 1,4,6 or 2:8:2 or hosts=1, gpus=(0,2).")
    pairs = re.findall(_DIMENSION, text)
    if len(dict(pairs)) < len(pairs):
        raise ValueError(f"ranks({text}) names a dimension twice. Give a list, as in gpus=(0,2).")
    return {label: _numbers(numbers) for label, numbers in pairs}


def parse_command(line: str) -> Command:
    """Return what a line typed at the prompt means. Raises `ValueError` with advice if it means nothing."""
    word, rest = [*line.strip().split(maxsplit=1), "", ""][:2]
    if word in _BARE:
        if rest:
            raise ValueError(f"`{word}` takes nothing after it. pdb's commands need `attach` or `cast` first.")
        return _BARE[word]()
    if word in ("a", "attach"):
        if found := re.fullmatch(rf"({_NAME})\s+([0-9]{{1,19}})", rest):
            return Attach(found[1], int(found[2]))
        raise ValueError("Write `attach NAME RANK`, as in `attach trainer 0`.")
    if word == "cast":
        if found := re.fullmatch(rf"({_NAME})\s+ranks\s*\(((?:[^()]|\([^()]*\))*)\)\s*(\w.*)", rest):
            return Cast(found[1], _ranks(found[2]), found[3])
        raise ValueError("Write `cast NAME ranks(SEL) CMD`, as in `cast trainer ranks(0:4) p loss`.")
    raise ValueError(f"There is no command {word[:40]!r}. Type `help` for the list.")


def selects(ranks: Ranks, rank: int, coords: Mapping[str, int]) -> bool:
    if isinstance(ranks, dict):
        return all(label in coords and selects(numbers, coords[label], {}) for label, numbers in ranks.items())
    return rank == ranks if isinstance(ranks, int) else rank in ranks
