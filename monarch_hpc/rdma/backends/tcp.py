"""Remote memory without RDMA hardware.

A `BufferServer` in the owner's proc serves the memory while the owning actor does whatever it does. Large transfers go
from the memory straight into a plain connection, or on one host straight into the reader's memory. Small ones, and
those that a firewall stops, go as calls.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
import socket
import threading
from functools import partial
from pickle import PickleBuffer
from typing import Any

from monarch_hpc import config
from monarch_hpc.actor import Actor, Future, endpoint, this_proc
from monarch_hpc.extension import futures, meshes, process
from monarch_hpc.extension.process import CONNECT_TIMEOUT, DialToken, dial, limit_silence, listen, receive_into
from monarch_hpc.extension.system import LIBC
from monarch_hpc.rdma.backends import Deadline
from monarch_hpc.rdma.backends.agents import TransferEnds
from monarch_hpc.rdma.memory import Region

_MIN_STREAMED, _DIRECT_CHUNK = 1 << 20, 64 << 20
_DONE = b"!"


def _move(connection: socket.socket, region: Region, size: int, sending: bool) -> None:
    if sending:
        connection.sendall(region.reading(0, size))
        receive_into(connection, memoryview(bytearray(_DONE)))
    else:
        with region.writing(0, size) as memory:
            receive_into(connection, memory)
        connection.sendall(_DONE)


def _read_process(pid: int, address: int, memory: memoryview) -> bool:
    """Copy from another process of this host, where the system allows that."""
    span = ctypes.c_size_t * 2
    here, there = span(ctypes.addressof(ctypes.c_char.from_buffer(memory)), len(memory)), span(address, len(memory))
    one = ctypes.c_ulong(1)
    return LIBC.process_vm_readv(pid, here, one, there, one, ctypes.c_ulong(0)) == len(memory)


class BufferServer(Actor):
    def __init__(self) -> None:
        self._mark = ctypes.create_string_buffer(os.urandom(16))

    @endpoint(instrument=False)
    def read(self, number: int, start: int, end: int) -> PickleBuffer:
        return PickleBuffer(registry.get(number).reading(start, end))

    @endpoint(instrument=False)
    def write(self, number: int, start: int, data: Any) -> None:
        with registry.get(number).writing(start, start + len(data)) as memory:
            memory[:] = data

    @endpoint(instrument=False)
    def stream(self, number: int, size: int, sending: bool, token: DialToken | None, seconds: float) -> Any:
        """Serve one connection: to the caller's listener, or else at one of ours, whose token is returned."""
        region = registry.get(number)
        if token:
            connect = partial(dial, token)
        else:
            try:
                listener = listen()
            except OSError:
                return None
            connect, token = partial(listener.accept, 2 * CONNECT_TIMEOUT), listener.dial_token

        def serve() -> None:
            with contextlib.suppress(OSError), connect() as connection:
                limit_silence(connection, seconds)
                _move(connection, region, size, sending)

        threading.Thread(target=serve, name="monarch-rdma", daemon=True).start()
        return token

    @endpoint(instrument=False)
    def locate(self, number: int) -> tuple[int, int, int, bytes] | None:
        """Return this process, where the region is, and where a mark is that no other process has."""
        address = registry.get(number).host_address()
        return (os.getpid(), address, ctypes.addressof(self._mark), self._mark.raw) if address else None

    @endpoint(instrument=False)
    def drop(self, number: int) -> None:
        registry.regions.pop(number, None)

    def __cleanup__(self, error: BaseException | None) -> None:
        registry.regions.clear()


class _Registry:
    """The regions that this process has exposed, and the actors that serve them."""

    def __init__(self) -> None:
        self.regions: dict[int, Region] = {}
        self._numbers = itertools.count()
        self._servers: dict[type, Any] = {}
        self.ends = TransferEnds()
        self._starting = threading.Lock()

    def server(self, kind: type[BufferServer]) -> Any:
        with self._starting:
            if kind not in self._servers or meshes.ended_actors(self._servers[kind]):
                self._servers[kind] = meshes.spawn_system_actor(this_proc(), "rdma", kind, outlives_caller=True)
            return self._servers[kind]

    def add(self, region: Region) -> int:
        """Return the number by which the servers know a region."""
        self.regions[number := next(self._numbers)] = region
        return number

    def get(self, number: int) -> Region:
        if number not in self.regions:
            raise LookupError("the buffer has been dropped")
        return self.regions[number]


registry = _Registry()


class TcpExposed:
    """This backend's `Exposed`."""

    backend = "tcp"
    _kind = BufferServer

    def __init__(self, region: Region) -> None:
        self._server, self._number = registry.server(self._kind), registry.add(region)
        self._host, self._may_be_dialled = process.host(), process.may_be_dialled()

    def drop(self) -> Future[None]:
        return self._server.drop.call_one(self._number)

    def transfer(self, local: Region, size: int, reading: bool, deadline: Deadline) -> None:
        if size >= _MIN_STREAMED:
            if reading and self._host == process.host() and self._read_directly(local, size, deadline):
                return None
            with contextlib.suppress(OSError), self._connect(size, reading, deadline) as connection:
                deadline.on_expiry(partial(connection.shutdown, socket.SHUT_RDWR))
                return _move(connection, local, size, sending=not reading)
        step = max(config.current["rdma_max_chunk_size_mb"], 1) << 20
        for start in range(0, size, step):
            end, left = min(start + step, size), deadline.left()
            if reading:
                data = self._server.read.call_one(self._number, start, end).get(left)
                with local.writing(start, end) as memory:
                    memory[:] = data
            else:
                self._server.write.call_one(self._number, start, PickleBuffer(local.reading(start, end))).get(left)

    def _read_directly(self, local: Region, size: int, deadline: Deadline) -> bool:
        """Only reads can go this way: a write might land in memory that has just been dropped."""
        place = self._server.locate.call_one(self._number).get(deadline.left())
        if place is None:
            return False
        pid, address, mark_address, mark = place
        seen = memoryview(bytearray(len(mark)))
        if not _read_process(pid, mark_address, seen) or seen != mark:  # In a container, the pid may be another's.
            return False
        with local.writing(0, size) as memory:
            for start in range(0, size, _DIRECT_CHUNK):
                deadline.left()
                if not _read_process(pid, address + start, memory[start : start + _DIRECT_CHUNK]):
                    return False
        return self._server.locate.call_one(self._number).get(deadline.left()) == place

    def _connect(self, size: int, reading: bool, deadline: Deadline) -> socket.socket:
        """Nothing may be able to reach a controller's host, so that end dials."""
        left = deadline.left()
        if self._may_be_dialled or self._host == process.host():
            token = self._server.stream.call_one(self._number, size, reading, None, left).get(left)
            if token is None:
                raise ConnectionError
            return dial(token)
        listener = listen()
        asked = self._server.stream.call_one(self._number, size, reading, listener.dial_token, left)
        futures.on_done(asked, lambda: listener.close() if futures.outcome(asked)[1] else None)
        return listener.accept(min(left, 2 * CONNECT_TIMEOUT))
