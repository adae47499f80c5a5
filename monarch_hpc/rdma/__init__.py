"""Memory that any proc can read and write, without the actor that owns it running any code."""

from __future__ import annotations

import warnings
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any, NamedTuple, NoReturn

from monarch_hpc import config
from monarch_hpc.actor import ActorError, Future, context
from monarch_hpc.extension.futures import Background
from monarch_hpc.keywords import aliases
from monarch_hpc.rdma.backends import Deadline, Exposed, RDMATcpFallbackWarning
from monarch_hpc.rdma.backends.nixl import NixlExposed
from monarch_hpc.rdma.backends.tcp import TcpExposed
from monarch_hpc.rdma.memory import Region

__all__ = [
    "RDMAAction",
    "RDMABuffer",
    "RDMAReadTransferWarning",
    "RDMATcpFallbackWarning",
    "RDMAWriteTransferWarning",
    "get_rdma_backend",
    "is_available",
    "is_ibverbs_available",
    "is_rdma_available",
]

_AT_ONCE = 16


# Monarch's programs filter these. Nothing here gives them.


class RDMAReadTransferWarning(Warning):
    pass


class RDMAWriteTransferWarning(Warning):
    pass


def get_rdma_backend() -> str:
    """Return "nixl" if `rdma_backend` says so, and else "tcp", or "none" if `rdma_allow_tcp_fallback` is off."""
    if config.current["rdma_backend"] == NixlExposed.backend:
        return NixlExposed.backend
    return TcpExposed.backend if config.current["rdma_allow_tcp_fallback"] else "none"


def is_available() -> bool:
    """Say whether any backend works."""
    return get_rdma_backend() != "none"


def is_ibverbs_available() -> bool:
    return get_rdma_backend() == "ibverbs"


def is_rdma_available() -> bool:
    warnings.warn("is_rdma_available() is now is_ibverbs_available().", DeprecationWarning, stacklevel=2)
    return is_ibverbs_available()


class RDMABuffer:
    """A small handle to a 1-d contiguous tensor or memoryview, which stays alive until `drop`. Nothing locks it."""

    def __init__(self, data: Any) -> None:
        region = Region(data)
        if not is_available():
            raise RuntimeError('RDMA is not available. Set rdma_backend="nixl", or rdma_allow_tcp_fallback=True.')
        self._size, self._read_only = region.size, region.read_only
        self._exposed: Exposed = (NixlExposed if get_rdma_backend() == NixlExposed.backend else TcpExposed)(region)
        self.owner = str(context().actor_instance)
        self.backend = self._exposed.backend

    def size(self) -> int:
        return self._size

    def read_into(self, dst: Any, *, timeout: float = 60) -> Future[None]:
        """Copy the whole buffer to the first bytes of `dst`."""
        return RDMAAction().read_remote(dst, self).submit(timeout=timeout)

    def write_from(self, src: Any, *, timeout: float = 60) -> Future[None]:
        """Copy all of `src` to the first bytes of the buffer."""
        return RDMAAction().write_remote(self, src).submit(timeout=timeout)

    def drop(self) -> Future[None]:
        """Release the memory. Later transfers fail."""
        return self._exposed.drop()

    def __repr__(self) -> str:
        return f"RDMABuffer({self._size:,} bytes of {self.owner})"


class _Operation(NamedTuple):
    buffer: RDMABuffer
    local: Region
    size: int
    reading: bool


class RDMAAction:
    """A batch of transfers, which run at once and in no order. It can be submitted again."""

    def __init__(self) -> None:
        self._transfers: list[_Operation] = []

    @aliases(buffer="src")
    def read_remote(self, dst: Any, src: RDMABuffer) -> RDMAAction:
        local = Region(dst, to_write=True)
        if local.size < src.size():
            raise ValueError(f"The destination has {local.size:,} bytes, fewer than the buffer's {src.size():,}.")
        return self._add(_Operation(src, local, src.size(), True))

    @aliases(buffer="dst")
    def write_remote(self, dst: RDMABuffer, src: Any) -> RDMAAction:
        local = Region(src)
        if local.size > dst.size():
            raise ValueError(f"The source has {local.size:,} bytes, more than the buffer's {dst.size():,}.")
        if dst._read_only:
            raise ValueError("This buffer's memory is read-only. Make it from a bytearray or a tensor.")
        return self._add(_Operation(dst, local, local.size, False))

    def _add(self, new: _Operation) -> RDMAAction:
        for old in self._transfers:
            written, other = (new, old) if new.reading else (old, new)
            if written.reading and written.local.overlaps(written.size, other.local, other.size):
                raise ValueError("A read's destination overlaps memory that this action already uses. Use two actions.")
        self._transfers.append(new)
        return self

    def fetch_add(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("RDMA atomics are not supported. Use an endpoint of the buffer's owner.")

    compare_and_swap = fetch_add

    def submit(self, *, timeout: float = 60) -> Future[None]:
        if timeout < 0:
            raise OverflowError(f"A timeout cannot be negative, but got {timeout}.")
        transfers = list(self._transfers)
        return Background(f"{len(transfers)} RDMA transfers.", lambda: _run(transfers, timeout))


def _run(transfers: list[_Operation], timeout: float) -> None:
    """Return or raise only when nothing touches the local memory any more."""
    deadline = Deadline(timeout)
    with ThreadPoolExecutor(_AT_ONCE, "monarch-rdma") as pool:
        running = [pool.submit(t.buffer._exposed.transfer, t.local, t.size, t.reading, deadline) for t in transfers]
        done, late = wait(running, timeout, FIRST_EXCEPTION)
        deadline.expire()
    error = next(filter(None, (transfer.exception() for transfer in done)), TimeoutError() if late else None)
    if isinstance(error, TimeoutError):
        raise TimeoutError(f"RdmaAction.submit failed: timed out after {timeout:g} s.")
    if error:
        cause = error.exception if isinstance(error, ActorError) else error
        raise RuntimeError(f"RdmaAction.submit failed: {cause}")
