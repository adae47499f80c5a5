"""The server's side of the protocol of torch's `TCPStore`.

Every `init_process_group` uses the same keys. So that a second one does not read the first one's addresses, those keys
belong to a round. A process that joins again starts a new round, and so does any that joins after a member has left.
"""

from __future__ import annotations

import struct
import sys
from asyncio import StreamReader, StreamWriter
from collections import defaultdict, deque
from dataclasses import dataclass, field

_JOINED = b"init/"  # A client that is given a world size adds to this first. Its clones do not.
_OF_THE_GROUP = b"/default_pg/"
_YES, _NO = b"\0", b"\1"
_NUMBER = struct.Struct("=q")


def _sized(data: bytes) -> bytes:
    return _NUMBER.pack(len(data)) + data


@dataclass
class _GroupRound:
    number: int
    members: set[str] = field(default_factory=set)
    is_over: bool = False


class StoreServer:
    def __init__(self) -> None:
        self.values: dict[bytes, bytes] = {}
        self.queues: dict[bytes, deque[bytes]] = defaultdict(deque)
        self.waiting: dict[bytes, dict[_Client, None]] = defaultdict(dict)
        self.round = _GroupRound(0)
        self.rounds: dict[str, _GroupRound] = {}  # The last that each process has joined.

    async def serve(self, first: bytes, reader: StreamReader, writer: StreamWriter, process: str) -> None:
        client, query = _Client(self, reader, writer, process), first[0]
        try:
            while query < len(_QUERIES):
                if answer := await _QUERIES[query](client):
                    writer.write(answer)
                query = (await reader.readexactly(1))[0]
            print(f"monarch: the rendezvous store does not know query {query}. Upgrade monarch-hpc.", file=sys.stderr)
        finally:
            client.leave()

    def put(self, key: bytes, value: bytes) -> None:
        self.values[key] = value
        self.wake(key)

    def wake(self, key: bytes, most: int | None = None) -> None:
        for client in list(self.waiting.get(key, ()))[:most]:
            client.found(key)

    def has(self, key: bytes) -> bool:
        return key in self.values or bool(self.queues.get(key))

    def add(self, key: bytes, amount: int) -> int:
        self.values[key] = b"%d" % (total := int(self.values.get(key, 0)) + amount)
        return total


class _Client:
    """One connection. A query's method reads its arguments, and returns the answer if one is due."""

    def __init__(self, store: StoreServer, reader: StreamReader, writer: StreamWriter, process: str) -> None:
        self._store, self._read, self._writer, self._process = store, reader.readexactly, writer, process
        self._round = store.rounds.get(process, store.round)
        self._has_joined = self._is_member = False
        self._awaited: set[bytes] = set()

    def _join(self) -> None:
        store = self._store
        if store.round.is_over or self._process in store.round.members:
            store.round = _GroupRound(store.round.number + 1)
        self._round = store.rounds[self._process] = store.round
        self._has_joined = True

    def leave(self) -> None:
        self._round.is_over |= self._is_member
        self._stop_waiting()

    def _wait_for(self, keys: set[bytes]) -> None:
        self._awaited = keys
        for key in keys:
            self._store.waiting[key][self] = None

    def _stop_waiting(self) -> None:
        while self._awaited:
            del self._store.waiting[self._awaited.pop()][self]

    def found(self, key: bytes) -> None:
        del self._store.waiting[key][self]
        self._awaited.remove(key)
        if not self._awaited:
            self._writer.write(_YES)

    async def _number(self) -> int:
        return _NUMBER.unpack(await self._read(_NUMBER.size))[0]

    async def _bytes(self) -> bytes:
        return await self._read(await self._number())

    async def _key(self) -> bytes:
        key = await self._bytes()
        if not key.startswith(_OF_THE_GROUP):
            return key
        if self._has_joined:
            self._is_member = True
            self._round.members.add(self._process)
        return b"%d%s" % (self._round.number, key)

    async def _keys(self) -> list[bytes]:
        return [await self._key() for _ in range(await self._number())]

    async def validate(self) -> None:
        await self._read(4)

    async def ping(self) -> bytes:
        return await self._read(4)

    async def set_one(self) -> None:
        self._store.put(await self._key(), await self._bytes())

    async def set_many(self) -> None:
        for _ in range(await self._number()):
            await self.set_one()

    async def compare_set(self) -> bytes:
        key, expected, value = await self._key(), await self._bytes(), await self._bytes()
        if self._store.values.get(key, b"") == expected:
            self._store.put(key, value)
        return _sized(self._store.values.get(key, expected))

    async def append(self) -> None:
        key, more = await self._key(), await self._bytes()
        self._store.put(key, self._store.values.get(key, b"") + more)

    async def add(self) -> bytes:
        key, amount = await self._key(), await self._number()
        if key == _JOINED:
            self._join()
        total = self._store.add(key, amount)
        self._store.wake(key)
        return _NUMBER.pack(total)

    async def get_one(self) -> bytes:
        return _sized(self._store.values.get(await self._key(), b""))

    async def get_many(self) -> bytes:
        return b"".join([await self.get_one() for _ in range(await self._number())])

    async def delete(self) -> bytes:
        return _NUMBER.pack(self._store.values.pop(await self._key(), None) is not None)

    async def count(self) -> bytes:
        return _NUMBER.pack(len(self._store.values))

    async def list_keys(self) -> bytes:
        keys = [key.removeprefix(b"%d" % self._round.number) for key in self._store.values]
        return _NUMBER.pack(len(keys)) + b"".join(map(_sized, keys))

    async def check(self) -> bytes:
        return _YES if all(map(self._store.has, await self._keys())) else _NO

    async def wait(self) -> bytes | None:
        self._wait_for({key for key in await self._keys() if not self._store.has(key)})
        return None if self._awaited else _YES

    async def cancel_wait(self) -> bytes:
        self._stop_waiting()
        return _NO

    async def barrier(self) -> None:
        key, size = await self._key(), await self._number()
        self._wait_for({key})
        if self._store.add(key, 1) >= size:
            self._store.wake(key)

    async def push(self) -> None:
        key, value = await self._key(), await self._bytes()
        self._store.queues[key].append(value)
        self._store.wake(key, 1)

    async def pop(self) -> bytes:
        queue = self._store.queues[await self._key()]
        return _NUMBER.pack(len(queue)) + (_sized(queue.popleft()) if queue else b"")

    async def queue_length(self) -> bytes:
        return _NUMBER.pack(len(self._store.queues[await self._key()]))


# In the order of `QueryType`, in torch's TCPStoreBackend.hpp.
_QUERIES = (
    _Client.validate,
    _Client.set_one,
    _Client.compare_set,
    _Client.get_one,
    _Client.add,
    _Client.check,
    _Client.wait,
    _Client.count,
    _Client.delete,
    _Client.append,
    _Client.get_many,
    _Client.set_many,
    _Client.cancel_wait,
    _Client.ping,
    _Client.push,
    _Client.pop,
    _Client.queue_length,
    _Client.list_keys,
    _Client.barrier,
)
