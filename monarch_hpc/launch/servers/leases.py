"""One lease for many jobs, such as those of a task pool. They end when its holder does, however that ends.

The lease is a record in the store, which a *keeper* process renews. When the holder dies, the keeper removes it and
cancels the jobs. If both die, a job that runs finds the record unchanged, and one that starts finds it old.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from monarch_hpc import config
from monarch_hpc.launch import processes, slurm, store
from monarch_hpc.launch.servers import lifecycle
from monarch_hpc.launch.store import SLURM, End, Folder, Server
from monarch_hpc.runtime.base import system

GONE = End("CANCELLED", "its pool is gone")
_STALE_SECONDS = 20
_SECOND_LOOK = 2  # An sbatch may have been under way.


def read(lease: str) -> object:
    """Return what changes with each renewal; None once the lease is over."""
    return Folder(Path(lease).parent).read(Path(lease).name)


def is_stale(lease: str, fresh: Path) -> bool:
    """`fresh` has just been written in the store, so its time is by the same clock."""
    with contextlib.suppress(FileNotFoundError):
        if read(lease):
            return fresh.stat().st_mtime - os.stat(f"{lease}.json").st_mtime > _STALE_SECONDS
    return True


def cancel(servers: Iterable[Server], end: End) -> None:
    """End jobs of our own with one command."""
    ids = []
    for server in servers:
        ids.append(server.id)
        if not server.has("killed"):
            server.note("killed", asdict(end))
    if ids:
        slurm.run("scancel", *ids)


class Lease:
    """Put its `token` in the name of each job, and its `path` in their `JobSpec`."""

    def __init__(self) -> None:
        self.token = os.urandom(4).hex()
        self._folder = Folder(store.site(SLURM) / ".leases")
        self.path = str(self._folder.path / self.token)
        with store.writing():
            self._folder.write(self.token, {"time": time.time()})
        command = [sys.executable, *system.python_args("launch.servers.leases"), self.path, str(os.getpid())]
        self._keeper = processes.detach(command, os.devnull)

    def end(self) -> None:
        """Call this once the jobs are cancelled."""
        self._keeper.kill()
        self._keeper.wait()
        self._folder.remove(self.token)


def main() -> None:
    """Be a keeper."""
    lease, holder = Path(sys.argv[1]), int(sys.argv[2])
    folder, token = Folder(lease.parent), lease.name
    lifecycle.outlive(holder, lambda: folder.note(token, {"time": time.time()}))

    def has_reached_slurm() -> bool:
        folder.remove(token)
        try:
            jobs = [job for job in slurm.queue().values() if token in job.name + job.comment and not job.outcome]
            cancel((Server(lease.parent.parent / job.id) for job in jobs if job.state != "COMPLETING"), GONE)
        except slurm.SlurmError as error:
            return not error.is_silence
        return True

    processes.wait_for(has_reached_slurm, config.seconds("outage_timeout"), 1)
    time.sleep(_SECOND_LOOK)
    has_reached_slurm()
