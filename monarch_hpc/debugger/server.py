"""The debugger's TCP server. Nothing that a client sends means anything until its first line has matched the token."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import os
import socket

from monarch_hpc.debugger import address
from monarch_hpc.debugger.prompt import Prompt
from monarch_hpc.debugger.session_table import SessionTable
from monarch_hpc.errors import UsageError
from monarch_hpc.extension import network
from monarch_hpc.observe import listing

_TOKEN_TIME = 60
# The oldest connection without a token gives way, so that idle ones can neither use up files nor shut the user out.
_MOST_UNVERIFIED = 64


def _own_ip() -> str:
    if host := address.setting("HOST"):
        if not (ips := network.resolve(host)):
            raise UsageError(f"MONARCH_DEBUG_SERVER_HOST is {host!r}, which does not resolve. Check it, or unset it.")
        return ips[0]
    if "SLURMD_NODENAME" in os.environ:  # This is a compute node, and the user is on another.
        return network.reachable_ip(os.environ.get("MONARCH_INTERFACE"), os.environ.get("SLURM_SUBMIT_HOST"))
    return "127.0.0.1"


def _listen() -> socket.socket:
    ip, port = _own_ip(), address.chosen_port()
    if port == 0 or (port is None and "MONARCH_PORTS" in os.environ):
        return network.listen(ip)
    try:
        family = socket.AF_INET6 if ":" in ip else socket.AF_INET
        return socket.create_server((ip, port or address.DEFAULT_PORT), family=family)
    except OSError as error:
        if port is None:
            return network.listen(ip)
        raise UsageError(
            f"The debugger cannot listen on {network.join_port(ip, port)}: {os.strerror(error.errno or 0)}. "
            "Set MONARCH_DEBUG_SERVER_PORT to another port, or to 0 for a free one."
        ) from None


class DebugServer:
    """Listens from construction to `close`, and tells the store where. It needs a running loop."""

    def __init__(self, table: SessionTable) -> None:
        self._table, self._token = table, address.setting("TOKEN") or os.urandom(16).hex()
        self._listener = _listen()
        ip, port = self._listener.getsockname()[:2]
        server = listing.register(listing.DebugAddress(socket.gethostname(), ip, port, self._token))
        self.command = f"monarch debug {server.handle} --port {port}"
        self._unverified: list[asyncio.StreamWriter] = []
        self._client: tuple[asyncio.Task[None], asyncio.StreamWriter] | None = None
        self._starting = asyncio.create_task(asyncio.start_server(self._on_connection, sock=self._listener))

    async def close(self) -> None:
        (await self._starting).close()
        for writer in self._unverified:
            writer.close()
        self._disconnect_client("The program has ended.")

    def _disconnect_client(self, why: str) -> None:
        if self._client:
            (task, writer), self._client = self._client, None
            task.cancel()
            writer.write(f"\n{why}\n".encode() + address.GOODBYE)
            writer.close()

    async def _on_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # asyncio logs an error for a handler that ends cancelled.
        with contextlib.suppress(OSError, ValueError, asyncio.TimeoutError, asyncio.CancelledError):
            if await self._knows_token(reader, writer):
                self._disconnect_client("Another client has taken over.")
                task = asyncio.create_task(Prompt(self._table, reader, writer).serve())
                self._client = (task, writer)
                await task
            writer.write(address.GOODBYE)
        if self._client and self._client[1] is writer:
            self._client = None
        writer.close()

    async def _knows_token(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bool:
        self._unverified.append(writer)
        if len(self._unverified) > _MOST_UNVERIFIED:
            self._unverified[-_MOST_UNVERIFIED - 1].transport.abort()
        try:
            writer.write(address.TOKEN_PROMPT)
            line = await asyncio.wait_for(reader.readline(), _TOKEN_TIME)
        finally:
            self._unverified.remove(writer)
        if hmac.compare_digest(line.strip(), os.fsencode(self._token)):
            return True
        writer.write(address.REFUSAL)
        return False
