"""The one actor on each host that runs no task, and so always answers. It keeps the blobs and the workers' slates."""

from __future__ import annotations

import contextlib
import os
import resource
import socket
import threading
import time
from typing import Any

from monarch_hpc.actor import Actor, endpoint
from monarch_hpc.extension import process, system
from monarch_hpc.extension.dealing import Size
from monarch_hpc.pool.messages import AgentFacts
from monarch_hpc.pool.node.slate import Slate


def _megabytes() -> int:
    """Return the memory that the job has on this host, or else the host's."""
    cpus = os.environ.get("SLURM_CPUS_ON_NODE", "1")
    per_node, per_cpu = (int(os.environ.get(f"SLURM_MEM_PER_{unit}") or 0) for unit in ("NODE", "CPU"))
    whole = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20
    return min(per_node or per_cpu * int(cpus) or whole, whole)


class PoolAgent(Actor):
    def __init__(self) -> None:
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        self._slates: dict[int, Slate] = {}
        self._blobs: dict[int, int] = {}
        self._lock = threading.Lock()  # No slate closes while its limits are checked.

    @endpoint(instrument=False)
    def facts(self) -> AgentFacts:
        size = Size(system.cpu_count(), system.gpu_count(), _megabytes())
        return AgentFacts(socket.gethostname(), size, os.getpid(), process.address())

    @endpoint(instrument=False)
    def keep(self, blobs: dict[int, Any]) -> dict[int, int]:
        """Return each blob's descriptor, which workers open through /proc."""
        for number, data in blobs.items():
            self._blobs[number] = system.memory_file("blob")
            with open(self._blobs[number], "wb", closefd=False) as file:
                file.write(data)
        return {number: self._blobs[number] for number in blobs}

    @endpoint(instrument=False)
    def forget(self, blob: int) -> None:
        if blob in self._blobs:
            os.close(self._blobs.pop(blob))

    @endpoint(instrument=False)
    def open_slate(self, worker: int) -> tuple[str, ...]:
        self._slates[worker] = Slate()
        return self._slates[worker].paths

    @endpoint(instrument=False)
    def recall(self, worker: int, batch: int) -> tuple[int, bytes]:
        """Take back the tasks that have not begun. Return their number, and the outcomes of those that have ended."""
        slate = self._slates.get(worker)
        return (slate.take_tokens(), slate.logged()) if slate and slate.header().batch == batch else (0, b"")

    @endpoint(instrument=False)
    def close_slate(self, worker: int, batch: int = -1) -> tuple[bytes | None, tuple[int, int, str] | None]:
        """Return the batch's outcomes, or None if it had not begun; and the verdict, if a limit has ended it."""
        if worker not in self._slates:  # Its task's other ranks have ended it meanwhile.
            return None, None
        with self._lock, contextlib.closing(self._slates.pop(worker)) as slate:
            return slate.logged() if slate.header().batch == batch else None, slate.verdict()

    @endpoint(instrument=False)
    def signal(self, worker: int, batch: int, number: int) -> None:
        from monarch_hpc.pool.node import limits

        if (slate := self._slates.get(worker)) and slate.header().batch == batch:
            limits.send_signal(slate.header(), number)

    @endpoint(instrument=False)
    def enforce_limits(self) -> None:
        from monarch_hpc.pool.node import limits

        def watch() -> None:
            while True:
                time.sleep(limits.PERIOD)
                with self._lock:
                    for slate in list(self._slates.values()):
                        limits.enforce(slate)

        threading.Thread(target=watch, name="monarch-limits", daemon=True).start()
