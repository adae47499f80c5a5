"""Hosts that come and go with the work: it has `Jobs` carry out what `policy.growth` plans."""

from __future__ import annotations

import time
from collections.abc import Mapping
from concurrent.futures import BrokenExecutor
from functools import partial
from typing import Any

from monarch_hpc.actor import HostMesh
from monarch_hpc.components import options
from monarch_hpc.components.jobspec import JobSpec
from monarch_hpc.errors import UsageError
from monarch_hpc.extension.dealing import Size
from monarch_hpc.launch import run
from monarch_hpc.launch.client import preemption
from monarch_hpc.launch.slurm import sizes
from monarch_hpc.launch.store import SLURM
from monarch_hpc.pool.manager.hosts import PoolHost
from monarch_hpc.pool.manager.jobs import Jobs, PoolJob
from monarch_hpc.pool.manager.manager import Manager
from monarch_hpc.pool.policy.growth import HostOffer, Limits, plan

_START_SECONDS = 5  # Of a job's time, until one has shown how much is left for tasks.
_UNKNOWN = 1 << 20


def _one_host(name: str, cfg: Mapping[str, Any]) -> JobSpec:
    """Its daemon has no others to find through MPI."""
    return JobSpec(name, SLURM, options={"mpi": "none", **options.clean(cfg)})


def job_spec(name: str, cfg: Mapping[str, Any]) -> JobSpec:
    """Return the job of one host."""
    spec = _one_host(name, cfg)
    if spec.flags.get("nodes") or "requeue" in spec.flags:
        raise UsageError("A pool's jobs have one node each, and it replaces them itself. Drop --nodes and --requeue.")
    return spec


def resolved(name: str, cfg: Mapping[str, Any]) -> JobSpec:
    """Return such a job with the site's defaults."""
    return run.describe(_one_host(name, cfg)).request.spec


def expected(spec: JobSpec) -> HostOffer:
    cpus, gpus, megabytes, seconds = sizes.largest(spec)
    return HostOffer(Size(min(cpus, _UNKNOWN), min(gpus, _UNKNOWN), megabytes), seconds - _START_SECONDS)


def fit_time(cfg: Mapping[str, Any], seconds: float) -> tuple[dict[str, Any], float]:
    """Return `cfg` with a time in which a job can run such tasks, and the most that one of them can then have."""
    longest = sizes.largest(resolved("pool", cfg)).seconds
    job = longest if "time" in cfg else min(max(3 * seconds, 3600), longest)
    return {**cfg, "time": options.format_time(job)}, min(seconds, max(job - 60, job / 2))


class GrowingHosts:
    def __init__(self, manager: Manager, name: str, cfg: Mapping[str, Any], limits: Limits) -> None:
        self._manager, self._limits, spec = manager, limits, job_spec(name, cfg)
        self._offer = expected(whole := resolved(name, cfg))
        self._is_guessed, self._wanted = True, 0
        self._hosts: dict[PoolHost, PoolJob] = {}
        self._new: set[PoolHost] = set()  # Those that have not joined the dealer yet.
        self._unproven: set[PoolHost] = set()
        self._jobs = Jobs(spec, whole.flags.get("exclude") or "", self)
        self._jobs.start()

    @property
    def reason(self) -> str:
        return self._jobs.reason

    def offers(self) -> list[HostOffer]:
        """A host that the pool has can be replaced by a fresh one."""
        return [self._offer._replace(hosts=self._limits.most)]

    def covers(self, host: PoolHost) -> bool:
        return host in self._hosts

    # What `Jobs` tells.

    def on_host(self, job: PoolJob, mesh: HostMesh, seconds_left: float) -> None:
        notice = preemption.notice_period(job.server, seconds_left)
        self._manager.loop.soon(partial(self._add, job, mesh, time.monotonic() + seconds_left, notice))

    def on_ending(self, job: PoolJob) -> None:
        job.is_ending = True
        self._manager.loop.soon(lambda: self.review(time.monotonic()))

    def on_hopeless(self, why: str) -> None:
        self._manager.loop.soon(partial(self._manager.fail, BrokenExecutor(why)))

    def _add(self, job: PoolJob, mesh: HostMesh, ends_at: float, notice: float) -> None:
        self._hosts[host := self._manager.add_host(mesh, ends_at, notice)] = job
        self._new.add(host)
        self._unproven.add(host)

    # What the manager tells.

    def _learn(self, host: PoolHost, now: float) -> None:
        """From now on, expect of a job the largest size that one has brought, and the time that this one has."""
        size = host.size if self._is_guessed else Size(*map(max, host.size, self._offer.size))
        self._offer, self._is_guessed = HostOffer(size, host.ends_at - now), False

    def review(self, now: float) -> None:
        manager, dealer = self._manager, self._manager.dealer
        for host, job in self._hosts.items():
            if host in self._new and host in dealer.hosts:
                self._new.remove(host)
                self._learn(host, now)
            if host in self._unproven and host.successes:
                self._unproven.remove(host)
                self._jobs.confirm()
            if host in dealer.hosts and (job.is_ending or now >= host.ends_at - host.notice):
                host.is_ending, host.is_closed = job.is_ending, True
                manager.warn(host)
        idle_since = {host: host.idle_since for host in self._hosts if host in dealer.hosts}
        spare, wanted = plan(dealer, idle_since, self._offer, self._limits, now)
        if wanted != self._wanted:
            self._wanted = wanted
            self._jobs.want(wanted)
        for host in spare:
            if dealer.waiting and not (host.has_worked or host.is_closed):  # Or the next job might get the same node.
                manager.drop(host, "no waiting task fits there. Name what tasks need in cfg.", is_to_blame=True)
            else:
                manager.drop(host, "the pool has released it", is_news=False)

    def on_gone(self, host: PoolHost, is_to_blame: bool) -> None:
        if job := self._hosts.pop(host, None):
            self._new.discard(host)
            self._unproven.discard(host)
            blame = f"On {host.name}, {host.lost}" * is_to_blame
            host.when_closed(partial(self._jobs.release, job, blame))

    def close(self) -> None:
        self._jobs.close()
