"""Anonymous files, and views of raw memory."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import sys
import weakref

from monarch_hpc.runtime.base.system import LIBC, memory_file

MAPPED_BYTES = 4 << 20  # A receiver copies a smaller buffer out, so that keeping it does not keep the whole file.
_MMAP_ARGUMENTS = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
_MMAP = ctypes.CFUNCTYPE(ctypes.c_ssize_t, *_MMAP_ARGUMENTS, use_errno=True)(("mmap", LIBC))
_POPULATE_READ = 22  # Before Linux 5.14 it fails, and pages are mapped as they are touched.
# The last bytes of those entries of /proc/self/pagemap whose page is the file's own, or is not mapped.
_UNCHANGED = bytes(byte for byte in range(256) if byte & 0x20 or not byte & 0xC0)


class _Memory(ctypes.c_ubyte * sys.maxsize):  # type: ignore[misc]
    """All that follows an address. A type for each size would take long to make."""

    __slots__ = ("owner",)


def memory_at(address: int, size: int, owner: object) -> memoryview:
    """Return a view of raw memory, which keeps `owner` alive."""
    array = _Memory.from_address(address)
    array.owner = owner
    return memoryview(array).cast("B")[:size]


EVERYTHING = memory_at(0, sys.maxsize, None)  # A slice of this is the quickest view, and keeps nothing alive.


def write_all(fd: int, data: memoryview, offset: int) -> None:
    while data:
        done = os.pwrite(fd, data, offset)
        data, offset = data[done:], offset + done


class File:
    """An anonymous file, open as long as this lives. Its first `used` bytes count."""

    def __init__(self, fd: int | None = None, used: int = 0) -> None:
        self.fd, self.used = memory_file("monarch-bulk") if fd is None else fd, used
        weakref.finalize(self, os.close, self.fd).atexit = False

    def size(self) -> int:
        return os.fstat(self.fd).st_size


class Mapping:
    """The start of a file in memory, as long as this or a view of it lives. It may reach past the file's end."""

    was_written = False  # Copying on write is several times slower than a plain copy.

    def __init__(self, file: File, size: int, flags: int) -> None:
        self.address, self.size = _MMAP(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, file.fd, 0), size
        if self.address == -1:
            number = ctypes.get_errno()
            raise OSError(number, f"Cannot map a message of {file.used:,} bytes: {os.strerror(number)}")
        weakref.finalize(self, LIBC.munmap, ctypes.c_void_p(self.address), ctypes.c_size_t(size)).atexit = False

    def view(self) -> memoryview:
        return memory_at(self.address, self.size, self)

    def populate(self, start: int, end: int) -> None:
        """Map pages in one call, which is much faster than a fault for each."""
        self._advise(start - start % mmap.PAGESIZE, end, _POPULATE_READ)

    def revert(self, end: int) -> bool:
        """Have a private mapping show its file again, whatever was written to it. Say whether that worked."""
        with contextlib.suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as pages:
            count = -(-end // mmap.PAGESIZE)
            entries = os.pread(pages.fileno(), 8 * count, 8 * (self.address // mmap.PAGESIZE))
            if len(entries) == 8 * count and not entries[7::8].translate(None, _UNCHANGED):
                return True
        self.was_written = True
        return self._advise(0, end, mmap.MADV_DONTNEED)

    def _advise(self, start: int, end: int, advice: int) -> bool:
        return not LIBC.madvise(ctypes.c_void_p(self.address + start), ctypes.c_size_t(end - start), advice)
