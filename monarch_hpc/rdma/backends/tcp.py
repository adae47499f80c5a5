"""Remote memory without RDMA hardware.

A keeper, an actor of ours in the owner's proc, serves the memory while the owning actor does whatever it does. Large
transfers go from the memory straight into a plain connection, or on one host straight into the reader's memory. Small
ones, and those that a firewall stops, go as calls.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
import socket
import threading
import time
from collections.abc import Callable
from functools import partial
from pickle import PickleBuffer
from typing import Any

from monarch_hpc import config
from monarch_hpc.actor import Actor, Future, endpoint, this_proc
from monarch_hpc.actor.calls.actor_mesh import spawn_actors
from monarch_hpc.rdma.memory import Region
from monarch_hpc.runtime.base.system import libc
from monarch_hpc.runtime.calls.messenger import NODE
from monarch_hpc.runtime.execution import context
from monarch_hpc.runtime.protocol import wire
from monarch_hpc.runtime.sockets import streams

_STREAMED, _PEEKED = 1 << 20, 64 << 20
_DONE = b"!"

_regions: dict[int, Region] = {}
_numbers = itertools.count()
_keepers: list[Any] = []
_starting = threading.Lock()


def _move(connection: socket.socket, region: Region, size: int, sending: bool) -> None:
    if sending:
        connection.sendall(region.reading(0, size))
        streams.receive_into(connection, memoryview(bytearray(_DONE)))
    else:
        with region.writing(0, size) as memory:
            streams.receive_into(connection, memory)
        connection.sendall(_DONE)


def _region(number: int) -> Region:
    if number not in _regions:
        raise LookupError("the buffer has been dropped")
    return _regions[number]


def _peek(pid: int, address: int, memory: memoryview) -> bool:
    """Copy from another process of this host, where the system allows that."""
    span = ctypes.c_size_t * 2
    here, there = span(ctypes.addressof(ctypes.c_char.from_buffer(memory)), len(memory)), span(address, len(memory))
    one = ctypes.c_ulong(1)
    return libc.process_vm_readv(pid, here, one, there, one, ctypes.c_ulong(0)) == len(memory)


class _Keeper(Actor):
    def __init__(self) -> None:
        self._mark = ctypes.create_string_buffer(os.urandom(16))

    @endpoint(instrument=False)
    def read(self, number: int, start: int, end: int) -> PickleBuffer:
        return PickleBuffer(_region(number).reading(start, end))

    @endpoint(instrument=False)
    def write(self, number: int, start: int, data: Any) -> None:
        with _region(number).writing(start, start + len(data)) as memory:
            memory[:] = data

    @endpoint(instrument=False)
    def stream(self, number: int, size: int, sending: bool, ticket: wire.DialToken | None, seconds: float) -> Any:
        """Serve one connection: to the caller's listener, or else at one of ours, whose ticket is returned."""
        region = _region(number)
        if ticket:
            connect = partial(streams.dial, ticket)
        else:
            try:
                listener = streams.OneShotListener(NODE.host)
            except OSError:
                return None
            connect, ticket = partial(listener.accept, 2 * streams.CONNECT_TIMEOUT), listener.dial_token

        def serve() -> None:
            with contextlib.suppress(OSError), connect() as connection:
                streams.limit_silence(connection, seconds)
                _move(connection, region, size, sending)

        threading.Thread(target=serve, name="monarch-rdma", daemon=True).start()
        return ticket

    @endpoint(instrument=False)
    def locate(self, number: int) -> tuple[int, int, int, bytes] | None:
        """Return this process, where the region is, and where a mark is that no other process has."""
        address = _region(number).host_address()
        return (os.getpid(), address, ctypes.addressof(self._mark), self._mark.raw) if address else None

    @endpoint(instrument=False)
    def drop(self, number: int) -> None:
        _regions.pop(number, None)

    def __cleanup__(self, error: BaseException | None) -> None:
        _regions.clear()


class Deadline:
    """The time that a batch of transfers has, and the way to break them off when it is up."""

    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds
        self._breakers: list[Callable[[], None]] = []

    def left(self) -> float:
        if (left := self._end - time.monotonic()) <= 0:
            raise TimeoutError
        return left

    def guard(self, connection: socket.socket) -> None:
        self._breakers.append(partial(connection.shutdown, socket.SHUT_RDWR))
        self.left()

    def expire(self) -> None:
        self._end = 0
        for breaker in self._breakers:
            with contextlib.suppress(OSError):
                breaker()


class Exposed:
    """A region that other procs can reach. This is all that a backend has to offer, and it pickles."""

    backend = "tcp"

    def __init__(self, region: Region) -> None:
        with _starting:
            if not _keepers or _keepers[0]._remote.ended:
                here = this_proc()
                _keepers[:] = [spawn_actors(context.process(), here._group, here._shape, "rdma", _Keeper, (), {}, True)]
        self._keeper, self._number, self._host = _keepers[0], next(_numbers), NODE.host
        self._may_be_dialled = NODE.may_be_dialled(NODE.address)
        _regions[self._number] = region

    def drop(self) -> Future[None]:
        return self._keeper.drop.call_one(self._number)

    def transfer(self, local: Region, size: int, reading: bool, deadline: Deadline) -> None:
        """Copy the first `size` bytes into `local`, or out of it. This blocks."""
        if size >= _STREAMED:
            if reading and self._host == NODE.host and self._read_directly(local, size, deadline):
                return None
            with contextlib.suppress(OSError), self._connect(size, reading, deadline) as connection:
                deadline.guard(connection)
                return _move(connection, local, size, sending=not reading)
        step = max(config.current["rdma_max_chunk_size_mb"], 1) << 20
        for start in range(0, size, step):
            end, left = min(start + step, size), deadline.left()
            if reading:
                data = self._keeper.read.call_one(self._number, start, end).get(left)
                with local.writing(start, end) as memory:
                    memory[:] = data
            else:
                self._keeper.write.call_one(self._number, start, PickleBuffer(local.reading(start, end))).get(left)

    def _read_directly(self, local: Region, size: int, deadline: Deadline) -> bool:
        """Only reads can go this way: a write might land in memory that has just been dropped."""
        place = self._keeper.locate.call_one(self._number).get(deadline.left())
        if place is None:
            return False
        pid, address, mark_address, mark = place
        seen = memoryview(bytearray(len(mark)))
        if not _peek(pid, mark_address, seen) or seen != mark:  # In a container, the pid may be another's.
            return False
        with local.writing(0, size) as memory:
            for start in range(0, size, _PEEKED):
                deadline.left()
                if not _peek(pid, address + start, memory[start : start + _PEEKED]):
                    return False
        return self._keeper.locate.call_one(self._number).get(deadline.left()) == place

    def _connect(self, size: int, reading: bool, deadline: Deadline) -> socket.socket:
        """Nothing may be able to reach a controller's host, so that end dials."""
        left = deadline.left()
        if self._may_be_dialled or self._host == NODE.host:
            ticket = self._keeper.stream.call_one(self._number, size, reading, None, left).get(left)
            if ticket is None:
                raise ConnectionError
            return streams.dial(ticket)
        listener = streams.OneShotListener(NODE.host)
        asked = self._keeper.stream.call_one(self._number, size, reading, listener.dial_token, left)
        asked._when_done(lambda: listener.close() if asked._outcome()[1] else None)
        return listener.accept(min(left, 2 * streams.CONNECT_TIMEOUT))
