"""A pool's SLURM jobs, of one node each. A thread of their own submits, follows and cancels them, since SLURM is slow.

It asks SLURM about all of them at once, and ever more rarely. That a job is ready shows in the store.
"""

from __future__ import annotations

import math
import os
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from monarch_hpc.actor import HostMesh
from monarch_hpc.components.jobspec import JobSpec
from monarch_hpc.errors import UsageError
from monarch_hpc.extension import allocation, process
from monarch_hpc.launch import run, slurm
from monarch_hpc.launch.servers import leases
from monarch_hpc.launch.store import End, Hosts, Server, status
from monarch_hpc.pool.policy.growth import Backoff

_LOOK_SECONDS, _FIRST_PAUSE, _PAUSE_IN_OUTAGE = 0.1, 4, 5
_IS_PASSING = re.compile(r"Submit(Job)?s?\w*Limit|MaxSubmit|temporarily|queue full|Unable to contact|timed out", re.I)
_RELEASED = End("SUCCEEDED", "its pool has released it")


def _say(text: str) -> None:
    process.say(f"monarch: {text}")


@dataclass(eq=False)
class PoolJob:
    server: Server
    submitted_at: float
    node: str = ""
    has_host: bool = False  # The pool has got it.
    is_silent: bool = False
    is_ending: bool = False


class Listener(Protocol):
    """Its methods are called on any thread."""

    def on_host(self, job: PoolJob, mesh: HostMesh, seconds_left: float) -> None: ...
    def on_ending(self, job: PoolJob) -> None: ...
    def on_hopeless(self, why: str) -> None: ...


class Jobs:
    def __init__(self, spec: JobSpec, excluded: str, listener: Listener) -> None:
        """`excluded` has the nodes that the user or the site keeps jobs away from."""
        self._spec, self._excluded, self._listener = spec, excluded, listener
        self._lease: leases.Lease | None = None
        self._jobs: list[PoolJob] = []
        self._backoff, self._refusals = Backoff(), Backoff()
        self._wanted = 0
        self._requests: list[Callable[[], object]] = []
        self._uncancelled: list[Server] = []
        self._changed_at = self._due = self._cancel_due = time.monotonic()
        self._wakeup, self._is_closing, self.reason = threading.Event(), False, ""
        self._said: set[str] = set()
        self._thread = threading.Thread(target=self._serve, name="monarch-jobs", daemon=True)

    # For other threads.

    def _request(self, action: Callable[[], object]) -> None:
        self._requests.append(action)
        self._wakeup.set()

    def want(self, count: int) -> None:
        """Have so many jobs. Only those that have not started are cancelled for that."""
        self._request(partial(setattr, self, "_wanted", count))

    def start(self) -> None:
        self._thread.start()

    def confirm(self) -> None:
        """A host has proved to work."""
        self._request(self._backoff.on_success)

    def release(self, job: PoolJob, blame: str = "") -> None:
        self._request(partial(self._release, job, blame))

    def close(self) -> None:
        self._is_closing = True
        self._wakeup.set()
        self._thread.join()

    def _on_notice(self, job: PoolJob, kind: str, name: str) -> None:
        if (kind, name) == ("signal", "TERM"):
            self._listener.on_ending(job)

    def _on_outage(self, job: PoolJob, key_file: str, state: str) -> None:
        job.is_silent = state == "began"
        self._request(self._note_change)

    # For their own.

    def _serve(self) -> None:
        try:
            while not self._is_closing:
                self._wakeup.clear()
                while self._requests:
                    self._requests.pop(0)()
                self._cancel()
                self._look()
                if not self._submit():
                    queued = sum(not job.has_host for job in self._jobs)
                    self._wakeup.wait(_LOOK_SECONDS * math.sqrt(queued) if queued else 1)
        except Exception as error:
            self._listener.on_hopeless(str(error))
        finally:
            self._end()

    def _end(self) -> None:
        if self._lease:
            try:
                leases.cancel([*self._uncancelled, *(job.server for job in self._jobs)], _RELEASED)
            except slurm.SlurmError as error:  # The keeper goes on trying, once this process has ended.
                _say(f"the pool's jobs are not cancelled yet: {error}")
            else:
                self._lease.end()

    def _note_change(self) -> None:
        self._changed_at = time.monotonic()
        self._due = min(self._due, self._changed_at + _FIRST_PAUSE)

    def _release(self, job: PoolJob, blame: str) -> None:
        if job in self._jobs:
            self._jobs.remove(job)
            self._uncancelled.append(job.server)
            if blame:
                self._on_failure(job, blame)

    def _on_failure(self, job: PoolJob, why: str) -> None:
        self._backoff.on_failure(job.submitted_at, why, filter(None, [job.node]), time.monotonic())
        self._note_change()

    def _cancel(self) -> None:
        queued = [job for job in reversed(self._jobs) if not job.has_host] if len(self._jobs) > self._wanted else []
        for job in queued:
            if len(self._jobs) > self._wanted and not job.server.last_run().has("began"):
                self._release(job, "")
        if self._uncancelled and time.monotonic() >= self._cancel_due:
            try:
                leases.cancel(self._uncancelled, _RELEASED)
            except slurm.SlurmError as error:
                if error.is_silence:
                    self._cancel_due = time.monotonic() + status.LONGEST_PAUSE
                    return
            self._uncancelled.clear()

    def _submit(self) -> bool:
        """Submit one job, if one is wanted and due."""
        now, backoff = time.monotonic(), self._backoff
        if len(self._jobs) >= self._wanted:
            return False
        if backoff.is_hopeless and not self._jobs:
            raise UsageError(f"The pool's jobs keep failing. {backoff.first_error}")
        if not (backoff.may_submit(now) and self._refusals.may_submit(now)):
            return False
        self._lease = lease = self._lease or leases.Lease()
        spec = replace(self._spec, name=f"{self._spec.name}-{lease.token}", lease=lease.path, leased=True)
        if backoff.nodes:
            nodes = ",".join(filter(None, [self._excluded, *sorted(backoff.nodes)]))
            spec = replace(
                spec, options={**spec.options, "sbatch": f"{spec.options.get('sbatch', '')} --exclude={nodes}"}
            )
        try:
            self._jobs.append(PoolJob(run.start(spec), now))
        except (UsageError, slurm.SlurmError) as error:
            self._on_refusal(error)
            return False
        self._refusals.on_success()
        self._note_change()
        self.reason = self.reason or "jobs are queued"
        return True

    def _on_refusal(self, error: Exception) -> None:
        is_passing = _IS_PASSING.search(str(error))
        if not (is_passing or self._jobs):
            if not self._backoff.nodes:
                raise error
            return self._backoff.nodes.clear()  # Jobs may have failed on all nodes.
        self._refusals.on_failure(math.inf, str(error), (), time.monotonic())
        self._explain(f"the pool tries again later. {error}")

    def _explain(self, reason: str) -> None:
        self.reason = reason
        if reason not in self._said:
            self._said.add(reason)
            _say(reason)

    def _look(self) -> None:
        now = time.monotonic()
        ready = [job for job in self._jobs if not job.has_host and job.server.last_run().names() & {"hosts", "end"}]
        is_open = any(not job.has_host or job.is_silent for job in self._jobs)
        if not is_open:
            self.reason = self.reason if self._refusals.rounds else ""
        if not (ready or (is_open and now >= self._due)):
            return
        queue: status.Queue
        try:
            queue = slurm.queue()
        except slurm.SlurmError as error:
            queue = error
        longest = _PAUSE_IN_OUTAGE if any(job.is_silent for job in self._jobs) else status.LONGEST_PAUSE
        self._due = time.monotonic() + min(longest, max(_FIRST_PAUSE, now - self._changed_at))
        for job in list(self._jobs):
            if not job.has_host or job.is_silent:
                self._follow(job, queue)

    def _follow(self, job: PoolJob, queue: status.Queue) -> None:
        known = queue.get(job.server.id) if isinstance(queue, dict) else None
        job.node = job.node or (known.nodes if known else "")
        current = status.status(job.server, queue)
        if job.has_host:
            if isinstance(queue, dict) and not (known and known.state in ("RUNNING", "SUSPENDED", "STOPPED")):
                why = f"SLURM says that job {job.server.id} is {known.state if known else 'unknown'}"
                allocation.give_up(os.path.abspath(job.server.key_file), why)
        elif current is None or current.over:
            self._jobs.remove(job)
            self._uncancelled += [job.server] * bool(known and not known.outcome)
            if not (known and known.preempted):
                self._on_failure(job, why := current.explain() if current else f"{job.server.handle} is gone.")
                if why == self._backoff.first_error:
                    _say(f"a job of the pool has failed. {why}")
        elif current.hosts:
            self._attach(job, current.hosts, current.time_left)
        elif known and known.state == "PENDING" and known.reason:
            self._explain(f"the pool's jobs wait in the queue ({known.reason})")

    def _attach(self, job: PoolJob, hosts: Hosts, seconds_left: float | None) -> None:
        (host, *_), key_file = hosts.hosts, os.path.abspath(job.server.key_file)
        job.has_host, job.node = True, host.node
        allocation.wait_out_outages(key_file, None, partial(self._on_outage, job))
        mesh = allocation.attach_hosts([host.url], key_file, [host.hostname], partial(self._on_notice, job))
        self._listener.on_host(job, mesh.slice(hosts=0), math.inf if seconds_left is None else seconds_left)
