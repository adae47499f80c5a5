"""NIXL's agents, each of which serves one end of one transfer at a time.

Only the end of an agent is sure to end what is in flight. So one whose transfer has failed is never used again.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import logging
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from monarch_hpc.rdma.memory import Region, Span

_PACKAGES = ("nixl", "nixl_cu13", "nixl_cu12")  # The first chooses among the others.
_IDLE_MICROSECONDS = 100_000  # How long an agent's thread sleeps if nothing wakes it.
_SHORTEST_NAP, _LONGEST_NAP = 20e-6, 1e-3
_MOST_PEERS = 64


class NixlFailed(RuntimeError):
    """NIXL has not been able to move the bytes."""


class Target(NamedTuple):
    """What a sender needs to write to registered memory. It travels in a call."""

    agent: str
    metadata: bytes
    span: Span


def package() -> str | None:
    """Return the name under which NIXL is installed."""
    return next(filter(importlib.util.find_spec, _PACKAGES), None)


@functools.cache
def load() -> Any:
    """Return NIXL's API."""
    if not (name := package()):
        raise RuntimeError('rdma_backend="nixl" needs NIXL on every host. Install it with `pip install nixl`.')
    from unittest import mock

    with mock.patch("logging.config.dictConfig"):  # NIXL's would close the program's own log files.
        api = importlib.import_module(f"{name}._api")
    logging.getLogger("nixl").setLevel(logging.WARNING)
    return api


class TransferEnd:
    """One agent, and the memory that it has registered for a transfer."""

    def __init__(self) -> None:
        api = load()
        config = api.nixl_agent_config(enable_listen_thread=False)
        self.can_idle = hasattr(config, "prog_thread_delay_us")  # Before NIXL 1.6, its thread always spins.
        config.prog_thread_delay_us = _IDLE_MICROSECONDS
        self._agent: Any = api.nixl_agent(f"monarch-{os.urandom(8).hex()}", config)
        self._handle: Any = None
        self.peers: dict[str, bytes] = {}  # The metadata that it has loaded of each.

    def register(self, span: Span) -> None:
        self._span = span
        self._registered = self._agent.register_memory([(*span[:3], "")], span.kind)

    def deregister(self) -> None:
        self._agent.deregister_memory(self._registered)

    def target(self) -> Target:
        return Target(self._agent.name, self._agent.get_partial_agent_metadata(self._registered, True), self._span)

    def write_to(self, target: Target, check: Callable[[], object]) -> None:
        """Return when the bytes have arrived. `check` raises to give up."""
        agent = self._agent
        if self.peers.get(target.agent) != target.metadata:
            if self.peers.pop(target.agent, None):  # Its old keys may be for the same addresses.
                agent.remove_remote_agent(target.agent)
            agent.add_remote_agent(target.metadata)
            self.peers[target.agent] = target.metadata
        ends = [agent.get_xfer_descs([span[:3]], span.kind) for span in (self._span, target.span)]
        self._handle = agent.initialize_xfer("WRITE", *ends, target.agent)
        state, nap = agent.transfer(self._handle), _SHORTEST_NAP
        while state == "PROC":
            check()
            time.sleep(nap)
            state, nap = agent.check_xfer_state(self._handle), min(1.2 * nap, _LONGEST_NAP)
        if state != "DONE":
            raise NixlFailed("NIXL has broken off the transfer")
        self._handle = None

    def close(self) -> None:
        """End the agent now, though a traceback may still refer to it."""
        self._handle = None
        vars(self._agent).clear()


class TransferEnds:
    """The idle agents of this process."""

    def __init__(self) -> None:
        self._idle: list[TransferEnd] = []

    @contextlib.contextmanager
    def holding(self, region: Region, size: int) -> Iterator[TransferEnd]:
        """Lend an agent with the first bytes of a region. After the block, nothing touches those any more."""
        end = None
        try:
            try:
                end = self._idle.pop()
            except IndexError:
                end = TransferEnd()
            end.register(region.span(size))
            yield end
            end.deregister()
            if end.can_idle and len(end.peers) < _MOST_PEERS:
                self._idle.append(end)
                end = None
        except Exception as error:
            if not type(error).__module__.startswith("nixl"):
                raise
            raise NixlFailed(f"NIXL has failed with {error}") from None
        finally:
            if end:
                end.close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()
