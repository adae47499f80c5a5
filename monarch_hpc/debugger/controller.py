"""The one actor, in the controller's process, that all sessions talk to."""

from __future__ import annotations

import asyncio
import builtins
import linecache

from monarch_hpc.actor import Actor, Port, concurrent_endpoint, endpoint, get_or_spawn_controller
from monarch_hpc.debugger.server import DebugServer
from monarch_hpc.debugger.session_table import Board, Session, SessionInfo, table
from monarch_hpc.runtime.calls.messenger import NODE
from monarch_hpc.runtime.calls.reports import format_ranks
from monarch_hpc.runtime.controller import console

_GATHER = 0.3  # Ranks that stop at one place within this time share a line of output.


class DebugController(Actor):
    def __init__(self) -> None:
        self._board = Board()
        self._server = DebugServer(self._board)
        self._loop = asyncio.get_running_loop()
        self._unannounced: builtins.list[Session] = []
        self._watched: set[str] = set()

    async def __cleanup__(self, error: BaseException | None) -> None:
        await self._server.close()

    @endpoint(instrument=False)
    async def list(self, print_output: bool = True) -> builtins.list[SessionInfo]:
        """Return the sessions, by name and rank."""
        if print_output:
            print(table(self._board.sessions()), end="", flush=True)
        return [session.info for session in self._board.sessions()]

    @concurrent_endpoint(instrument=False)
    async def wait_pending_session(self) -> None:
        """Wait until there is a session."""
        await self._board.until(self._board.sessions)

    @endpoint(instrument=False, explicit_response_port=True)
    async def next_line(self, port: Port[str], id: str, node: str, info: SessionInfo, output: str) -> None:
        if session := self._board.on_prompt(id, node, info, output, port):
            if not self._unannounced:
                self._loop.call_later(_GATHER, self._announce)
            self._unannounced.append(session)
        if node not in self._watched:
            self._watched.add(node)
            NODE.watch([node], lambda _: lambda *_: self._on_node_ended(node))

    @endpoint(instrument=False)
    async def report(self, id: str, output: str, is_over: bool) -> None:
        """pdb has resumed the code, or the session has ended."""
        (self._board.on_over if is_over else self._board.on_resumed)(id, output)

    @endpoint(instrument=False)
    async def source(self, filename: str) -> builtins.list[str]:
        return linecache.getlines(filename)

    def _on_node_ended(self, node: str) -> None:
        self._watched.discard(node)
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._board.on_node_ended, node)

    def _announce(self) -> None:
        places: dict[tuple[str, str, int], builtins.list[int]] = {}
        for info in (session.info for session in self._unannounced if not session.is_over):
            places.setdefault((info.actor_name, info.function, info.lineno), []).append(info.rank)
        self._unannounced.clear()
        for (name, function, line), ranks in places.items():
            attach = f"{self._server.command} --attach {name} {min(ranks)}"
            console.say(f"monarch: {name} {format_ranks(ranks)} paused in {function}, line {line}. To attach: {attach}")


def debug_controller() -> DebugController:
    return get_or_spawn_controller("debug_controller", DebugController)._result()
