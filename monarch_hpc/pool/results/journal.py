"""Records on disk, by key. Each run appends to a file of its own, so none takes a lock or writes behind a torn record.

A file begins with the line `monarch-results 1`. A record is a key of 16 bytes, the length of its value in 8, the CRC-32
of both key and value in 4, and then the value. Numbers are little-endian. An empty value withdraws the key's record.
"""

from __future__ import annotations

import contextlib
import os
import struct
import threading
import time
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from monarch_hpc.errors import UsageError

_MAGIC, _VERSION = b"monarch-results ", 1
_HEAD = struct.Struct("<16sQI")
_SYNC_SECONDS = 1


def _check_private(path: Path, found: os.stat_result) -> None:
    """Results are pickles, so whoever can write one can run code as this user."""
    if found.st_uid != os.getuid():
        raise UsageError(f"{path} belongs to another user, who could put code in its results. Name a folder of yours.")
    if found.st_mode & 0o022:
        raise UsageError(f"Others can write to {path}, and so could put code in its results. Run `chmod go-w` on it.")


class ResultLog:
    """For one thread. What `append` has written outlives this process, and a second later the machine's crash too."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._fd = folder, -1
        self._places: dict[bytes, tuple[Path, int]] = {}
        self._reading: tuple[Path, BinaryIO] | None = None
        self._is_dirty, self._closing, self.error = False, threading.Event(), ""
        self._syncer = threading.Thread(target=self._sync_often, name="monarch-results", daemon=True)
        try:
            folder.mkdir(mode=0o755, parents=True, exist_ok=True)
            _check_private(folder, folder.stat())
            if not os.access(folder, os.W_OK):
                raise UsageError(f"Cannot write to {folder}. Name another folder for the results.")
            for path in sorted(folder.glob("results-*.log")):
                self._scan(path)
        except OSError as error:
            raise UsageError(f"Cannot keep results in {error.filename or folder}: {error.strerror}.") from None

    def _open(self, path: Path) -> BinaryIO:
        if not self._reading or self._reading[0] != path:
            self._stop_reading()
            self._reading = path, (file := path.open("rb"))
            _check_private(path, os.fstat(file.fileno()))
        return self._reading[1]

    def _stop_reading(self) -> None:
        if self._reading:
            self._reading[1].close()
            self._reading = None

    def _scan(self, path: Path) -> None:
        file = self._open(path)
        first, size = file.readline(64), os.fstat(file.fileno()).st_size
        if first.startswith(_MAGIC) and first.endswith(b"\n") and first != b"%s%d\n" % (_MAGIC, _VERSION):
            raise UsageError(f"A later version of monarch-hpc has written {path}. Upgrade, or name another folder.")
        place = len(first) if first.startswith(_MAGIC) else size
        while place + _HEAD.size <= size:
            key, length, _ = _HEAD.unpack(file.read(_HEAD.size))
            if place + _HEAD.size + length > size:
                break
            self._places[key] = path, place
            place = file.seek(length, os.SEEK_CUR)

    def __contains__(self, key: bytes) -> bool:
        return key in self._places

    def take(self, key: bytes) -> bytes:
        """Return what an earlier run has kept; nothing if it has not, or the record is damaged."""
        if key not in self._places:
            return b""
        path, place = self._places.pop(key)
        (file := self._open(path)).seek(place)
        _, length, checksum = _HEAD.unpack(file.read(_HEAD.size))
        value = file.read(length)
        return value if zlib.crc32(value, zlib.crc32(key)) == checksum else b""

    def append(self, records: Iterable[tuple[bytes, bytes]]) -> None:
        """If the disk refuses, `error` says why."""
        parts = []
        for key, value in records:
            parts += [_HEAD.pack(key, len(value), zlib.crc32(value, zlib.crc32(key))), value]
        try:
            if self._fd < 0:
                self._create()
            data = memoryview(b"".join(parts))
            while data:
                data = data[os.write(self._fd, data) :]
            self._is_dirty = True
        except OSError as error:
            self.error = error.strerror or str(error)

    def _create(self) -> None:
        """Names sort in the order of the runs, whatever the clocks of their machines say."""
        numbers = [path.name.split("-")[1] for path in self._folder.glob("results-*-*.log")]
        number = max((int(text) for text in numbers if text.isdecimal()), default=0) + 1
        path = self._folder / f"results-{number:06}-{time.strftime('%Y%m%d')}-{os.urandom(4).hex()}.log"
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)
        os.write(self._fd, b"%s%d\n" % (_MAGIC, _VERSION))
        with contextlib.suppress(RuntimeError):  # Python is exiting, and `close` is near.
            self._syncer.start()

    def _sync(self) -> None:
        if self._is_dirty:
            self._is_dirty = False
            try:
                os.fsync(self._fd)
            except OSError as error:  # NFS reports a full disk only now.
                self.error = error.strerror or str(error)

    def _sync_often(self) -> None:
        while not self._closing.wait(_SYNC_SECONDS):
            self._sync()

    def close(self) -> None:
        self._stop_reading()
        self._closing.set()
        if self._syncer.is_alive():
            self._syncer.join()
        if self._fd >= 0:
            self._sync()
            with contextlib.suppress(OSError):
                os.close(self._fd)
