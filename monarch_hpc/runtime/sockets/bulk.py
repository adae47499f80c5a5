"""Large buffers, which travel beside their message in shared memory.

The sender copies them once into an anonymous file. Its descriptor goes with the message through the daemon, and each
receiver maps the file copy-on-write. The file has no name, so it vanishes with its last holder, however that ends.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import mmap
import os
import socket
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from pickle import PickleBuffer
from typing import Any

import msgspec

from monarch_hpc.runtime.base import files
from monarch_hpc.runtime.base.system import LIBC, memory_file
from monarch_hpc.runtime.protocol import wire

MAPPED_BYTES = 4 << 20  # A smaller buffer is copied out, so that keeping it does not keep the whole file.
_ALIGNMENT = 64
_RIGHTS = socket.CMSG_SPACE(2 * ctypes.sizeof(ctypes.c_int))
_POOL_FILES, _POOL_SECONDS = 4, 2

_MMAP_ARGUMENTS = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
_MMAP = ctypes.CFUNCTYPE(ctypes.c_ssize_t, *_MMAP_ARGUMENTS, use_errno=True)(("mmap", LIBC))


def memory_at(address: int, size: int, owner: object) -> memoryview:
    """Return a view of raw memory, which keeps `owner` alive."""
    array = (ctypes.c_ubyte * size).from_address(address)
    array.owner = owner  # type: ignore[attr-defined]
    return memoryview(array).cast("B")


def write_all(fd: int, data: memoryview, offset: int) -> None:
    while data:
        done = os.pwrite(fd, data, offset)
        data, offset = data[done:], offset + done


class File:
    """An anonymous file, open as long as this lives."""

    def __init__(self, fd: int | None = None) -> None:
        self.fd = memory_file("monarch-bulk") if fd is None else fd
        self.window: memoryview | None = None  # Its memory, if that is already there to be filled.
        weakref.finalize(self, os.close, self.fd).atexit = False

    def size(self) -> int:
        return os.fstat(self.fd).st_size


class _Pooled:
    def __init__(self, size: int) -> None:
        self.size, self.leases, self._file = size, 0, File()
        self._window: memoryview | None = None

    def lease(self) -> File:
        """Open the file anew. The lock lasts while any process has that opening, as a descriptor or a mapping."""
        lease = File(os.open(f"/proc/self/fd/{self._file.fd}", os.O_RDWR))
        fcntl.flock(lease.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if self._window is None and self._file.size() == self.size:
            self._window = memoryview(mmap.mmap(self._file.fd, self.size, mmap.MAP_SHARED | mmap.MAP_POPULATE))
        lease.window = self._window
        self.leases += 1
        return lease


class FilePool:
    """The latest files, kept for a moment. Refilling one that all have let go is much faster than a new one."""

    def __init__(self, later: Callable[[float, Callable[[], None]], None]) -> None:
        self._later = later
        self._recent: deque[_Pooled] = deque(maxlen=_POOL_FILES)

    def take(self, size: int) -> File:
        """Return a file that nobody reads, to be filled with `size` bytes."""
        for pooled in self._recent.copy():
            if pooled.size == size:
                with contextlib.suppress(OSError):
                    return self._lease(pooled)
        lease = self._lease(pooled := _Pooled(size))
        self._recent.append(pooled)
        return lease

    def _lease(self, pooled: _Pooled) -> File:
        lease = pooled.lease()
        self._later(_POOL_SECONDS, partial(self._expire, weakref.ref(pooled), pooled.leases))
        return lease

    def _expire(self, reference: weakref.ref[_Pooled], leases: int) -> None:
        if (pooled := reference()) and pooled.leases == leases:
            with contextlib.suppress(ValueError):
                self._recent.remove(pooled)


class _MappedFile:
    def __init__(self, file: File) -> None:
        self.size = file.size()
        self.address = _MMAP(None, self.size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE, file.fd, 0)
        self.errno = ctypes.get_errno()
        if self.address != -1:
            region = ctypes.c_void_p(self.address), ctypes.c_size_t(self.size)
            weakref.finalize(self, LIBC.munmap, *region).atexit = False


class SharedBody:
    """A message body whose buffers are in a file: one that is open to pass on, or one that is mapped to read."""

    def __init__(self, manifest: wire.Manifest, file: File, to_read: bool = False) -> None:
        self.manifest = manifest
        self._holder = _MappedFile(file) if to_read else file

    @staticmethod
    def pack(pickle: bytes, buffers: list[PickleBuffer], pool: FilePool) -> SharedBody:
        manifest = wire.Manifest(pickle, [buffer.raw().nbytes for buffer in buffers])
        offsets = list(_offsets(manifest))
        file = pool.take(offsets[-1] + manifest.sizes[-1])
        for buffer, offset, size in zip(buffers, offsets, manifest.sizes, strict=True):
            if file.window:
                file.window[offset : offset + size] = buffer.raw()
            else:
                write_all(file.fd, buffer.raw(), offset)
        file.window = None
        return SharedBody(manifest, file)

    @property
    def file(self) -> File:
        assert isinstance(self._holder, File)
        return self._holder

    def buffers(self) -> Iterator[memoryview | bytearray]:
        mapping = self._holder
        assert isinstance(mapping, _MappedFile)
        if mapping.address == -1:
            why = os.strerror(mapping.errno)
            raise OSError(mapping.errno, f"Cannot map a message of {mapping.size:,} bytes: {why}")
        memory = memory_at(mapping.address, mapping.size, mapping)
        for size, offset in zip(self.manifest.sizes, _offsets(self.manifest), strict=True):
            buffer = memory[offset : offset + size]
            yield buffer if size >= MAPPED_BYTES else bytearray(buffer)

    def __len__(self) -> int:
        return len(self.manifest.pickle) + sum(self.manifest.sizes)


def _offsets(manifest: wire.Manifest) -> Iterator[int]:
    offset = 0
    for size in manifest.sizes:
        yield offset
        offset += size + -size % _ALIGNMENT


def detach(message: wire.Message) -> tuple[bytes, File]:
    """Return the frame of a message whose body is a `SharedBody`, and the file of that."""
    return msgspec.msgpack.encode(message, enc_hook=lambda body: body.manifest), _innermost(message).body.file


def attach(frame: bytes, file: File, to_read: bool) -> Any:
    """Undo `detach`."""
    message = wire.decode(frame)
    inner = _innermost(message)
    inner.body = SharedBody(wire.Manifest(*inner.body), file, to_read)
    return message


def _innermost(message: Any) -> Any:
    return getattr(message, "message", message)


def send(sender: socket.socket, fd_socket: str | None, address: str, frame: bytes, file: File) -> None:
    """Hand a frame and its file to the process that reads the datagram socket `fd_socket`."""
    envelope = File()  # A frame may be longer than a datagram.
    write_all(envelope.fd, memoryview(frame), 0)
    rights = b"".join(map(bytes, map(ctypes.c_int, (envelope.fd, file.fd))))
    sender.sendmsg([address.encode()], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)], 0, fd_socket)


def receive(fd_socket: socket.socket) -> tuple[str, bytes, File] | None:
    """Return the address, frame and file that `send` has sent, if any. Afterwards, call `files.fill_reserve`."""
    for _ in range(2):
        try:  # The kernel drops the descriptors for which this process has no room, so look before taking.
            address, rights, _, _ = fd_socket.recvmsg(1 << 14, _RIGHTS, socket.MSG_PEEK | socket.MSG_CMSG_CLOEXEC)
        except BlockingIOError:
            return None
        found = [File(fd) for _, _, data in rights for fd in memoryview(data).cast("i")]
        if len(found) == 2:
            fd_socket.recv(1)
            with open(found[0].fd, "rb", closefd=False) as envelope:
                return address.decode(), envelope.read(), found[1]
        del found
        files.draw_on_reserve()
    return None
