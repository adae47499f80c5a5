"""Stacks as small numbers. Taking one is cheap, and only a failure or a trace pays for its text."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import traceback
from types import CodeType, FrameType

import torch

from monarch_hpc.extension.pickling import is_codec
from monarch_hpc.extension.system import frames

_DEPTH = range(20)

_numbers: dict[tuple[int, ...], int] = {}
_stacks: dict[int, list[tuple[CodeType, int]]] = {0: []}  # This keeps the ids in `_numbers` from being reused.
_counter = itertools.count(1)
in_codec: set[int] = set()  # The sites inside the pickling of an actor's message, where tensors are local.


def here() -> int:
    """Return the number of the stack of the caller's caller."""
    key: list[int] = []
    frame: FrameType | None = sys._getframe(2)
    for _ in _DEPTH:
        if frame is None:
            break
        key += (id(frame.f_code), frame.f_lasti)
        frame = frame.f_back
    return _numbers.get(whole := tuple(key)) or _remember(whole, sys._getframe(2))


def _remember(key: tuple[int, ...], top: FrameType) -> int:
    number = next(_counter)
    codes = _stacks[number] = [(f.f_code, line) for f, line in itertools.islice(traceback.walk_stack(top), len(_DEPTH))]
    if any(is_codec(code) for code, _ in codes):
        in_codec.add(number)
    _numbers[key] = number
    return number


def stack(site: int) -> list[traceback.FrameSummary]:
    """Return the frames that are not ours, the innermost last."""
    kept = [(code, line) for code, line in reversed(_stacks[site]) if not frames.is_ours(code.co_filename)]
    return [traceback.FrameSummary(code.co_filename, line, code.co_name) for code, line in kept]


def text(site: int) -> str:
    return "".join(traceback.format_list(stack(site)))


def user_stack(site: int) -> list[traceback.FrameSummary]:
    """Return the frames that are neither ours nor torch's."""
    return [
        one for one in stack(site) if not any(frames.belongs_to(one.filename, part) for part in (torch, contextlib))
    ]


def user_line(site: int) -> str:
    """Return the innermost of those, as "file:line source"."""
    for frame in user_stack(site)[-1:]:
        return f"{os.path.basename(frame.filename)}:{frame.lineno} {frame.line}"
    return "(inside torch)"
