"""A worker's process groups. Only the members build one, on first use, and they meet through the engine's actors."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from monarch_hpc import torch_internals
from monarch_hpc.extension.futures import Future, wait, wait_all
from monarch_hpc.spmd.hosting import served_ip
from monarch_hpc.tensor.worker import nccl
from monarch_hpc.torch_internals import add_backend, idle_backend, new_gloo

_CONNECT_TIMEOUT = timedelta(seconds=60)
_NO_TIMEOUT = timedelta(days=20)  # A peer may be slow. The controller tells us if it is dead.
_CLOSING_TAG = 0x7FFF0000
_Wrapper: Any = dist.ProcessGroup  # Torch's stub of it is out of date.
_TYPES = dist.ProcessGroup.BackendType


class PeerLost(Exception):
    """A member of a group is dead."""

    def __init__(self, rank: int) -> None:
        super().__init__(rank)
        self.rank = rank


@functools.cache
def _device() -> Any:
    if interface := os.environ.get("GLOO_SOCKET_IFNAME"):
        return dist.ProcessGroupGloo.create_device(interface=interface.split(",")[0])
    return dist.ProcessGroupGloo.create_device(hostname=served_ip() or "127.0.0.1")


class _GroupStore(dist.Store):
    """Keys kept by the group's first member. Unlike a TCPStore it opens no port, and a death ends its waits."""

    def __init__(self, group: RankGroup) -> None:
        super().__init__()
        self._group = group
        self._known: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        self._known[key] = value
        self._group.leader.put.broadcast(self._group.key, key, value)

    def get(self, key: str) -> bytes:
        if key not in self._known:
            self._known.update(self._group.keys_once_set(key))
        return self._known[key]

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: list[str]) -> bool:
        return all(key in self._known for key in keys)

    def clone(self) -> _GroupStore:
        return self


class RankGroup:
    """Some ranks, on one stream. `members` are in the order of their ranks in the group."""

    def __init__(self, registry: GroupRegistry, key: tuple[Any, ...], members: tuple[int, ...]) -> None:
        self._registry, self.key, self.members = registry, key, members
        self.index = members.index(registry.rank)
        self.leader = registry.actor_at(members[0])
        self.is_closed = False
        self._store = _GroupStore(self)
        self._gloo: Any = None
        self._nccl: Any = None
        self._wrapper: Any = None

    def blame_death(self, error: Exception | None = None) -> None:
        if lost := self._registry.lost.intersection(self.members):
            raise PeerLost(min(lost)) from error

    def check(self) -> None:
        self.blame_death()
        if self.is_closed:
            raise RuntimeError("A collective of these ranks broke off. Use another stream, or a new engine.")

    def keys_once_set(self, key: str) -> dict[str, bytes]:
        """Wait until the first member has a key, and return all that it has."""
        answer: Future[dict[str, bytes]] = self.leader.look_up.call_one(self.key, key)
        while not wait_all([answer], 0.1):
            self.check()
        self.check()
        return wait(answer)

    def post(self, note: bytes) -> None:
        """Replace this member's note, and return when the others can read it."""
        self._store.set(f"note/{self.index}", note)
        self.posts()

    def posts(self) -> list[bytes | None]:
        keys = self.keys_once_set(f"note/{self.index}")
        return [keys.get(f"note/{index}") for index in range(len(self.members))]

    def backend(self, device: str = "cpu") -> Any:
        self.check()
        size = len(self.members)
        if self._gloo is None:
            self._meet("gloo")
            self._gloo = new_gloo(self._store, self.index, size, _device(), _CONNECT_TIMEOUT, _NO_TIMEOUT)
            self.check()
        if device == "cuda" and self._nccl is None:
            self._meet("nccl")
        return self._nccl_backend() if device == "cuda" else self._gloo

    def _nccl_backend(self) -> Any:
        if self._nccl is None:
            self._nccl = nccl.new_backend(self._store, self.index, len(self.members), _NO_TIMEOUT)
            self.check()
        return self._nccl

    def _meet(self, purpose: str) -> None:
        """Wait for the members where a death ends the wait. After that, only a fault makes connecting slow."""
        self._store.set(f"here/{purpose}/{self.index}", b"")
        self._store.wait([f"here/{purpose}/{index}" for index in range(len(self.members))])

    def finish(self) -> None:
        """Wait for the NCCL collectives that this stream has launched, and raise if they may have been aborted."""
        if self._nccl and torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()
            self.check()

    def close(self, tell_peers: bool = True) -> None:
        """Break the connections, so that nobody waits in a collective: neither a thread here, nor a peer."""
        was_closed, self.is_closed = self.is_closed, True
        for peer in range(len(self.members)) if self._gloo else ():
            if peer != self.index:
                with contextlib.suppress(RuntimeError):  # Gloo has no abort, but closes all when a receive times out.
                    self._gloo.recv([torch.empty(1)], peer, _CLOSING_TAG).wait(timedelta(milliseconds=1))
        if self._nccl and not was_closed:
            # An abort may wait for those of the peers, or of this worker's other groups.
            threading.Thread(target=self._nccl.abort, name="monarch-abort", daemon=False).start()
            for rank in set(self.members) - self._registry.lost - {self._registry.rank} if tell_peers else ():
                self._registry.actor_at(rank).close_group.broadcast(self.key)

    def for_user(self) -> dist.ProcessGroup:
        if self._wrapper is None:
            backends = {"cpu": (_TYPES.GLOO, self.backend())}
            backends.update({"cuda": (_TYPES.NCCL, self._nccl_backend())} if nccl.is_available() else {})
            self._wrapper = self._registry.register(backends, self.members)
        return self._wrapper

    def discard(self) -> None:
        self._registry.unregister(self._wrapper)
        self._wrapper = None  # As their last holder, it would end the backends under the GIL, and old torch hangs.
        self._store._group = None  # type: ignore[assignment]


class GroupRegistry:
    """All of one worker's groups."""

    def __init__(self, rank: int, ranks: Any, actor_at: Callable[[int], Any]) -> None:
        self.rank, self._ranks, self.actor_at = rank, ranks, actor_at
        self.lost: frozenset[int] = frozenset()
        self.any_lost = threading.Event()
        self.groups: dict[tuple[Any, ...], RankGroup] = {}
        self._default: Any = None

    def group(self, name: Any, members: tuple[int, ...]) -> RankGroup:
        key = (name, members)
        return self.groups.get(key) or self.groups.setdefault(key, RankGroup(self, key, members))

    def lose(self, ranks: frozenset[int]) -> None:
        self.lost |= ranks
        self.any_lost.set()
        for group in list(self.groups.values()):
            if not ranks.isdisjoint(group.members):
                group.close(tell_peers=False)

    def discard(self, picks: Callable[[Any], bool]) -> list[Any]:
        """Forget the groups with certain names, and return their keys."""
        keys = [key for key in list(self.groups) if picks(key[0])]
        for key in keys:
            self.groups.pop(key).discard()
        return keys

    def register(self, backends: dict[str, tuple[Any, Any]], members: tuple[int, ...]) -> dist.ProcessGroup:
        """Wrap backends for torch.distributed's functions, which find ranks through a default group."""
        world = torch_internals.world()
        if world.default_pg is None:
            self._default = _Wrapper(self._ranks.index(self.rank), len(self._ranks))
            world.default_pg = self._enter(self._default, "undefined", range(len(self._ranks)))
        group = _Wrapper(members.index(self.rank), len(members))
        for device, (kind, backend) in backends.items():
            add_backend(group, device, kind, backend)
        return self._enter(group, "nccl" if "cuda" in backends else "gloo", map(self._ranks.index, members))

    def _enter(self, group: dist.ProcessGroup, backend: str, ranks: Any) -> dist.ProcessGroup:
        world, name = torch_internals.world(), f"monarch-{id(group)}"
        world.pg_map[group], world.pg_names[group] = (backend, None), name
        world.pg_backend_config[group] = backend
        world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
        return group

    def unregister(self, group: dist.ProcessGroup | None) -> None:
        world = torch_internals.world()
        for table in (world.pg_map, world.pg_names, world.pg_backend_config, world.pg_group_ranks):
            table.pop(group, None)
        if group is not None and world.default_pg is group:
            world.default_pg = None

    def idle_group(self, members: tuple[int, ...]) -> dist.ProcessGroup:
        """Return a group whose collectives do nothing."""
        fake = idle_backend(members.index(self.rank), len(members))
        return self.register(dict.fromkeys(("cpu", "cuda"), (_TYPES.CUSTOM, fake)), members)

    def close(self, is_idle: bool) -> None:
        self.lost = frozenset(self._ranks)
        for group in [] if is_idle else list(self.groups.values()):
            group.close()
        self.discard(lambda _: is_idle)
        self.unregister(self._default)
