"""How many restarts and requeues a run has had. A requeued job reads them back from the store."""

from __future__ import annotations

import contextlib
import hashlib
import os
from dataclasses import asdict, dataclass

from monarch_hpc.errors import UsageError
from monarch_hpc.launch import slurm, store
from monarch_hpc.launch.client import preemption
from monarch_hpc.launch.servers import lifecycle
from monarch_hpc.launch.store import SLURM, Folder, Server
from monarch_hpc.torchrun.options import RunOptions


@dataclass
class _Counts:
    attempts: int = 0
    restarts: int = 0
    requeues: int = 0
    is_running: bool = False  # If it is found so, the controller's node has died.
    has_marked: bool = False  # The server's mark `requeue` is this run's, and not the user's.


class Ledger:
    def __init__(self, options: RunOptions, server: Server | None) -> None:
        self._options, self._server, self.counts = options, server, _Counts()
        self._folder: Folder | None = None
        self._name = hashlib.sha256(repr((options.program, os.environ.get("SLURM_PROCID"))).encode()).hexdigest()[:8]
        self.is_requeued = False
        if preemption.is_in_the_job() and (options.max_restarts or options.requeue):
            with contextlib.suppress(UsageError, slurm.SlurmError):
                self._open()

    def _open(self) -> None:
        self._folder = Folder(store.site(SLURM) / ".torchrun")
        self._name = f"{os.environ['SLURM_JOB_ID']}-{self._name}"
        self.counts = counts = (slurm.restart_count() and self._folder.load(self._name, _Counts)) or self.counts
        if counts.is_running and self.restarts_left:
            counts.restarts += 1
        elif counts.is_running:
            counts.requeues += 1
        counts.is_running = True
        counts.has_marked |= bool(self._server) and not (self._server and self._server.has("requeue"))

    @property
    def restarts_left(self) -> bool:
        return self.counts.restarts < self._options.max_restarts

    @property
    def requeues_left(self) -> bool:
        return self._options.requeue and self.counts.requeues < self._options.max_requeues

    def save(self, is_preempted: bool = False) -> None:
        """Also say whether the job may run again, for its daemons and for SLURM's own requeues."""
        if self._folder:
            self._folder.note(self._name, asdict(self.counts))
        if self._folder and self._server and self.counts.has_marked:
            if self.is_requeued or self.requeues_left or (self.restarts_left and not is_preempted):
                self._server.note("requeue")
            else:
                self._server.remove("requeue")

    def requeue(self, is_restart: bool) -> str:
        """Send the job back into the queue, or return why not."""
        if self.is_requeued:
            return ""
        if not self._folder:
            return "this is no batch job"
        job_id, counts = os.environ["SLURM_JOB_ID"], self.counts
        counts.restarts, counts.requeues = counts.restarts + is_restart, counts.requeues + (not is_restart)
        counts.is_running, self.is_requeued = False, True
        self.save()
        try:
            lifecycle.requeue(self._server or Server.at(SLURM, job_id), job_id, slurm.restart_count())
        except slurm.SlurmError as error:
            self.is_requeued = False
            return preemption.NO_COMMANDS if isinstance(error, slurm.SlurmMissing) else str(error)
        return ""

    def close(self) -> None:
        if self._folder and not self.is_requeued:
            self._folder.remove(self._name)
            if self._server and self.counts.has_marked:
                self._server.remove("requeue")
