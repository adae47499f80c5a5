"""How many restarts and requeues a run has had. A requeued job reads them back from the store."""

from __future__ import annotations

import contextlib
import hashlib
import os
import time
from dataclasses import asdict, dataclass

from monarch_hpc.errors import UsageError
from monarch_hpc.launch import slurm, store
from monarch_hpc.launch.client import preemption
from monarch_hpc.launch.servers import lifecycle
from monarch_hpc.launch.store import SLURM, Folder, Server
from monarch_hpc.torchrun.options import RunOptions

_KEEP_SECONDS = 365 * 86400


@dataclass
class _Counts:
    attempts: int = 0
    restarts: int = 0
    requeued_restarts: int = 0  # The job's other requeues count against --max-requeues.
    is_restart_next: bool = False  # What it is, if the job runs again.
    has_marked: bool = False  # The server's mark `requeue` is this run's, and not the user's.


class Ledger:
    """The counts, and what they allow.

    Args:
        can_lose_node: The run has a spare, or may shrink. Then the death of the controller's node, which only a
            requeue can mend, uses no restart either.
    """

    def __init__(self, options: RunOptions, server: Server | None, can_lose_node: bool) -> None:
        self._options, self._server, self._can_lose_node = options, server, can_lose_node
        self.counts, self._name = _Counts(), ""
        self._folder: Folder | None = None
        self._is_ending = False  # The job is about to end, and may run again.
        if preemption.is_in_the_job():
            with contextlib.suppress(UsageError, slurm.SlurmError):
                self._open(Folder(store.site(SLURM) / ".torchrun"))

    def _open(self, folder: Folder) -> None:
        command = repr((self._options.program, os.environ.get("SLURM_PROCID")))
        self._name = f"{os.environ['SLURM_JOB_ID']}-{hashlib.sha256(command.encode()).hexdigest()[:8]}"
        self._folder = folder
        self.counts = counts = (slurm.restart_count() and folder.load(self._name, _Counts)) or self.counts
        counts.restarts += counts.is_restart_next
        counts.requeued_restarts += counts.is_restart_next
        if self._server:
            counts.has_marked |= self._options.requeue or not self._server.has("requeue")

    @property
    def restarts_left(self) -> bool:
        return self.counts.restarts < self._options.max_restarts

    @property
    def _is_below_max_requeues(self) -> bool:
        return slurm.restart_count() - self.counts.requeued_restarts < self._options.max_requeues

    @property
    def requeues_left(self) -> bool:
        return self._options.requeue and self._is_below_max_requeues

    def save(self) -> None:
        """Prepare for a sudden end. That says whether the job may run again, for its daemons and for SLURM itself."""
        is_free = self._can_lose_node and self._is_below_max_requeues
        if not self._is_ending:
            self.counts.is_restart_next = self.restarts_left and not is_free
        if self._folder:
            self._folder.note(self._name, asdict(self.counts))
        if self._server and self.counts.has_marked:
            if self.counts.is_restart_next or self.requeues_left or (is_free and not self._is_ending):
                self._server.note("requeue")
            else:
                self._server.remove("requeue")

    def expect_end(self, is_restart: bool = False) -> None:
        """Keep the counts for the job's next start, if it has one."""
        if not self._is_ending:
            self._is_ending, self.counts.is_restart_next = True, is_restart
            self.save()

    def requeue(self, even_if_ending: bool) -> bool:
        """See `lifecycle.requeue`."""
        if not self._folder:
            raise UsageError("this is no batch job")
        job_id = os.environ["SLURM_JOB_ID"]
        try:
            return lifecycle.requeue(
                self._server or Server.at(SLURM, job_id), job_id, slurm.restart_count(), even_if_ending
            )
        except slurm.SlurmMissing:
            raise UsageError(preemption.NO_COMMANDS) from None

    def close(self) -> None:
        if not self._folder:
            return
        if not self._is_ending:
            self._folder.remove(self._name)
            if self._server and self.counts.has_marked:
                self._server.remove("requeue")
        with contextlib.suppress(OSError):  # Those of jobs that never ran again.
            for path in self._folder.path.iterdir():
                if time.time() - path.stat().st_mtime > _KEEP_SECONDS:
                    path.unlink()
