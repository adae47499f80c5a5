"""Stacks as small numbers. Taking one is cheap, and only a failure or a trace pays for its text."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import os
import sys
import traceback
from types import CodeType, FrameType
from typing import Any

import torch

from monarch_hpc.extension.encoding import is_codec
from monarch_hpc.extension.system import frames

_DEPTH = 20
_RESUMED = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR  # Their callers change.
Steps = tuple[tuple[int, int], ...]  # The id of each frame's code, and its instruction. The innermost comes first.


class _Site:
    """The last frames of a stack. A frame keeps its caller's as its trace function, so that it is walked only once."""

    __slots__ = ("callees", "number", "steps")

    def __init__(self, number: int, steps: Steps) -> None:
        self.number, self.steps = number, steps
        self.callees: dict[tuple[int, int], _Site] = {}

    def __call__(self, *event: object) -> None:
        """Python calls this if tracing begins while the frame runs."""


class _CallSites:
    """Each stack that has been seen, under its number."""

    def __init__(self) -> None:
        self._root, self._counter = _Site(0, ()), itertools.count(1)
        self._sites: dict[Steps, _Site] = {}
        self.stacks: dict[int, list[tuple[CodeType, int]]] = {0: []}  # It keeps the ids in the keys from being reused.
        self.in_codec: set[int] = set()  # Those inside the pickling of an actor's message, where tensors are local.

    def here(self, skipped: int = 2) -> int:
        """Return the number of the stack of the caller's caller, or of one further out."""
        frame: Any = sys._getframe(skipped)
        caller = frame.f_trace
        if type(caller) is not _Site:
            # Most often the frame is a wrapper of ours, which makes this one call.
            above = (parent := frame.f_back) and parent.f_trace
            caller = type(above) is _Site and above.callees.get((id(parent.f_code), parent.f_lasti))
            caller = caller or self._caller_of(frame)
        return (caller.callees.get((id(frame.f_code), frame.f_lasti)) or self._add(caller, frame)).number

    def _caller_of(self, frame: Any) -> _Site:
        unknown = [frame]
        while (frame := frame.f_back) is not None:
            if type(caller := frame.f_trace) is _Site:
                caller = caller.callees.get((id(frame.f_code), frame.f_lasti)) or self._add(caller, frame)
                break
            unknown.append(frame)
        else:
            caller = self._root
        while True:
            code = (frame := unknown.pop()).f_code
            if frame.f_trace is None and not code.co_flags & _RESUMED:
                frame.f_trace = caller
            if not unknown:
                return caller
            caller = caller.callees.get((id(code), frame.f_lasti)) or self._add(caller, frame)

    def _add(self, caller: _Site, frame: FrameType) -> _Site:
        steps = ((id(frame.f_code), frame.f_lasti), *caller.steps[: _DEPTH - 1])
        if (site := self._sites.get(steps)) is None:
            site = _Site(next(self._counter), steps)
            stack = self.stacks[site.number] = [
                (frame.f_code, frame.f_lineno),
                *self.stacks[caller.number][: _DEPTH - 1],
            ]
            if any(is_codec(code) for code, _ in stack):
                self.in_codec.add(site.number)
            self._sites[steps] = site
        caller.callees[steps[0]] = site
        return site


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
