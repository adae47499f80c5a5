"""What this process knows of a group of procs: which are gone, and who wants to hear of it."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Iterable
from functools import partial

from monarch_hpc.runtime.messaging.messenger import Messenger
from monarch_hpc.runtime.protocol import wire

Listener = Callable[[int, wire.ExitReason], None]


class Membership:
    """One per group in a process; get it from `Senders.membership_of`."""

    def __init__(self, messenger: Messenger, group: wire.Group) -> None:
        self._messenger, self.group = messenger, group
        self.ended: dict[int, wire.ExitReason] = {}
        self.listeners: list[Listener] = []
        self.stopping = False  # Its owner, in this process, has asked it to.
        self._watched: set[int] = set()
        self._defined = False

    def watch(self, ranks: Iterable[int], limits: wire.Timeouts | None = None) -> None:
        new = {self.group.address(rank): rank for rank in ranks if rank not in self._watched and rank not in self.ended}
        if new:
            self._messenger.watch(new, lambda address: partial(self.end, new[address]), limits)
            self._watched.update(new.values())

    def define(self) -> None:
        """Make the group known to this process's daemon, which relays casts to it."""
        if not self._defined:
            self._define_as(self.group)
            self._defined = True

    def _define_as(self, group: wire.Group | None) -> None:
        self._messenger.post(self._messenger.daemon, wire.Define(self._messenger.name, self.group.id, group))

    def end(self, rank: int, exit_reason: wire.ExitReason, whole_host: bool) -> None:
        if rank in self.ended:
            return
        hostname = exit_reason.hostname or self.group.hostname(rank)
        subject = f"Its host {hostname}" if whole_host else f"Its proc (rank {rank}, on {hostname})"
        text = f"{subject} {exit_reason.text}"
        exit_reason = self.ended[rank] = wire.replace(exit_reason, text=text, hostname=hostname)
        for listener in list(self.listeners):
            listener(rank, exit_reason)
        if self._defined and self.is_over():
            self._define_as(None)

    def is_over(self) -> bool:
        return len(self.ended) == len(self.group.hosts) * self.group.per_host


def new_group_id() -> str:
    return os.urandom(6).hex()


def group_of_process(address: str, size: int = 1, hostname: str | None = None) -> wire.Group:
    """Return a new group whose ranks are all one process that is already running."""
    host, name = wire.host_and_name(address)
    kept = dict.fromkeys(range(size), name)
    return wire.Group(new_group_id(), [host], [hostname or socket.gethostname()], size, kept)
