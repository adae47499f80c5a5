"""Bulk data as its receiver sees it: mapped copy-on-write, and let go once nothing refers to it."""

from __future__ import annotations

import math
import mmap
import os
from collections.abc import Iterator
from typing import Any

from monarch_hpc.runtime.protocol import wire
from monarch_hpc.runtime.sockets import bulk
from monarch_hpc.runtime.sockets.file_pool import CLOSED, IDLE_SECONDS, RELEASED, SENT, Later, header_of
from monarch_hpc.runtime.sockets.memory import MAPPED_BYTES, File, Mapping, memory_at


class _MappedSegment(Mapping):
    def __init__(self, file: File, capacity: int) -> None:
        super().__init__(file, capacity, mmap.MAP_PRIVATE)
        self.header = header_of(file)
        self.header[CLOSED] = 0
        self.seen = self.seen_before = 0  # The number of the latest message, now and at the last sweep.


class ReceivedBody:
    """A message body whose buffers are in a mapped file."""

    __slots__ = ("_forks", "_manifest", "_mapping", "_opened", "_receiver")

    def __init__(self, receiver: BulkReceiver, manifest: wire.Manifest, mapping: Mapping | OSError) -> None:
        self._opened = 0  # The bytes that `open` has given out.
        self._receiver, self._forks, self._manifest, self._mapping = receiver, receiver.forks, manifest, mapping

    def open(self) -> tuple[bytes | memoryview, Iterator[memoryview | bytearray]]:
        """Return the pickle, and its buffers."""
        manifest = self._manifest
        if isinstance(self._mapping, OSError):
            raise self._mapping
        offsets, self._opened = bulk.layout(manifest.sizes)
        memory = memory_at(self._mapping.address, self._opened, self)
        buffers: list[Any] = []
        lent, smallest = memory.toreadonly(), math.inf if self._mapping.was_written else MAPPED_BYTES
        for start, size, is_copied in zip(offsets, manifest.sizes, manifest.is_copied, strict=True):
            if size >= smallest:
                buffers.append(memory[start : start + size])
            else:
                buffers.append(lent[start : start + size] if is_copied else bytearray(memory[start : start + size]))
        return manifest.pickle or buffers.pop(), iter(buffers)

    def __len__(self) -> int:
        return len(self._manifest.pickle) + sum(self._manifest.sizes)

    def __del__(self) -> None:
        """Let the sender refill a segment. A frame may be decoded twice, but only one of its bodies is opened."""
        if not self._opened or type(segment := self._mapping) is not _MappedSegment:
            return
        if self._forks != self._receiver.forks:  # A forked child may read this for any time.
            return
        if self._opened < MAPPED_BYTES or segment.revert(self._opened):
            segment.header[RELEASED] = self._manifest.number


class BulkReceiver:
    """Decodes a process's frames, and keeps the segments that others fill for it mapped. For one thread at a time."""

    def __init__(self, later: Later) -> None:
        self._later, self.forks = later, 0
        self._segments: dict[bytes, _MappedSegment] = {}
        self.decode = wire.decoder(lambda _, data: self._body(wire.decode_as(data, type=wire.Manifest)))
        os.register_at_fork(before=self._count_fork, after_in_parent=self._count_fork, after_in_child=self._count_fork)

    def _count_fork(self) -> None:
        self.forks += 1

    def _body(self, manifest: wire.Manifest) -> ReceivedBody:
        segment = self._segments[manifest.segment]
        segment.seen = max(segment.seen, manifest.number)
        return ReceivedBody(self, manifest, segment)

    def attach(self, frame: bytes, file: File) -> Any:
        """Decode a frame that has come with its file."""
        return bulk.attach(frame, lambda manifest: self._map(manifest, file))

    def _map(self, manifest: wire.Manifest, file: File) -> ReceivedBody:
        try:
            if not manifest.segment:
                return ReceivedBody(self, manifest, Mapping(file, file.used, mmap.MAP_PRIVATE))
            segment = _MappedSegment(file, manifest.capacity)
        except OSError as error:
            return ReceivedBody(self, manifest, error.with_traceback(None))
        if not self._segments:
            self._later(IDLE_SECONDS, self._sweep)
        self._segments[manifest.segment] = segment
        return self._body(manifest)

    def _sweep(self) -> None:
        """Close the segments that have been idle, and drop those that were closed, unless a message is on its way."""
        for id, segment in list(self._segments.items()):
            if segment.header[SENT] == segment.seen == segment.seen_before:
                if segment.header[CLOSED]:
                    del self._segments[id]
                segment.header[CLOSED] = 1
            segment.seen_before = segment.seen
        if self._segments:
            self._later(IDLE_SECONDS, self._sweep)
