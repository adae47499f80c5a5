"""One host of a server: its daemon, its address in the store, and what it does when the job is ending.

The daemon's loop must never block, so threads read the store and ask SLURM, and leave their findings in fields.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import queue
import random
import shutil
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import partial

from monarch_hpc.components.jobspec import JobSpec
from monarch_hpc.components.meshes import PATH_VARIABLE
from monarch_hpc.components.options import parse_ports
from monarch_hpc.errors import UsageError
from monarch_hpc.launch import processes, slurm
from monarch_hpc.launch.node.discovery import MpiExchange, MpiFailed
from monarch_hpc.launch.servers import leases, lifecycle
from monarch_hpc.launch.store import SERVER_VARIABLE, DamagedRecord, End, HostRecord, Hosts, Server, ServerRecord
from monarch_hpc.runtime.base import network, system
from monarch_hpc.runtime.daemon.daemon import Daemon

START_SECONDS = 300  # For all the daemons to come up, once the first has.
LEASE_CHECK_SECONDS = 3
LEASE_CHECKS = 200  # Ten minutes, since the owner may only be cut off from the store.
LEASE_CHECKS_ONCE_DESERTED = 5  # A controller that came and went is a second sign of the owner's death.
SHARED_LEASE_CHECKS = 3  # A pool can replace a job that has left too soon.
CLEANUP_SECONDS = 3  # For a batch job's controller to stop its meshes, well inside any site's KillWait.


def _own_ip(interface: str) -> str:
    name = socket.gethostname()
    named_well = any(map(network.is_routable, network.resolve(name)))
    return network.reachable_ip(interface, toward=name if named_well else os.environ.get("SLURM_SUBMIT_HOST"))


class NodeAgent:
    def __init__(
        self, server: Server, spec: JobSpec, rank: int, size: int, mpi: MpiExchange | None, early_signals: list[int]
    ) -> None:
        self.server, self.spec, self.record, self.rank, self.size = server, spec, ServerRecord.of(spec), rank, size
        if spec.hosts != size:
            raise UsageError(f"The job has {size} nodes, but --meshes={self.record.meshes} needs {spec.hosts}.")
        self.mesh = [mesh.name for mesh in spec.meshes for _ in range(mesh.hosts)][rank]
        self.run = server.run(slurm.restart_count() if server.owns_job else 0)
        self._mpi = mpi
        self._address_claim = threading.Lock()
        self._early_signals = early_signals  # Those that have come while there was no daemon.
        self._daemon: Daemon
        self._signals: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._had_controller = False
        self._lease: object = None
        self._missed = 0  # Checks in a row that have found the lease as it was.
        self._leave_by: float | None = None  # Once set, the daemon stops then, or when its last controller goes.
        os.environ[SERVER_VARIABLE] = server.handle
        os.environ.update(spec.env.get(self.mesh, {}))
        self._import_path: list[str] = json.loads(os.environ.pop(PATH_VARIABLE, "[]"))

    def serve(self) -> int:
        """Run the daemon until it is shut down or the job ends."""
        if self.server.job_id is None:
            self.run.add_process(os.getpid())
        os.environ.update(self.spec.network_variables())  # Process groups follow the daemon's choices.
        interface, ports = self.spec.options.get("interface", ""), self.spec.options.get("ports", "")
        self._bind(_own_ip(interface) if self.server.job_id else "127.0.0.1", ports)
        # srun's output is lost when the node that runs srun dies.
        with open(self.server.logs / f"daemon-{self.rank}.log", "a") as log:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(log.fileno(), stream.fileno())
        self._log(f"listening at {self._daemon.url} for the mesh {self.mesh}")
        for task in (self._announce, self._watch):
            threading.Thread(target=task, name=task.__name__, daemon=True).start()
        while (why := self._daemon.serve()) == "bounce":
            self._log("bouncing")
            self._start([self._daemon.url])
        self._log(f"stopped: {why}")
        self.run.note(f"left-{self.rank}")
        if why == "shutdown" and not self.record.leased:
            self._end_if_last()
        return 0

    def _log(self, text: str) -> None:
        with contextlib.suppress(OSError):
            os.write(2, os.fsencode(f"{time.strftime('%F %T')} {socket.gethostname()}: {text}\n"))

    def _bind(self, ip: str, ports: str) -> None:
        allowed = list(parse_ports(ports)) if ports else [0]
        random.shuffle(allowed)
        first = [self.record.port] if self.record.port and (not ports or self.record.port in allowed) else []
        try:
            self._start(f"tcp://{network.join_port(ip, port)}" for port in [*first, *allowed])
        except OSError as error:
            raise UsageError(f"Cannot listen at {ip} on any port{ports and ' of ' + ports}: {error}") from None

    def _start(self, urls: Iterable[str]) -> None:
        self._daemon = Daemon(urls, self.server.key_file, log_dir=self.server.logs / self.mesh)
        if self._import_path:
            system.write_synced_path(self._daemon.folder, self._import_path)
        if self.server.job_id:
            for number in system.WARNINGS:
                self._daemon.on_signal(number, partial(self._on_warning, number))
            self._daemon.on_signal(lifecycle.LEAVE, self._leave)
            while self._early_signals:
                signal.raise_signal(self._early_signals.pop(0))
        else:
            self._daemon.on_signal(signal.SIGTERM, lambda: self._daemon.stop("terminated"))
            self._daemon.on_signal(signal.SIGUSR2, lambda: self._daemon.stop("terminated"))
            self._daemon.on_signal(signal.SIGINT, lambda: self._daemon.stop("interrupted"))
        self._daemon.every(0.1, self._tick)

    def _on_warning(self, number: signal.Signals) -> None:
        """SLURM warns the job's steps of a preemption or of the time limit, and a controller may be in none."""
        if number == signal.SIGTERM:
            self._daemon.save_stacks()
            self._signals.put(None)
        self._daemon.notify("signal", number.name.removeprefix("SIG"))

    def _leave(self) -> None:
        self._leave_by = time.monotonic() + CLEANUP_SECONDS * self.record.batch

    def _tick(self) -> None:
        self._had_controller |= self._daemon.controllers > 0
        if self._leave_by is not None and (time.monotonic() >= self._leave_by or not self._daemon.controllers):
            self._daemon.stop("the server is ending")

    def _marked_over(self) -> bool:
        return self.server.has("killed") or self.run.has("end")

    def _announce(self) -> None:
        """Exchange addresses. Rank 0 writes them to the store, which makes the server ready."""
        with self._writing():
            self._exchange_addresses()
        if self._marked_over():
            self._leave_by = 0

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._give_up(f"{socket.gethostname()} cannot write to {self.run.path}: {error.strerror}")

    def _give_up(self, reason: str) -> None:
        self._log(reason)
        with contextlib.suppress(slurm.SlurmError):
            lifecycle.kill(self.server, End("FAILED", reason), patience=0)
        self._leave_by = 0

    def _exchange_addresses(self) -> None:
        node = os.environ.get("SLURMD_NODENAME", "") if self.server.job_id else ""
        me = asdict(HostRecord(self.mesh, socket.gethostname(), self._daemon.url, node, system.gpu_count()))
        table, source, why_not = None, "slurm" if self.server.job_id else "local", ""
        if not os.access(self.run.path, os.W_OK):  # A node that cannot write must fail the launch, whatever MPI does.
            self._write_address(me)
        if self._mpi:
            timeout = 10 + self.size / 20
            if self.rank:
                threading.Thread(target=self._stand_by, args=(me, timeout), name="_stand_by", daemon=True).start()
            try:
                table, source = [HostRecord(**host) for host in self._mpi.gather(me, timeout)], "mpi"
            except MpiFailed as error:
                why_not = str(error)
                self._log(f"taking ranks from SLURM's variables, because {error}")
        if table is None:
            self._write_address(me)
        if self.rank == 0 and (table := table or self._gather_files()):
            self.run.write("hosts", asdict(Hosts(table, source, why_not, os.environ.get("SLURM_STEP_ID", ""))))

    def _stand_by(self, me: dict[str, object], timeout: float) -> None:
        """MPI may fail on rank 0 alone, and wait for it here or even work. Its file asks for everyone's at once."""
        with self._writing():
            processes.wait_for(lambda: self.run.names() & {"rank-0", "hosts", f"rank-{self.rank}"}, timeout, 0.05)
            if "hosts" not in self.run.names():
                self._write_address(me)

    def _write_address(self, me: dict[str, object]) -> None:
        """Two threads may get here. On NFS, a second write would make the first file stale for its reader."""
        if self._address_claim.acquire(blocking=False):
            self.run.write(f"rank-{self.rank}", me)

    def _gather_files(self) -> list[HostRecord] | None:
        names = [f"rank-{rank}" for rank in range(self.size)]
        processes.wait_for(lambda: self.run.names().issuperset(names) or self._marked_over(), START_SECONDS)
        if missing := sorted(set(names) - self.run.names()):
            if not self._marked_over():
                self._give_up(f"{len(missing)} of {self.size} daemons never came up, {missing[0]} among them")
            return None
        return [self.run.load(name, HostRecord) for name in names]

    def _watch(self) -> None:
        while self._leave_by != 0:
            with contextlib.suppress(OSError, DamagedRecord):
                try:
                    self._signals.get(timeout=LEASE_CHECK_SECONDS)
                except queue.Empty:
                    self._check_lease()
                else:
                    self._judge_sigterm()

    def _check_lease(self) -> None:
        """Checks are counted, not timed, so neither clocks, a suspension nor a stalled store matter."""
        shared = self.spec.lease
        if shared and self._leave_by is None and (self.server.has("killed") or not leases.read(shared)):
            self._leave_by = 0  # Its pool has given it up, and may have no other way to say so.
        elif not self.record.leased or self._leave_by is not None or self._daemon.controllers:
            self._missed = 0
        elif not self._marked_over():
            before, self._lease = self._lease, leases.read(shared) if shared else self.run.read("lease")
            self._missed = self._missed + 1 if self._lease == before else 0
            limit = LEASE_CHECKS_ONCE_DESERTED if self._had_controller else LEASE_CHECKS
            limit = SHARED_LEASE_CHECKS if shared else limit
            if self._missed >= limit + self.rank.bit_length():  # The lowest ranks act first, so that few ask SLURM.
                self._abandon()
        elif self._job_script_is_lost():  # The owner has marked the end, but could not reach SLURM.
            self._abandon()
        else:
            self._leave()

    def _job_script_is_lost(self) -> bool:
        """Say whether the first node has died, and with it the script whose exit would end the server's own job."""
        hosts = self.run.load("hosts", Hosts) if self.server.owns_job else None
        return bool(hosts and processes.silent([hosts.hosts[0].url], 3) and not self.run.has("left-0"))

    def _judge_sigterm(self) -> None:
        """It may be a mere warning. Only two daemons ask SLURM, which is busy just then; the rest read the answer."""
        asks = self.rank in (0, self.size - 1) or not (shutil.which("squeue") and os.access(self.run.path, os.W_OK))
        if not processes.wait_for(self._marked_over, min(self.rank, 2) if asks else 15, 0.2):
            if not asks:
                return
            try:
                job = slurm.job(self.server.job_id or "")
            except slurm.SlurmError as error:
                self._log(f"got SIGTERM, and cannot tell why: {error}")
                self._leave_by = math.inf
                return
            reason = job.ending(slurm.restart_count()) if job else "cancelled"
            self._log(f"got SIGTERM: {reason or 'a warning'}")
            if not reason or (reason == "preempted" and job and job.state == "RUNNING"):
                return
            self.run.end(lifecycle.ENDINGS[reason])
        end = self.run.load("end", End)
        if self.run.has("grace"):  # Its controller ends the procs, and gives them all the time that SLURM does.
            self._leave_by = math.inf
        elif end in (lifecycle.ENDINGS["preempted"], lifecycle.ENDINGS["time_limit"]) and not self.server.has("killed"):
            self._leave_by = math.inf if self.run.has("hook") else time.monotonic() + CLEANUP_SECONDS
        else:
            self._leave()

    def _batch_host_is_lost(self) -> bool:
        """Say whether the user's own batch script, which started this server, has died with its node."""
        mark, hosts = self.server.read("batch-host") or {}, self.run.load("hosts", Hosts)
        there = [host.url for host in hosts.hosts if host.node == mark.get("node")] if hosts else []
        return bool(processes.silent(there, 3)) and not self._marked_over()

    def _abandon(self) -> None:
        """Act for an owner that died with its machine. SLURM would let the job idle to its limit."""
        self._log("the controller is gone")
        job_id, held_idles = self.server.job_id or "", self._batch_host_is_lost()
        try:
            if (self.server.owns_job or held_idles) and self.server.has("requeue") and not self._marked_over():
                lifecycle.requeue(self.server, job_id, slurm.restart_count())
            else:
                if held_idles:
                    slurm.cancel(job_id)
                end = self.run.load("end", End) or End("FAILED", "the controller's machine was lost")
                lifecycle.kill(self.server, end, patience=0)
        except slurm.SlurmMissing:
            self._log("SLURM's commands are not here, so the daemons stop, and the job's script with them")
        except slurm.SlurmError as error:
            self._log(f"{error}; trying again")
            return
        self._leave_by = 0

    def _end_if_last(self) -> None:
        """Record the end. If a daemon has died, srun may have too, and then nothing else would end the job."""
        hosts = self.run.load("hosts", Hosts)

        def unaccounted() -> list[HostRecord]:
            left = self.run.names()
            return [host for rank, host in enumerate(hosts.hosts) if f"left-{rank}" not in left]

        if any(processes.answers(host.url) for host in unaccounted()):
            return
        end = End("SUCCEEDED", "it was shut down")
        self.run.end(end)
        if self.server.owns_job and not processes.wait_for(lambda: not unaccounted(), 2):
            with contextlib.suppress(slurm.SlurmError):
                lifecycle.kill(self.server, end, patience=0)
