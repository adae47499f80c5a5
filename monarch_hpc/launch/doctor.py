"""`monarch doctor`: try everything that a job needs of a site, on a small job."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import resource
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from monarch_hpc import config
from monarch_hpc.actor import Actor, ActorError, HostMesh, ProcMesh, SupervisionError, endpoint
from monarch_hpc.components import options
from monarch_hpc.components.jobspec import JobSpec
from monarch_hpc.components.meshes import MeshRequest
from monarch_hpc.errors import UsageError
from monarch_hpc.extension.allocation import host_facts
from monarch_hpc.launch import processes, run, slurm
from monarch_hpc.launch.client import connect
from monarch_hpc.launch.servers import direct
from monarch_hpc.launch.slurm import site_checks
from monarch_hpc.launch.slurm.site_checks import Finding
from monarch_hpc.launch.store import SLURM, End, Hosts, status
from monarch_hpc.rdma.backends import agents
from monarch_hpc.runtime.base import keys, network
from monarch_hpc.spmd import setup_torch_elastic_env

_GLOO_SECONDS = 60
# ulimit's flags, with the least that a long training needs.
_LIMITS = {
    "-t": (resource.RLIMIT_CPU, 1 << 25),
    "-v": (resource.RLIMIT_AS, 1 << 40),
    "-u": (resource.RLIMIT_NPROC, 2048),
}


class _SiteProbe(Actor):
    @endpoint
    def own_name(self) -> tuple[str, list[str]]:
        return socket.gethostname(), network.resolve(socket.gethostname())

    @endpoint
    def reaches(self, url: str) -> bool:
        return processes.answers(url)

    @endpoint
    def low_limits(self) -> list[str]:
        return [flag for flag, (kind, least) in _LIMITS.items() if 0 <= resource.getrlimit(kind)[0] < least]

    @endpoint
    def cores(self) -> tuple[int, int]:
        """Return how many this proc may run on, and how many the job has here."""
        given = min(int(os.environ.get("SLURM_CPUS_ON_NODE") or 1), os.cpu_count() or 1)
        return len(os.sched_getaffinity(0)), given

    @endpoint
    def faster_interface(self, ips: list[str]) -> str | None:
        return next((network.faster_interface(ip) for ip in ips if ip in network.own_ips()), None)

    @endpoint
    def rdma_adapters(self) -> list[str]:
        """Return those with a port that is up."""
        states = Path("/sys/class/infiniband").glob("*/ports/*/state")
        return sorted({state.parts[-4] for state in states if "ACTIVE" in state.read_text()})

    @endpoint
    def has_nixl(self) -> bool:
        return bool(agents.package())

    @endpoint
    def slurm_trouble(self) -> str:
        try:
            slurm.job(os.environ["SLURM_JOB_ID"])
        except slurm.SlurmError as error:
            return "there is no squeue" if isinstance(error, slurm.SlurmMissing) else str(error)
        return ""

    @endpoint
    def all_reduce(self) -> int | None:
        if importlib.util.find_spec("torch") is None:
            return None
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo", timeout=timedelta(seconds=_GLOO_SECONDS))
        total = torch.ones(1)
        dist.all_reduce(total)
        dist.destroy_process_group()
        return int(total)


def _which_monarch() -> Finding:
    """Ask a new Python, as a user's program would."""
    find = "import monarch; print(monarch.__name__, monarch.__path__[0])"
    done = subprocess.run([sys.executable, "-c", find], capture_output=True, text=True, cwd="/")
    name, _, folder = done.stdout.strip().rpartition("\n")[2].partition(" ")
    if name == "monarch_hpc":
        return Finding("ok", "import", "`import monarch` gives monarch-hpc")
    if name:
        detail = f"`import monarch` gives torchmonarch, from {folder}"
        return Finding("note", "import", detail, "For monarch-hpc, export MONARCH_USE_HPC=1 or uninstall torchmonarch.")
    detail = f"`import monarch` fails: {done.stderr.strip().rpartition(chr(10))[2]}"
    return Finding("note", "import", detail, "Install monarch-hpc with pip, or export MONARCH_USE_HPC=1 if it is.")


def _site(chosen: options.Options) -> Iterator[Finding]:
    if missing := [name for name in ("sbatch", "srun", "squeue", "scancel", "scontrol") if not shutil.which(name)]:
        fix = "Run this on a login node, or load your site's SLURM module."
        yield Finding("FAIL", "slurm", f"not on the path: {', '.join(missing)}", fix)
        return
    try:
        slurm.queue()
        yield from site_checks.findings(chosen)
    except slurm.SlurmError as error:
        yield Finding("FAIL", "slurm", str(error), "Check `scontrol ping`, and tell your site if it stays down.")


def _mpi(hosts: Hosts) -> Iterator[Finding]:
    if hosts.ranks_from == "mpi":
        yield Finding("ok", "mpi", "MPI gave the ranks")
    elif hosts.ranks_from == "slurm":
        detail = f"MPI is absent or wrong, so SLURM's variables gave the ranks ({hosts.why_not_mpi})"
        yield Finding("note", "mpi", detail, "None is needed. For MPI, `pip install mpich`.")


def _outbound(hosts: Hosts) -> Finding:
    urls = processes.silent([host.url for host in hosts.hosts])
    if silent := [f"{host.hostname} ({host.url})" for host in hosts.hosts if host.url in urls]:
        fix = "Set -cfg interface=NAME or -cfg ports=FIRST-LAST to what the site allows, or use `monarch run --batch`."
        return Finding("FAIL", "outbound", f"this machine cannot reach {', '.join(silent[:4])}", fix)
    return Finding("ok", "outbound", f"this machine reaches {', '.join(host.hostname for host in hosts.hosts[:8])}")


def _requeue(probes: Any) -> Finding:
    if trouble := max(probes.slurm_trouble.call().get().values()):
        detail = f"on the nodes, {trouble}, so a batch job can save, but can neither requeue nor cancel itself"
        return Finding("note", "requeue", detail, "Mount SLURM's commands, its configuration and munge in the wrapper.")
    return Finding("ok", "requeue", "SLURM answers on the nodes, so a batch job can requeue itself")


def _resources(probes: Any) -> Iterator[Finding]:
    if low := sorted({flag for flags in probes.low_limits.call().get().values() for flag in flags}):
        detail = f"procs have a low `ulimit {' '.join(low)}`. SLURM passes the limits of a login node on to its jobs"
        yield Finding("note", "limits", detail, "Add --sbatch=--propagate=NONE.")
    else:
        yield Finding("ok", "limits", "no ulimit on CPU time, address space or threads is in the way")
    if bound := [counts for counts in probes.cores.call().get().values() if counts[0] < counts[1]]:
        detail = "procs can run on only {} of the job's {} cores on a host".format(*bound[0])
        yield Finding("note", "cores", detail, "Look for taskset or numactl in the wrapper, or ask your site.")
    else:
        yield Finding("ok", "cores", "procs can run on all the job's cores")


def _network(probes: Any, hosts: Hosts) -> Iterator[Finding]:
    names = probes.own_name.call().get().values()
    if named_badly := [name for name, ips in names if not any(map(network.is_routable, ips))]:
        detail = f"{', '.join(named_badly[:4])}: the hostname resolves to loopback or to nothing, so IPs are used"
        yield Finding("note", "hostnames", detail, "None is needed.")
    else:
        yield Finding("ok", "hostnames", "every host's name resolves to an address that peers can use")
    ips = [processes.ip_and_port(host.url)[0] for host in hosts.hosts]
    if faster := next(filter(None, probes.faster_interface.call(ips).get().values()), None):
        detail = f"calls, buffers and gloo use the network of {ips[0]}, but the nodes also have the faster {faster}"
        yield Finding("note", "interface", detail, f"Add -cfg interface={faster}, if this machine can reach that too.")
    else:
        yield Finding("ok", "interface", "the nodes have no faster network than the one in use")
    ip = network.reachable_ip(toward=ips[0])
    with socket.create_server((ip, 0), family=socket.AF_INET6 if ":" in ip else socket.AF_INET) as listener:
        reached = probes.reaches.call(f"tcp://{network.join_port(ip, listener.getsockname()[1])}").get().values()
    if all(reached):
        yield Finding("ok", "inbound", "the nodes can connect to this machine")
    else:
        yield Finding("note", "inbound", "inbound connections to this machine are blocked", "None is needed.")


def _rdma(probes: Any) -> Iterator[Finding]:
    adapters = sorted({name for names in probes.rdma_adapters.call().get().values() for name in names})
    install = "" if all(probes.has_nixl.call().get().values()) else "`pip install nixl`"
    if config.read_variables().get("rdma_backend") == "nixl":
        if install:
            yield Finding("FAIL", "rdma", "rdma_backend is nixl, but a node has no NIXL", f"{install}.")
        else:
            yield Finding(
                "ok", "rdma", f"RDMABuffer uses NIXL, and the nodes have {', '.join(adapters) or 'no adapter'}"
            )
    elif adapters:
        fix = " and ".join(filter(None, [install, "export MONARCH_RDMA_BACKEND=nixl"]))
        detail = f"the nodes have {', '.join(adapters[:4])}, but RDMABuffer uses TCP"
        yield Finding("note", "rdma", detail, f"If you trust all who can reach the nodes, {fix}. NIXL admits anyone.")


def _gloo(procs: ProcMesh) -> Finding:
    fix = "Set -cfg interface=NAME, or export GLOO_SOCKET_IFNAME, to an interface that joins the nodes."
    try:
        setup_torch_elastic_env(procs)
        sums = procs.spawn("gloo", _SiteProbe).all_reduce.call().get(2 * _GLOO_SECONDS).values()
    except (ActorError, SupervisionError, TimeoutError) as error:
        return Finding("FAIL", "gloo", str(getattr(error, "exception", error)).partition("\n")[0], fix)
    if None in sums:
        return Finding("note", "gloo", "torch is not installed on the hosts", "`pip install torch` to train.")
    if set(sums) != {len(sums)}:
        return Finding("FAIL", "gloo", f"an all-reduce of {len(sums)} ones gave {sums}", fix)
    return Finding("ok", "gloo", f"an all-reduce across {len(sums)} hosts gave the right sum")


def _versions(mesh: HostMesh) -> Finding:
    facts = host_facts(mesh).get()
    found = sorted({f"Python {host.python}, monarch-hpc {host.version}" for host in facts})
    return Finding("ok", "versions", f"{'; '.join(found)}; {facts[0].cpus} CPUs and {facts[0].gpus} GPUs per host")


def _with_server(ready: status.Status) -> Iterator[Finding]:
    assert ready.hosts
    yield Finding("ok", "store", f"{keys.home()} is private, and every host sees it")
    yield from _mpi(ready.hosts)
    yield (route := _outbound(ready.hosts))
    if route.verdict == "FAIL":
        return
    try:
        state = connect.attach(ready)
    except (RuntimeError, UsageError) as error:
        fix = "Use one Python and one monarch-hpc everywhere; -cfg python=PATH picks the nodes'."
        yield Finding("FAIL", "versions", str(error), fix)
        return
    for name in state:
        yield _versions(state[name])
        procs = state[name].spawn_procs(name="doctor")
        if ready.server.job_id:
            probes = procs.spawn("probes", _SiteProbe)
            yield from _network(probes, ready.hosts)
            yield from _rdma(probes)
            yield from _resources(probes)
            yield _requeue(probes)
        yield _gloo(procs)
    connect.release(ready.server)


def examine(spec: JobSpec) -> Iterator[Finding]:
    """Yield findings as they come. A failure may rule out the checks that would follow."""
    held = spec.scheduler is None and direct.held_nodes()
    findings = list(_site(options.resolve(spec.options))) if spec.scheduler == SLURM or held else []
    yield from (*findings, _which_monarch())
    if findings and findings[-1].verdict == "FAIL":
        return
    if not held:
        spec = replace(spec, meshes=spec.meshes or [MeshRequest("doctor", 2)])
    if spec.scheduler == SLURM:  # Small and short, so that it waits little in the queue.
        small = {"time": "10", "cpus_per_task": "1"}
        unset = {key: value for key, value in small.items() if key not in options.resolve({})}
        spec = replace(spec, options={**unset, **spec.options})
    with contextlib.ExitStack() as stack:
        try:
            ready = status.wait_until_ready(run.start_owned(spec, stack))
        except OSError as error:
            yield Finding("FAIL", "store", str(error), "Free some space, or export MONARCH_HOME=A_SHARED_FOLDER")
            return
        except (UsageError, status.ServerEnded) as error:
            unshared = "MONARCH_HOME" in str(error)
            fix = "export MONARCH_HOME=A_SHARED_FOLDER" if unshared else "Give the -cfg options that your site needs."
            yield Finding("FAIL", "store" if unshared else "job", str(error), fix)
            return
        yield from _with_server(ready)
        ready.server.last_run().end(End("SUCCEEDED", "the checks are done"))
