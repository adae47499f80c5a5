"""This process's ties to servers. It loads no actor code, so a process that has none can ask it cheaply."""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from monarch_hpc.launch.store import SERVER_VARIABLE, Server, status

if TYPE_CHECKING:
    from monarch_hpc.actor import HostMesh


class Attachments:
    """The servers that this process uses as a controller, and what it has heard from them."""

    def __init__(self) -> None:
        self.lock = threading.Lock()  # For `own` and `passed_on`.
        self.own: Server | None = None  # The one that `job.connect()` has made for a script that was given none.
        self.latest: Server | None = None  # The one that it last attached to.
        self.meshes: dict[str, list[HostMesh]] = {}  # By a server's handle, or the id of a user's own job.
        self.listed: list[Server] = []  # Those under which commands can find this controller.
        self.listing_lock = threading.Lock()  # A listing may stall on the store, and must hold up no signal.
        self.signals: queue.SimpleQueue[str] = queue.SimpleQueue()  # The names of those that SLURM has sent.
        self.on_signal: Callable[[int], None] | None = None  # If it is set, it alone hears of those.
        self.passed_on: dict[str, float] = {}  # Until when a report of each signal repeats one that the script got.
        self.ending_hooks: list[tuple[Callable[[Any], object], bool]] = []  # Each with whether it asks for a requeue.
        self.outage_news: dict[str, queue.SimpleQueue[str]] = {}  # By the server's key file.

    def has(self, server: Server) -> bool:
        return server.handle in self.meshes

    def current(self) -> Server | None:
        """Return the server that this process last attached to, or else the one that it was started for."""
        return self.latest or status.server_at(os.environ.get(SERVER_VARIABLE, ""))


attachments = Attachments()
