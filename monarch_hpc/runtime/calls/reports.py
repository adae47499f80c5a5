"""Failures as users meet them: exceptions, reports, and the record of whether anybody has seen one."""

from __future__ import annotations

import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

from monarch_hpc.errors import ActorError, SupervisionError
from monarch_hpc.runtime.calls import tracebacks
from monarch_hpc.runtime.messaging.messenger import Messenger
from monarch_hpc.runtime.protocol import tree, wire
from monarch_hpc.shape import Point

E = TypeVar("E", ActorError, SupervisionError)
_KINDS_SHOWN = 3


def format_ranks(ranks: Iterable[int]) -> str:
    """Return text such as "rank 3" or "ranks 0-2, 5"."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    text = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
    return f"rank {text}" if text.isdigit() else f"ranks {text}"


def actor_path(spec: wire.ActorSpec, rank: int) -> str:
    """Name an actor by its chain of creators."""
    point = tree.point_in(spec.view, rank)
    return f"{spec.lineage[-1][1]}.<{spec.kind} {spec.name}{point if point else ''}>"


def report(exit_reason: wire.ExitReason) -> str:
    text = tracebacks.with_source(exit_reason.text)
    return f"The actor {exit_reason.path} and all its descendants have failed:\n{text}" if exit_reason.path else text


def located(error: E, point: Point | None, hostname: str) -> E:
    error.point, error.hostname = point, hostname
    error.rank = None if point is None else point.rank
    return error


def actor_error(raised: Mapping[Point | None, wire.Raised]) -> ActorError:
    """Return one error for the exceptions of several ranks, of which the first came first."""
    kinds: dict[str, list[Point | None]] = {}
    for point, one in raised.items():
        kinds.setdefault(one.traceback, []).append(point)
    paragraphs = []
    for points in list(kinds.values())[:_KINDS_SHOWN]:
        one = raised[points[0]]
        hosts = sorted({raised[point].hostname for point in points})
        where = ", ".join(hosts[:4]) + ", ..." * (len(hosts) > 4)
        if ranks := [point.rank for point in points if point is not None]:
            where = f"{format_ranks(ranks)}{f' {points[0]}' if len(points) == 1 and points[0] else ''} on {where}"
        text = tracebacks.with_source(one.traceback)
        paragraphs.append(f"{one.summary}\nActor call {one.call} failed on {where}.\n{text}")
    if others := [point.rank for points in list(kinds.values())[_KINDS_SHOWN:] for point in points if point]:
        paragraphs.append(f"It also failed, in other ways, on {format_ranks(others)}.")
    point, first = next(iter(raised.items()))
    return located(ActorError(tracebacks.restore(first), "\n\n".join(paragraphs)), point, first.hostname)


class UnreadErrors:
    """The errors of this process's calls that nobody has looked at yet."""

    def __init__(self) -> None:
        self.met: deque[str] = deque(maxlen=256)  # The places of the latest errors that were read or shown.
        self.errors: weakref.WeakSet[UnreadError] = weakref.WeakSet()

    def show(self) -> None:
        """Call this at exit, once no more answers come."""
        for error in list(self.errors):
            error.show()


class UnreadError:
    """Loads an endpoint's error. If that never happens it is shown, unless the program has met the same before."""

    def __init__(self, unread: UnreadErrors, body: bytes, load: Callable[[], Any]) -> None:
        self._raised, self._load, self._is_met = wire.decode_as(body, type=wire.Raised), load, False
        self._met = unread.met
        unread.errors.add(self)

    def __call__(self) -> Any:
        self._meet()
        return self._load()

    def _meet(self) -> bool:
        """Say whether it is news."""
        place = self._raised.traceback.partition(f"\n{self._raised.summary}")[0]
        is_new, self._is_met = not self._is_met and place not in self._met, True
        if is_new:
            self._met.append(place)
        return is_new

    def show(self) -> None:
        if self._meet():
            raised = self._raised
            text = f"monarch: nothing has read the error of the call {raised.call}, on {raised.hostname}:"
            print(f"{text}\n{raised.traceback}\n", end="", file=sys.stderr)

    __del__ = show


def supervision_error(call: str, exit_reason: wire.ExitReason, point: Point | None) -> SupervisionError:
    error = SupervisionError(f"Endpoint call {call}() failed, {report(exit_reason)}")
    return located(error, point, exit_reason.hostname)


class MeshFailure:
    """The failure of one rank of a mesh, as its owner gets it."""

    def __init__(self, mesh_name: str, rank: int, exit_reason: wire.ExitReason) -> None:
        self.mesh_name, self.crashed_ranks, self._exit_reason = mesh_name, [rank], exit_reason

    def report(self) -> str:
        return report(self._exit_reason)

    def __repr__(self) -> str:
        return f"MeshFailure(mesh_name={self.mesh_name}, crashed_ranks={self.crashed_ranks}, event={self.report()})"


def reason_of(failure: MeshFailure) -> wire.ExitReason:
    return failure._exit_reason


def _tell_controller(messenger: Messenger, seen: wire.FailureSeen) -> None:
    if messenger.address == messenger.controller:  # Its exit would overtake a message to itself.
        messenger.soon(partial(messenger.inbox.handle, wire.encode(seen)))
    else:
        messenger.post(messenger.controller, seen)


def excuse(messenger: Messenger, exit_reasons: Iterable[wire.ExitReason]) -> None:
    """Tell the controller that the program knows of these failures, so it need not exit for them."""
    for cause in {exit_reason.cause for exit_reason in exit_reasons if not exit_reason.orderly}:
        _tell_controller(messenger, wire.FailureSeen(cause, 0))


class UnreadFailures:
    """The failures that have failed one future. They count as handled once that is read."""

    def __init__(self, messenger: Messenger) -> None:
        self._messenger = messenger
        self._exit_reasons: list[wire.ExitReason] = []
        self._read = False

    def add(self, exit_reason: wire.ExitReason) -> None:
        if exit_reason.orderly:
            return
        self._exit_reasons.append(exit_reason)
        _tell_controller(self._messenger, wire.FailureSeen(exit_reason.cause, 0 if self._read else 1))
        dropped = partial(_tell_controller, self._messenger, wire.FailureSeen(exit_reason.cause, -1))
        weakref.finalize(self, self._messenger.soon, dropped).atexit = False

    def read(self) -> None:
        self._read = True
        excuse(self._messenger, self._exit_reasons)
