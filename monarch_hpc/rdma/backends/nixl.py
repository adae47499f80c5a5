"""Remote memory through NIXL and UCX, which use InfiniBand, RoCE and GPUDirect where they are.

The two ends agree on each transfer by calls, and register their memory only for that long. The end that has the bytes
always writes them, since with UCX's TCP a reader that dies in mid-transfer would abort the owner.
"""

from __future__ import annotations

import contextlib
import os
import threading
import warnings
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

from monarch_hpc import config
from monarch_hpc.actor import Port, endpoint
from monarch_hpc.extension import meshes, running
from monarch_hpc.rdma.backends import Deadline, RDMATcpFallbackWarning, agents
from monarch_hpc.rdma.backends.agents import NixlFailed, Target
from monarch_hpc.rdma.backends.tcp import BufferServer, TcpExposed, registry
from monarch_hpc.rdma.memory import Region


class NixlServer(BufferServer):
    """Each transfer gets a thread, which holds its region even if that is dropped meanwhile."""

    def __init__(self) -> None:
        super().__init__()
        self._writes: dict[bytes, SimpleQueue[bool]] = {}  # Each hears whether its write has worked.

    def _serve(self, port: Port[Any], number: int, work: Callable[[Region], Any]) -> None:
        def run(actor: Any, region: Region) -> None:
            running.act_as(actor)
            try:
                work(region)
            except Exception as error:
                port.exception(error)

        try:
            args = running.current_actor(), registry.get(number)
        except LookupError as error:
            return port.exception(error)
        threading.Thread(target=run, args=args, name="monarch-rdma", daemon=True).start()

    @endpoint(explicit_response_port=True, instrument=False)
    def send(self, port: Port[None], number: int, target: Target, seconds: float) -> None:
        def work(region: Region) -> None:
            with registry.ends.holding(region, target.span.size) as end:
                end.write_to(target, Deadline(seconds).left)
            port.send(None)

        self._serve(port, number, work)

    @endpoint(explicit_response_port=True, instrument=False)
    def accept(self, port: Port[Target], number: int, ticket: bytes, size: int, seconds: float) -> None:
        """Be ready for a write until `finish`, or for so long."""

        def work(region: Region) -> None:
            self._writes[ticket] = outcome = SimpleQueue[bool]()
            try:
                with contextlib.suppress(Empty), registry.ends.holding(region, size) as end:
                    port.send(end.target())
                    if not outcome.get(timeout=min(seconds, threading.TIMEOUT_MAX)):
                        raise Empty  # That ends the agent, to which bytes may still be on their way.
            finally:
                del self._writes[ticket]

        self._serve(port, number, work)

    @endpoint(instrument=False)
    def finish(self, ticket: bytes, has_worked: bool) -> None:
        if outcome := self._writes.get(ticket):
            outcome.put(has_worked)

    def __cleanup__(self, error: BaseException | None) -> None:
        super().__cleanup__(error)
        for outcome in list(self._writes.values()):
            outcome.put(False)
        registry.ends.close()


class NixlExposed(TcpExposed):
    """This backend's `Exposed`. A process that has not chosen NIXL reaches it by TCP."""

    backend = "nixl"
    _kind = NixlServer

    def __init__(self, region: Region) -> None:
        agents.load()
        super().__init__(region)

    def transfer(self, local: Region, size: int, reading: bool, deadline: Deadline) -> None:
        if config.current["rdma_backend"] == self.backend:
            registry.server(NixlServer)  # Its end closes this process's agents.
            try:
                return (self._read if reading else self._write)(local, size, deadline)
            except NixlFailed as error:
                if not config.current["rdma_allow_tcp_fallback"]:
                    raise
                super().transfer(local, size, reading, deadline)  # If the owner is gone, this says so.
                return warnings.warn(f"{error}, so the bytes went by TCP.", RDMATcpFallbackWarning, stacklevel=1)
        super().transfer(local, size, reading, deadline)

    def _read(self, local: Region, size: int, deadline: Deadline) -> None:
        with registry.ends.holding(local, size) as end:
            left = deadline.left()
            self._server.send.call_one(self._number, end.target(), left).get(left)

    def _write(self, local: Region, size: int, deadline: Deadline) -> None:
        def check() -> None:
            deadline.left()
            if meshes.ended_actors(self._server):
                raise RuntimeError("the buffer's owner has ended")

        ticket, has_worked, left = os.urandom(12), False, deadline.left()
        try:
            target = self._server.accept.call_one(self._number, ticket, size, left).get(left)
            with registry.ends.holding(local, size) as end:
                end.write_to(target, check)
            has_worked = True
        finally:
            told = self._server.finish.call_one(ticket, has_worked)
        told.get(deadline.left())
