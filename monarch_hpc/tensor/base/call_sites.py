"""Stacks as small numbers. Taking one is cheap, and only a failure or a trace pays for its text."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import traceback
from types import CodeType, FrameType

import torch

from monarch_hpc.extension.encoding import is_codec
from monarch_hpc.extension.system import frames

_DEPTH = range(20)


class _CallSites:
    """Each stack that has been seen, under its number."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[int, ...], int] = {}
        self._counter = itertools.count(1)
        self.stacks: dict[int, list[tuple[CodeType, int]]] = {0: []}  # It keeps the ids in the keys from being reused.
        self.in_codec: set[int] = set()  # Those inside the pickling of an actor's message, where tensors are local.

    def here(self, skipped: int = 2) -> int:
        """Return the number of the stack of the caller's caller, or of one further out."""
        key: list[int] = []
        frame: FrameType | None = sys._getframe(skipped)
        for _ in _DEPTH:
            if frame is None:
                break
            key.append(id(frame.f_code))
            key.append(frame.f_lasti)
            frame = frame.f_back
        return self._numbers.get(whole := tuple(key)) or self._remember(whole, sys._getframe(skipped))

    def _remember(self, key: tuple[int, ...], top: FrameType) -> int:
        number, steps = next(self._counter), itertools.islice(traceback.walk_stack(top), len(_DEPTH))
        self.stacks[number] = [(frame.f_code, line) for frame, line in steps]
        if any(is_codec(code) for code, _ in self.stacks[number]):
            self.in_codec.add(number)
        self._numbers[key] = number
        return number


_sites = _CallSites()
here, in_codec = _sites.here, _sites.in_codec


def stack(site: int) -> list[traceback.FrameSummary]:
    """Return the frames that are not ours, the innermost last."""
    kept = [(code, line) for code, line in reversed(_sites.stacks[site]) if not frames.is_ours(code.co_filename)]
    return [traceback.FrameSummary(code.co_filename, line, code.co_name) for code, line in kept]


def text(site: int) -> str:
    return "".join(traceback.format_list(stack(site)))


def user_stack(site: int) -> list[traceback.FrameSummary]:
    """Return the frames that are neither ours nor torch's."""
    libraries = torch, contextlib
    return [one for one in stack(site) if not any(frames.belongs_to(one.filename, part) for part in libraries)]


def user_line(site: int) -> str:
    """Return the innermost of those, as "file:line source"."""
    for frame in user_stack(site)[-1:]:
        return f"{os.path.basename(frame.filename)}:{frame.lineno} {frame.line}"
    return "(inside torch)"
