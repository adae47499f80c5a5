"""The files into which a process copies bulk data. Refilling one is several times faster than filling a new one.

A file that may have many readers is free when all have closed and unmapped it. A *segment* is a file for one reader on
this host, which keeps it mapped. Its descriptor travels once, and its header says when it is free.
"""

from __future__ import annotations

import fcntl
import mmap
import os
from collections.abc import Callable, Iterable

import msgspec

from monarch_hpc.runtime.sockets.memory import File, Mapping, write_all

HEADER = 64  # Bytes at the start of every file.
# A segment's header has the numbers of the latest messages that were sent and let go, and whether it was unmapped.
SENT, RELEASED, CLOSED = range(3)
IDLE_SECONDS = 2
_FILES = 4  # For each reader.
_SMALL_FILES = 128  # For all readers together, so that many calls can be on their way.
_CAPACITIES = (1 << 20, 8 << 20, 64 << 20)  # Address space only. Memory is taken as it is filled.
Later = Callable[[float, Callable[[], None]], None]


def capacity_for(size: int) -> int:
    return next((one for one in _CAPACITIES if size <= one), size + -size % _CAPACITIES[-1])


def header_of(file: File) -> memoryview:
    return Mapping(file, HEADER, mmap.MAP_SHARED).view().cast("q")


class FreeFile(msgspec.Struct):
    """A file that nobody reads, to be filled."""

    file: File
    window: memoryview  # The part that has memory already.
    segment: Segment | None = None
    number: int = 0  # Of this message in the segment.

    def fill(self, parts: Iterable[tuple[int, memoryview]]) -> None:
        """Copy each part to its offset."""
        window, warm = self.window, len(self.window)
        for start, part in parts:
            if (end := start + len(part)) <= warm:
                window[start:end] = part
            else:  # The kernel need not clear a page that `write` fills.
                inside = max(warm - start, 0)
                window[start:] = part[:inside]
                write_all(self.file.fd, part[inside:], start + inside)


class _Pooled:
    def __init__(self, size: int) -> None:
        self.capacity, self._file = capacity_for(size), File()
        self.peak = 0  # The largest message since the last `trim`.
        self._latest = self._length = 0
        self._mapping: Mapping | None = None
        self._window = memoryview(bytearray())

    def may_be_free(self) -> bool:
        return True

    def lease(self, size: int) -> FreeFile | None:
        """Open the file anew. The lock lasts while any process has that opening, as a descriptor or a mapping."""
        file = File(os.open(f"/proc/self/fd/{self._file.fd}", os.O_RDWR), size)
        try:
            fcntl.flock(file.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return None
        return FreeFile(file, self._window_for(size))

    def _window_for(self, size: int) -> memoryview:
        if size > len(self._window) < self._length:
            self._length = self._file.size()  # The last transfer may have been cut short.
            self._mapping = self._mapping or Mapping(self._file, self.capacity, mmap.MAP_SHARED)
            self._mapping.populate(len(self._window), end := min(size, self._length))
            self._window = self._mapping.view()[:end]
        self._latest, self.peak, self._length = size, max(size, self.peak), max(size, self._length)
        return self._window[:size]

    def trim(self) -> None:
        """Give back the memory that no recent message has needed. A reader may keep the rest for long."""
        size, self.peak = max(self.peak, self._latest), 0
        if size < self._length:
            self._window, self._length = self._window[:size], size
            os.ftruncate(self._file.fd, size)


class Segment(_Pooled):
    def __init__(self, size: int) -> None:
        super().__init__(size)
        os.ftruncate(self._file.fd, HEADER)
        self.id, self._header, self._number = os.urandom(12), header_of(self._file), 0

    def may_be_free(self) -> bool:
        return self._header[RELEASED] == self._number

    def lease(self, size: int) -> FreeFile | None:
        if not self.may_be_free():
            return None
        self._number, self._file.used = self._number + 1, size
        return FreeFile(self._file, self._window_for(size), self, self._number)

    def announce(self, number: int) -> bool:
        """Say whether the reader has this mapped, and if so, make it stay so until that message has come.

        A reader sets CLOSED, and looks at SENT only seconds later. So of the two, one sees what the other has written.
        """
        self._header[SENT] = number
        return number > 1 and not self._header[CLOSED]


class FilePool:
    """Any thread may use it. One that works on a file takes that out of its list meanwhile."""

    def __init__(self, later: Later) -> None:
        self._later, self._is_sweeping = later, False
        self._files: dict[str, list[_Pooled]] = {}  # By reader. Those for any readers are under "".

    def has_room(self, reader: str) -> bool:
        """Say whether a segment is worth it for a message that could do without: not for the first, or in a flood."""
        if (files := self._files.get(reader)) is None:
            self._list_of(reader)
            return False
        return self._may_add(files, 0) or any(one.may_be_free() for one in files)

    def _may_add(self, files: list[_Pooled], size: int) -> bool:
        if len(files) < _FILES:
            return True
        return size <= _CAPACITIES[0] and sum(map(len, list(self._files.values()))) < _SMALL_FILES

    def take(self, size: int, reader: str = "") -> FreeFile:
        """Return a file for `size` bytes. `reader` is the address of its only reader, if that is on this host."""
        reader = reader if size <= _CAPACITIES[-1] else ""
        files = self._files.get(reader) or self._list_of(reader)
        for pooled in files[::-1]:
            if pooled.capacity >= size and pooled.may_be_free() and _remove(files, pooled):
                try:
                    if lease := pooled.lease(size):
                        return lease
                finally:
                    files.append(pooled)
        pooled = Segment(size) if reader else _Pooled(size)
        lease = pooled.lease(size)
        assert lease
        rivals = [one for one in files if one.capacity > _CAPACITIES[0]] if size > _CAPACITIES[0] else files
        if not self._may_add(rivals, size):
            self._retire(files, min(rivals, key=lambda one: one.capacity))
        files.append(pooled)
        return lease

    def clear(self) -> None:
        for files in list(self._files.values()):
            for pooled in files.copy():
                self._retire(files, pooled)

    def _list_of(self, reader: str) -> list[_Pooled]:
        files = self._files.setdefault(reader, [])
        if not self._is_sweeping:
            self._later(IDLE_SECONDS, self._sweep)
            self._is_sweeping = True
        return files

    def _retire(self, files: list[_Pooled], pooled: _Pooled) -> None:
        if _remove(files, pooled):
            pooled.peak = 0
            pooled.trim()

    def _sweep(self) -> None:
        self._is_sweeping = False
        for reader, files in list(self._files.items()):
            for pooled in files.copy():
                if not pooled.peak:
                    self._retire(files, pooled)
                elif _remove(files, pooled):
                    pooled.trim()
                    files.append(pooled)
            if files:
                self._list_of(reader)
            else:
                del self._files[reader]


def _remove(files: list[_Pooled], pooled: _Pooled) -> bool:
    """Say whether this thread is the one that got it."""
    try:
        files.remove(pooled)
    except ValueError:
        return False
    return True
