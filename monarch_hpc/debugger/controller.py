"""The one actor, in the controller's process, that all sessions talk to."""

from __future__ import annotations

import asyncio
import builtins
import linecache

from monarch_hpc.actor import Actor, Port, concurrent_endpoint, endpoint, get_or_spawn_controller
from monarch_hpc.debugger.server import DebugServer
from monarch_hpc.debugger.session_table import SessionInfo, SessionState, SessionTable, format_sessions
from monarch_hpc.extension import futures, process
from monarch_hpc.extension.encoding import format_ranks

_GATHER = 0.3  # Ranks that stop at one place within this time share a line of output.


class DebugController(Actor):
    def __init__(self) -> None:
        self._table = SessionTable()
        self._server = DebugServer(self._table)
        self._loop = asyncio.get_running_loop()
        self._unannounced: builtins.list[SessionState] = []
        self._watched: set[str] = set()

    async def __cleanup__(self, error: BaseException | None) -> None:
        await self._server.close()

    @endpoint(instrument=False)
    async def list(self, print_output: bool = True) -> builtins.list[SessionInfo]:
        """Return the sessions, by name and rank."""
        if print_output:
            print(format_sessions(self._table.sessions()), end="", flush=True)
        return [session.info for session in self._table.sessions()]

    @concurrent_endpoint(instrument=False)
    async def wait_pending_session(self) -> None:
        """Wait until there is a session."""
        await self._table.until(self._table.sessions)

    @endpoint(instrument=False, explicit_response_port=True)
    async def next_line(self, port: Port[str], id: str, address: str, info: SessionInfo, output: str) -> None:
        if session := self._table.on_prompt(id, address, info, output, port):
            if not self._unannounced:
                self._loop.call_later(_GATHER, self._announce)
            self._unannounced.append(session)
        if address not in self._watched:
            self._watched.add(address)
            process.watch(address, lambda: self._on_proc_ended(address))

    @endpoint(instrument=False)
    async def report(self, id: str, output: str, is_over: bool) -> None:
        """pdb has resumed the code, or the session has ended."""
        (self._table.on_over if is_over else self._table.on_resumed)(id, output)

    @endpoint(instrument=False)
    async def source(self, filename: str) -> builtins.list[str]:
        return linecache.getlines(filename)

    def _on_proc_ended(self, address: str) -> None:
        self._watched.discard(address)
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._table.on_proc_ended, address)

    def _announce(self) -> None:
        places: dict[tuple[str, str, int], builtins.list[int]] = {}
        for info in (session.info for session in self._unannounced if not session.is_over):
            places.setdefault((info.actor_name, info.function, info.lineno), []).append(info.rank)
        self._unannounced.clear()
        for (name, function, line), ranks in places.items():
            attach = f"{self._server.command} --attach {name} {min(ranks)}"
            process.say(f"monarch: {name} {format_ranks(ranks)} paused in {function}, line {line}. To attach: {attach}")


def debug_controller() -> DebugController:
    return futures.wait(get_or_spawn_controller("debug_controller", DebugController))
