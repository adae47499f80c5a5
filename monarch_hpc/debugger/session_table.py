"""The controller's record of the sessions. It belongs to one event loop."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from monarch_hpc.actor import Port

# How long the prompt waits for pdb to finish a command, and for resumed code to stop again or end.
_COMMAND_TIME, _RUN_TIME = 10.0, 2.0


@dataclass(frozen=True)
class SessionInfo:
    """Where an actor last stopped."""

    actor_name: str
    rank: int
    coords: dict[str, int]
    hostname: str
    function: str
    lineno: int


@dataclass
class SessionState:
    info: SessionInfo
    address: str
    output: str = ""  # Since the last input.
    port: Port[str] | None = None  # Set while pdb waits for a line.
    is_running: bool = False
    is_over: bool = False
    due: float = 0  # When the prompt stops waiting for it.
    queued: str | None = None  # A line for when pdb has finished with the last.

    def send(self, line: str) -> None:
        assert self.port
        port, self.port, self.output, self.due = self.port, None, "", time.monotonic() + _COMMAND_TIME
        port.send(line)

    @property
    def is_settled(self) -> bool:
        return bool(self.port) or self.is_over or time.monotonic() > self.due

    def __str__(self) -> str:
        return f"{self.info.actor_name} {self.info.rank} ({self.info.hostname})"


class SessionTable:
    def __init__(self) -> None:
        self._sessions: dict[str, SessionState] = {}
        self._change = asyncio.Event()

    def sessions(self) -> list[SessionState]:
        return sorted(self._sessions.values(), key=lambda session: (session.info.actor_name, session.info.rank))

    def find(self, name: str, rank: int) -> SessionState | None:
        named = (session for session in self._sessions.values() if session.info.actor_name == name)
        return next((session for session in named if session.info.rank == rank), None)

    def on_prompt(self, id: str, address: str, info: SessionInfo, output: str, port: Port[str]) -> SessionState | None:
        """Return the session if it is new."""
        new = None
        if id not in self._sessions:
            # Names of actors need not be unique, and several threads of one may stop.
            names = itertools.chain([info.actor_name], (f"{info.actor_name}-{n}" for n in itertools.count(2)))
            name = next(name for name in names if not self.find(name, info.rank))
            new = self._sessions[id] = SessionState(replace(info, actor_name=name), address)
        session = self._sessions[id]
        session.info = replace(info, actor_name=session.info.actor_name)
        session.output += output
        session.port, session.is_running = port, False
        if line := session.queued:
            session.queued = None
            session.send(line)
        self.notify()
        return new

    def on_resumed(self, id: str, output: str) -> None:
        if session := self._sessions.get(id):
            session.output += output
            session.port = session.queued = None
            session.is_running, session.due = True, time.monotonic() + _RUN_TIME
            self.notify()

    def on_over(self, id: str, output: str = "") -> None:
        if session := self._sessions.pop(id, None):
            session.output += output
            session.port, session.is_over = None, True
            self.notify()

    def on_proc_ended(self, address: str) -> None:
        for id in [id for id, session in self._sessions.items() if session.address == address]:
            self.on_over(id, "Its proc has ended.\n")

    def notify(self) -> None:
        self._change.set()
        self._change = asyncio.Event()

    async def next_change(self) -> None:
        """Wait for any change, or for a moment, in which a deadline may have passed."""
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._change.wait(), 0.25)

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.next_change()


def _row(session: SessionState) -> list[str]:
    info = session.info
    coords = ",".join(f"{label}={number}" for label, number in info.coords.items())
    line = f"{info.lineno}{' (running)' * session.is_running}"
    return [info.actor_name, str(info.rank), coords, info.hostname, info.function, line]


def format_sessions(sessions: Iterable[SessionState]) -> str:
    rows = [_row(session) for session in sessions]
    if not rows:
        return "No actor is paused.\n"
    rows.insert(0, ["ACTOR", "RANK", "COORDS", "HOST", "FUNCTION", "LINE"])
    line = "  ".join(f"{{:{max(map(len, column))}}}" for column in zip(*rows, strict=True))
    return "".join(f"{line.format(*row).rstrip()}\n" for row in rows)
