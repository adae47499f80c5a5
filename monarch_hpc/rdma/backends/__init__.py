"""The ways in which a buffer's bytes can travel, and what each has to offer."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from typing import Protocol

from monarch_hpc.actor import Future
from monarch_hpc.rdma.memory import Region


class RDMATcpFallbackWarning(Warning):
    """A transfer has gone by TCP, because NIXL has failed."""


class Deadline:
    """The time that a batch of transfers has, and the way to break them off when it is up."""

    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds
        self._aborts: list[Callable[[], None]] = []

    def left(self) -> float:
        if (left := self._end - time.monotonic()) <= 0:
            raise TimeoutError
        return left

    def on_expiry(self, abort: Callable[[], None]) -> None:
        self._aborts.append(abort)
        self.left()

    def expire(self) -> None:
        self._end = 0
        for abort in self._aborts:
            with contextlib.suppress(OSError):
                abort()


class Exposed(Protocol):
    """A `Region` that a backend has made reachable from other procs. It pickles."""

    backend: str

    def drop(self) -> Future[None]:
        """Release the region. Later transfers fail."""

    def transfer(self, local: Region, size: int, reading: bool, deadline: Deadline) -> None:
        """Copy the first `size` bytes into `local`, or out of it. This blocks."""
