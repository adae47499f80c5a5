"""The program that guards a server's port, and that vouches for connections to it on the other hosts.

Torch's and MPI's clients cannot authenticate. So the gate asks the kernel of the host that a connection comes from who
owns it: its own kernel directly, and another through that host's voucher, which has dialled in with a secret.
"""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import json
import resource
import signal
import socket
import sys
import time
from asyncio import StreamReader, StreamWriter
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

from monarch_hpc.rendezvous import owners
from monarch_hpc.rendezvous.pmi import PmiServer
from monarch_hpc.rendezvous.store import StoreServer

Ends = tuple[str, int, str, int]
Serve = Callable[[bytes, StreamReader, StreamWriter, str], Awaitable[None]]

_VOUCHER = b"V"  # Its first byte. Neither protocol begins with that.
_UNKNOWN_CALLERS = 512
_DIAL_SECONDS = 30


def _line(value: Any) -> bytes:
    return json.dumps(value).encode() + b"\n"


def _plain(address: tuple[Any, ...]) -> tuple[str, int]:
    return address[0].removeprefix("::ffff:").partition("%")[0], address[1]


class _Voucher:
    """The gate's end of the link to another host."""

    def __init__(self, ips: list[str], writer: StreamWriter) -> None:
        self.ips, self.writer = set(ips), writer
        self.asked: deque[asyncio.Future[str | None]] = deque()

    def ask(self, ends: Ends) -> Awaitable[str | None]:
        self.asked.append(asyncio.get_running_loop().create_future())
        self.writer.write(_line(ends))
        return self.asked[-1]


class _Gate:
    def __init__(self, secret: str, serve: Serve) -> None:
        self._secret, self._serve = secret.encode(), serve
        self._vouchers: list[_Voucher] = []
        self._unknown: dict[StreamWriter, None] = {}  # The oldest first.
        self._refused: set[str] = set()
        self._connections: dict[Any, StreamWriter] = {}
        self._admitted: set[StreamWriter] = set()

    async def run(self, listeners: list[int], control: socket.socket) -> None:
        """Accept until the proc hangs up, and then serve the clients that remain."""
        servers = []
        for fd in listeners:
            servers.append(await asyncio.start_server(self._on_connection, sock=(listener := socket.socket(fileno=fd))))
            listener.listen(1 << 16)  # All ranks come at once, but asyncio accepts as many at a time as it lets wait.
        control.setblocking(False)
        with contextlib.suppress(OSError):
            await asyncio.get_running_loop().sock_recv(control, 1)
        for server in servers:
            server.close()
        control.close()
        for writer in set(self._connections.values()) - self._admitted:
            writer.close()
        await asyncio.gather(*self._connections, return_exceptions=True)

    async def _on_connection(self, reader: StreamReader, writer: StreamWriter) -> None:
        self._connections[asyncio.current_task()] = writer
        try:
            with contextlib.suppress(OSError, EOFError):
                await self._admit(reader, writer)
        finally:
            writer.close()
            self._unknown.pop(writer, None)
            self._admitted.discard(writer)
            del self._connections[asyncio.current_task()]

    async def _admit(self, reader: StreamReader, writer: StreamWriter) -> None:
        connection = writer.get_extra_info("socket")
        ends = (*_plain(connection.getpeername()), *_plain(connection.getsockname()))
        process = owners.own_process(*ends)
        for voucher in [voucher for voucher in self._vouchers if ends[0] in voucher.ips]:
            if not process and voucher in self._vouchers:
                process = await voucher.ask(ends)
        connection.getpeername()  # This raises after a reset, when the answer may be about a later connection.
        if not process:
            self._unknown[writer] = None
            if len(self._unknown) > _UNKNOWN_CALLERS:
                del self._unknown[oldest := next(iter(self._unknown))]
                oldest.close()
        first = await reader.readexactly(1)
        if first == _VOUCHER and hmac.compare_digest(await reader.readexactly(len(self._secret)), self._secret):
            self._unknown.pop(writer, None)
            await self._listen_to(_Voucher(json.loads(await reader.readline()), writer), reader)
        elif process:
            self._admitted.add(writer)
            await self._serve(first, reader, writer, f"{ends[0]} {process}")
        elif ends[0] not in self._refused:
            self._refused.add(ends[0])
            print(
                f"monarch: refused a connection from {ends[0]} to the rendezvous at port {ends[3]}. "
                "It admits only your own processes on the hosts of its mesh.",
                file=sys.stderr,
            )

    async def _listen_to(self, voucher: _Voucher, reader: StreamReader) -> None:
        self._vouchers.append(voucher)
        voucher.writer.write(b"\n")
        try:
            async for answer in reader:
                voucher.asked.popleft().set_result(json.loads(answer))
        finally:
            self._vouchers.remove(voucher)
            for question in voucher.asked:
                question.set_result(None)


def _dial(secret: str, host: str, port: int, ips: list[str]) -> socket.socket:
    """Try again if the gate hangs up, as it does when it has too many unknown callers."""
    deadline = time.monotonic() + _DIAL_SECONDS
    with contextlib.suppress(OSError):
        while time.monotonic() < deadline:
            link = socket.create_connection((host, port), _DIAL_SECONDS)
            with contextlib.suppress(ConnectionError):
                link.sendall(_VOUCHER + secret.encode() + _line(ips))
                if link.recv(1):
                    link.settimeout(None)
                    return link
            link.close()
            time.sleep(0.1)
    raise ConnectionError(
        f"Rank 0 cannot be reached at port {port} of {host}. "
        "If a firewall allows only some ports, name them with -cfg ports=FIRST-LAST or $MONARCH_PORTS."
    )


def _vouch(link: socket.socket) -> None:
    with contextlib.suppress(OSError):
        for question in link.makefile("rb"):
            link.sendall(_line(owners.own_process(*json.loads(question))))


def main() -> None:
    """Read a request from the proc, and answer with its error or with null. The arguments are signals to ignore."""
    # SLURM sends its warnings to every process of a job, and ranks need their store to save a checkpoint.
    for signum in sys.argv[1:]:
        signal.signal(int(signum), signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    control = socket.socket(fileno=0)
    with control.makefile("rb") as file:
        request = json.loads(file.readline())
    try:
        owners.check()
        link = None if "listeners" in request else _dial(**request)
    except OSError as error:
        return control.sendall(_line(str(error)))
    control.sendall(_line(None))
    if link:
        return _vouch(link)
    server = PmiServer(request["hostnames"]) if request["protocol"] == "pmi" else StoreServer()
    asyncio.run(_Gate(request["secret"], server.serve).run(request["listeners"], control))
