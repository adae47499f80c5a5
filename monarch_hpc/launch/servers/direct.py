"""Servers that need no queue: on this machine, and on nodes that the user already holds."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from dataclasses import replace

from monarch_hpc.components import options
from monarch_hpc.components.jobspec import JobSpec
from monarch_hpc.components.meshes import DEFAULT_MESH, MeshRequest, format_meshes
from monarch_hpc.errors import UsageError
from monarch_hpc.launch import processes, slurm, store
from monarch_hpc.launch.servers.checks import check
from monarch_hpc.launch.slurm import sbatch
from monarch_hpc.launch.store import LOCAL, SERVER_VARIABLE, SLURM, End, Server, ServerRecord, status
from monarch_hpc.runtime.base import inheritance, keys

MAX_LOCAL_HOSTS = 256


def _new_local() -> Server:
    """Return the place for a new local server. Every plain run makes one, so old ones that have ended are deleted."""
    for old in store.servers(LOCAL):
        with contextlib.suppress(OSError, UsageError):
            if time.time() - old.path.stat().st_mtime > store.KEEP_SECONDS and not status.live(old.handle):
                shutil.rmtree(old.path)
    return Server.at(LOCAL, f"m{os.urandom(4).hex()}")


def _reap(child: subprocess.Popen[bytes], server: Server) -> None:
    """Wait for `child` in the background. If it ends before the server is ready, that has failed."""

    def wait() -> None:
        child.wait()
        if server.path.is_dir() and not server.last_run().has("hosts"):
            server.last_run().end(End("FAILED", "its daemons did not start"))

    with processes.signals_held():  # The thread inherits this, which leaves signals to the main thread.
        threading.Thread(target=wait, name="monarch-reaper", daemon=True).start()


def _register(server: Server, spec: JobSpec) -> tuple[JobSpec, str]:
    log = str(server.path / "job.log")
    server.register(ServerRecord.of(spec, log))
    return replace(spec, handle=server.handle), log


def _bash(server: Server, script: str) -> list[str]:
    """Return a command that runs `script` from a file: setup lines may hold secrets, and anyone can list commands."""
    path = server.path / "start.sh"
    path.write_bytes(os.fsencode(script))
    return ["bash", str(path)]


def start_local(spec: JobSpec) -> Server:
    """Start one daemon for each host of the job. They share this machine's cores."""
    if (hosts := spec.hosts) > MAX_LOCAL_HOSTS:
        raise UsageError(f"One machine simulates at most {MAX_LOCAL_HOSTS} hosts, not {hosts}. Did you mean -s slurm?")
    check(spec)
    server = _new_local()
    spec, log = _register(server, spec)
    cpus = max(1, len(os.sched_getaffinity(0)) // hosts)
    env = {"MONARCH_CPUS": str(cpus), **os.environ, **spec.variables(), "MONARCH_HOME": str(keys.home())}
    env[inheritance.STARTED_WITH] = inheritance.checksums()
    verbs = [["serve", f"--replica={server.id}/{m.name}/{index}"] for m in spec.meshes for index in range(m.hosts)]
    setup = _bash(server, f'set -e\n{spec.options["setup"]}\nexec "$@"\n') if "setup" in spec.options else []
    for verb in [*verbs, spec.script_verb()] if spec.script else verbs:
        child = processes.detach([*setup, *spec.to_argv(), *verb], log, env)
        server.run(0).add_process(child.pid)
        _reap(child, server)
    return server


@store.writing()
def register_script(name: str = "") -> Server:
    """List a script that runs on this machine alone, so that `monarch logs` and `kill` can find it."""
    server = _new_local()
    name = name or os.path.basename(sys.argv[0]) or "python"
    server.register(ServerRecord(name, format_meshes([MeshRequest(DEFAULT_MESH, 1)]), attachable=False))
    server.run(0).add_process(os.getpid())
    server.run(0).write("hosts", {"hosts": [], "ranks_from": "local"})
    return server


def held_nodes() -> list[int]:
    """Return the node count of each component of the allocation around this process; none if there is none."""
    if "SLURM_JOB_ID" not in os.environ or SERVER_VARIABLE in os.environ:
        return []
    groups = [f"_HET_GROUP_{index}" for index in range(int(os.environ.get("SLURM_HET_SIZE") or 0))] or [""]
    counts = [os.environ.get(f"SLURM_JOB_NUM_NODES{group}") for group in groups]
    return [int(count) for count in counts if count] or _adopted_into(os.environ["SLURM_JOB_ID"])


@functools.cache
def _adopted_into(job_id: str) -> list[int]:
    """An ssh login to a node of one's job gets the job's id, and none of its other variables."""
    try:
        if (job := slurm.job(job_id)) and job.state == "RUNNING":
            return [len(slurm.hostnames(job.nodes))]
        why = "it is not a running job of yours"
    except slurm.SlurmError as error:
        why = str(error).rstrip(".")
    status.say(f"using this machine alone. SLURM_JOB_ID names job {job_id}, but {why}.")
    return []


def mention_login_node() -> None:
    if slurm.is_login_node():
        status.say(
            f"there is no SLURM job around this script, so all its hosts are this machine, {socket.gethostname()}. "
            "For compute nodes, use `monarch run -s slurm`, salloc or sbatch."
        )


def _leave_to_first_task() -> None:
    """`srun python train.py` starts the script once for each task, and each would drive all the nodes."""
    if (tasks := slurm.step_tasks()) <= 1:
        return
    is_first, started = os.environ["SLURM_PROCID"] == "0", f"srun has started this script {tasks} times"
    if seconds := slurm.wait_time():
        raise SystemExit(
            f"monarch: {started}, but one drives all the nodes, and this site's WaitTime would end it {seconds} s "
            "after the others. Remove srun from that line, or write `srun --nodes=1 --ntasks=1`."
            if is_first
            else 1
        )
    if not is_first:
        raise SystemExit(0)
    status.say(f"{started}. The first task drives all the nodes, and the others end here. The line needs no srun.")


def _fit_to_held_nodes(spec: JobSpec) -> JobSpec:
    """Lay out the meshes, if they fit beside the spares. If the user named none, one takes all the rest."""
    held = sum(held_nodes())
    spec = replace(spec, meshes=spec.meshes or [MeshRequest(DEFAULT_MESH, max(1, held - spec.spares))])
    if (wanted := spec.hosts + spec.spares) > held:
        raise UsageError(
            f"The meshes need {wanted} nodes, but job {os.environ['SLURM_JOB_ID']} holds {held}. "
            "Ask for fewer, or add -s slurm to submit a new job."
        )
    return spec.laid_out()


def start_held(spec: JobSpec) -> Server:
    """Start the daemons as a step of the allocation around this process."""
    spec = replace(_fit_to_held_nodes(spec), options=options.resolve(spec.options))
    _leave_to_first_task()
    check(spec)
    server = Server.at(SLURM, f"{os.environ['SLURM_JOB_ID']}.{os.urandom(3).hex()}")
    spec, log = _register(server, spec)
    if slurm.is_in_batch_script():
        server.write("batch-host", {"node": os.environ["SLURMD_NODENAME"]})
    counts: list[int] = []
    for held in held_nodes():
        counts.append(min(held, spec.hosts - sum(counts)))
    mpi = spec.options.get("mpi") or slurm.mpi_plugin()
    script = sbatch.render_step(spec, str(keys.home()), [count for count in counts if count], mpi)
    srun = processes.detach(_bash(server, script), log)
    server.run(0).add_process(srun.pid)
    _reap(srun, server)
    return server
