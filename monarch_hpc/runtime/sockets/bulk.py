"""Large buffers, which travel beside their message in shared memory.

The sender copies them once into an anonymous file. Its descriptor goes with the message through the daemon, unless the
receiver has the file mapped already. The file has no name, so it vanishes with its last holder, however that ends.
"""

from __future__ import annotations

import ctypes
import socket
import struct
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from monarch_hpc.runtime.base import files
from monarch_hpc.runtime.protocol import wire
from monarch_hpc.runtime.sockets.file_pool import HEADER, FilePool, Segment
from monarch_hpc.runtime.sockets.memory import EVERYTHING, File, write_all

_ALIGNMENT = 64
_RIGHTS = socket.CMSG_SPACE(2 * ctypes.sizeof(ctypes.c_int))
_SIZE = struct.Struct("q")
_view: Callable[[Any], memoryview] = memoryview


class SharedBody:
    """A message body whose buffers are in a file that is open to pass on."""

    __slots__ = ("_segment", "file", "manifest")

    def __init__(self, manifest: wire.Manifest, file: File, segment: Segment | None = None) -> None:
        self.manifest, self.file, self._segment = manifest, file, segment

    @staticmethod
    def pack(pickle: list[Any], buffers: list[memoryview], pool: FilePool, reader: str | None) -> SharedBody:
        """Copy a pickle, in pieces, and its buffers.

        Args:
            reader: The address of the only reader, or "" for several, if they are on this host. Otherwise None, and
                then the pickle stays in the frame, since a file crosses the network in the clear.
        """
        manifest = wire.Manifest(
            b"", list(map(len, buffers)), [getattr(one.obj, "obj", 0) is EVERYTHING.obj for one in buffers]
        )
        if reader is None or (len(pickle) == 1 and len(pickle[0]) <= 4096):
            manifest.pickle, pickle = b"".join(pickle), []
        else:
            manifest.sizes.append(sum(map(len, pickle)))
            manifest.is_copied.append(True)
        offsets, size = layout(manifest.sizes)
        for piece in pickle:
            offsets.append(offsets[-1] + len(piece))
        lease = pool.take(size, reader or "")
        lease.fill(zip(offsets, buffers + list(map(_view, pickle)), strict=False))
        if segment := lease.segment:
            manifest.segment, manifest.capacity, manifest.number = segment.id, segment.capacity, lease.number
        return SharedBody(manifest, lease.file, segment)

    def needs_file(self) -> bool:
        """Ask this right before sending."""
        return not (self._segment and self._segment.announce(self.manifest.number))

    def __len__(self) -> int:
        return len(self.manifest.pickle) + sum(self.manifest.sizes)


def layout(sizes: Iterable[int]) -> tuple[list[int], int]:
    """Return where buffers begin in their file, and where the last ends."""
    offsets, end = [], HEADER
    for size in sizes:
        offsets.append(end := end + -end % _ALIGNMENT)
        end += size
    return offsets, end


_encode = msgspec.msgpack.Encoder(enc_hook=lambda body: msgspec.msgpack.Ext(0, wire.encode(body.manifest))).encode


def detach(message: wire.Message) -> tuple[bytes, SharedBody]:
    """Return the frame of a message whose body is a `SharedBody`, and that body."""
    return _encode(message), _innermost(message).body


def attach(frame: bytes, make_body: Callable[[wire.Manifest], Any]) -> Any:
    """Undo `detach`."""
    message = wire.decode(frame)
    inner = _innermost(message)
    inner.body = make_body(wire.decode_as(inner.body.data, type=wire.Manifest))
    return message


def _innermost(message: Any) -> Any:
    return getattr(message, "message", message)


def send(sender: socket.socket, fd_socket: str | None, address: str, frame: bytes, file: File) -> None:
    """Hand a frame and its file to the process that reads the datagram socket `fd_socket`."""
    envelope = File()  # A frame may be longer than a datagram.
    write_all(envelope.fd, memoryview(frame), 0)
    rights = b"".join(map(bytes, map(ctypes.c_int, (envelope.fd, file.fd))))
    datagram = [_SIZE.pack(file.used), address.encode()]
    sender.sendmsg(datagram, [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)], 0, fd_socket)


def receive(fd_socket: socket.socket) -> tuple[str, bytes, File] | None:
    """Return the address, frame and file that `send` has sent, if any. Afterwards, call `files.fill_reserve`."""
    for _ in range(2):
        try:  # The kernel drops the descriptors for which this process has no room, so look before taking.
            datagram, rights, _, _ = fd_socket.recvmsg(1 << 14, _RIGHTS, socket.MSG_PEEK | socket.MSG_CMSG_CLOEXEC)
        except BlockingIOError:
            return None
        found = [File(fd, *_SIZE.unpack_from(datagram)) for _, _, data in rights for fd in memoryview(data).cast("i")]
        if len(found) == 2:
            fd_socket.recv(1)
            with open(found[0].fd, "rb", closefd=False) as envelope:
                return datagram[_SIZE.size :].decode(), envelope.read(), found[1]
        del found
        files.draw_on_reserve()
    return None
