"""One client's conversation. Each line waits for the one before, so that a piped script works as typing does."""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque

from monarch_hpc.debugger import commands
from monarch_hpc.debugger.address import END_OF_INPUT, GOODBYE
from monarch_hpc.debugger.session_table import SessionTable, format_sessions
from monarch_hpc.extension.encoding import format_ranks

PROMPT, PDB_PROMPT = "monarch_dbg> ", "(Pdb) "
RESUME = "\0resume"  # For a session: clear the breakpoints and continue.
_READ_AHEAD = 1024


class Prompt:
    def __init__(self, table: SessionTable, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._table, self._reader, self._writer = table, reader, writer
        self._lines: deque[str] = deque()

    async def serve(self) -> None:
        reading = asyncio.create_task(self._read())
        try:
            await self._say(f"{format_sessions(self._table.sessions())}Type `help` for the commands.\n")
            while await self._take_command():
                pass
        finally:
            reading.cancel()

    async def _read(self) -> None:
        with contextlib.suppress(OSError, ValueError):  # The second is a line over the reader's limit.
            while line := await self._reader.readline():
                self._lines.append(line.decode(errors="replace").rstrip("\r\n").replace("\0", ""))
                self._table.notify()
                await self._table.until(lambda: len(self._lines) < _READ_AHEAD)
        self._lines.append(END_OF_INPUT)
        self._table.notify()

    async def _say(self, text: str) -> None:
        self._writer.write(text.encode(errors="backslashreplace").replace(GOODBYE, b"^D"))
        await self._writer.drain()

    async def _take_command(self) -> bool:
        """Take one command, and say whether to go on."""
        await self._say(PROMPT)
        await self._table.until(lambda: self._lines)
        if (line := self._lines.popleft()) == END_OF_INPUT:
            await self._say("\n")
            return False
        try:
            match commands.parse_command(line) if line.strip() else None:
                case commands.Quit():
                    return False
                case commands.Help():
                    await self._say(commands.HELP)
                case commands.ListCommand():
                    await self._say(format_sessions(self._table.sessions()))
                case commands.Attach(name, rank):
                    await self._attach(name, rank)
                case commands.Cast() as cast:
                    await self._cast(cast)
                case commands.Continue():
                    await self._continue()
        except ValueError as error:
            await self._say(f"Error: {error}\n")
        return True

    async def _attach(self, name: str, rank: int) -> None:
        if not (session := self._table.find(name, rank)):
            raise ValueError(f"No debug session for {name} {rank}. `list` shows those that there are.")
        await self._say(f"Attached to debug session for {session}\n")
        lines, shown = self._lines, 0
        while True:
            if fresh := session.output[shown:]:
                shown += len(fresh)
                await self._say(fresh)
            elif session.is_over:
                break
            elif lines and session.port and not _leaves(lines[0]):
                session.send(lines.popleft())
                shown = 0
            elif session.is_settled and any(map(_leaves, lines)):
                while not _leaves(lines[0]):  # These were for a pdb that has not come back.
                    lines.popleft()
                if lines[0] != END_OF_INPUT:
                    lines.popleft()
                break
            else:
                await self._table.next_change()
        await self._say(f"Detached from debug session for {session}\n")

    async def _cast(self, cast: commands.Cast) -> None:
        chosen = [
            session
            for session in self._table.sessions()
            if session.info.actor_name == cast.actor_name
            and commands.selects(cast.ranks, session.info.rank, session.info.coords)
        ]
        if not chosen:
            raise ValueError(
                f"No debug session of {cast.actor_name} has those ranks. `list` shows those that there are."
            )
        paused = [session for session in chosen if session.port]
        outputs = {"Skipped: it is not paused.": [session.info.rank for session in chosen if not session.port]}
        for session in paused:
            session.send(cast.command)
        await self._table.until(lambda: all(session.is_settled for session in paused))
        for session in paused:
            state = "" if session.port else "The session has ended." if session.is_over else "It is still running."
            outputs.setdefault((session.output.removesuffix(PDB_PROMPT) + state).rstrip(), []).append(session.info.rank)
        for text, ranks in outputs.items():
            if text and ranks:
                gap = "\n" if "\n" in text else " "
                await self._say(f"[{cast.actor_name} {format_ranks(ranks)}]{gap}{text}\n")

    async def _continue(self) -> None:
        sessions = [session for session in self._table.sessions() if not session.is_running]
        for session in sessions:
            if session.port:
                session.send(RESUME)
            else:
                session.queued = RESUME
        await self._table.until(lambda: all(session.is_settled for session in sessions))
        await self._say(f"Resumed {len(sessions)} session{'s' * (len(sessions) != 1)}.\n")


def _leaves(line: str) -> bool:
    return line.strip() in ("detach", END_OF_INPUT)
