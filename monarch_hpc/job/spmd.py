"""Jobs for programs that were written for `torchrun`."""

from __future__ import annotations

import argparse
import os
import shlex
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from monarch_hpc.actor import ActorError, HostMesh, SupervisionError
from monarch_hpc.components import options
from monarch_hpc.components.jobspec import JobSpec, mesh_of_role
from monarch_hpc.components.meshes import parse_meshes
from monarch_hpc.errors import UsageError
from monarch_hpc.extension import meshes
from monarch_hpc.extension.futures import wait
from monarch_hpc.job import cache
from monarch_hpc.job.servers import ServerJob
from monarch_hpc.job.store_job import StoreJob
from monarch_hpc.launch import run
from monarch_hpc.launch import torchrun_flags as flags
from monarch_hpc.launch.client import claims
from monarch_hpc.launch.client.connect import JobState
from monarch_hpc.launch.store import contexts, status
from monarch_hpc.launch.store.contexts import JOB_CACHE
from monarch_hpc.spmd import SPMDActor
from monarch_hpc.torchrun.options import RunOptions, parse

if TYPE_CHECKING:
    from torchx.specs import AppDef

__all__ = ["SPMDJob", "StoreJob", "serve"]

_MESH = "workers"


def _options_of(command: Sequence[str]) -> RunOptions:
    words = [os.fspath(word) for word in command]
    if len(words) == 3 and os.path.basename(words[0]) in ("bash", "sh") and words[1] == "-c":  # As TorchX writes it.
        words = shlex.split(words[2])
    if words[1:3] == ["-m", "torch.distributed.run"]:
        words = ["torchrun", *words[3:]]
    if not words or os.path.basename(words[0]) != "torchrun":
        raise UsageError(f'serve takes a command such as ["torchrun", "--nproc-per-node=2", "train.py"], not {words}.')
    flags.add_arguments(parser := argparse.ArgumentParser(exit_on_error=False))
    words = flags.respelled(words[1:], parser)
    end = words.index("--")
    try:
        chosen = parse(flags.typed(parser.parse_args(words[:end])), words[end + 1 :])
    except argparse.ArgumentError as error:
        raise UsageError(f"The torchrun command is wrong: {error}.") from None
    if not chosen.program.is_python:
        raise UsageError("serve runs a Python script or module. For --no-python, use `monarch torchrun`.")
    return chosen


def _ranks_per_host(asked: int | str, hosts: HostMesh) -> int:
    if isinstance(asked, int):
        return asked
    if not (count := hosts.cpus_per_host if asked == "cpu" else hosts.gpus_per_host) and asked != "auto":
        raise UsageError(f"--nproc-per-node is {asked}, but the hosts have none. Ask for some, or give a number.")
    return count or hosts.cpus_per_host


class SPMDJob(ServerJob):
    """Hosts, in the mesh `workers`, and a `torchrun` command to run on them. `serve` makes one."""

    def __init__(
        self, command: Sequence[str], mesh: str, scheduler: str | None, cfg: Mapping[str, Any], env: Mapping[str, str]
    ) -> None:
        super().__init__(command=list(command), mesh=mesh, scheduler=scheduler, cfg=dict(cfg), env=dict(env))

    def _job_spec(self) -> JobSpec:
        given = self._arguments
        spec = JobSpec(
            "spmd_job", given["scheduler"], parse_meshes(given["mesh"]), 0, given["cfg"], {_MESH: given["env"]}
        )
        return run.with_scheduler(spec, needs_own_job=False)

    def _hold_hosts(self) -> None:
        """Take the idle hosts of an earlier run, whatever its command was, or else ask for new ones."""
        path = contexts.job_file(JOB_CACHE)
        for cached in cache.live_jobs(path):
            if isinstance(cached, SPMDJob) and cached._job_spec() == self._job_spec() and not cached._is_in_use():
                self._handle = cached._handle
                break
        self.apply()
        with claims.waiting(status.find(self._handle).server):
            cache.note(self, path)

    def state(self, cached_path: str | None = JOB_CACHE) -> JobState:
        for cached in cache.live_jobs(contexts.job_file(cached_path)) if cached_path and self.active else ():
            if cached.apply_id != self.apply_id:  # It takes their place in the cache only now.
                cached._make_way()
        return super().state(cached_path)

    def run_spmd(self) -> None:
        """Run the script as `__main__` in fresh procs, and wait for its end. A failure is an `ActorError`."""
        chosen, hosts = _options_of(self._arguments["command"]), self.state(cached_path=None)[_MESH]
        words = [*["-m"] * chosen.program.is_module, chosen.program.script, *chosen.program.args]
        procs = hosts.spawn_procs({"gpus": _ranks_per_host(chosen.nproc_per_node, hosts)}, name=_MESH)
        try:
            ranks = procs.spawn("spmd", SPMDActor)
            address, port = wait(ranks.slice(hosts=0, gpus=0).get_host_port.call_one())
            wait(ranks.main.call(address, chosen.master_port or port, words))
        except BaseException as error:
            wait(meshes.kill(procs, "a rank has failed"))  # The others may wait for it in a collective.
            if isinstance(error, SupervisionError):
                raise ActorError(error, str(error)) from None
            raise
        wait(procs.stop())


def serve(
    appdef: AppDef | Sequence[str], scheduler: str | None = None, scheduler_cfg: Mapping[str, Any] | None = None
) -> SPMDJob:
    """Ask for the hosts of a `torchrun` command, and return a job that can run it again and again.

    Args:
        appdef: The command's words, for one node; or an `AppDef` with one role that runs `torchrun` on its replicas.
        scheduler: "slurm" or "local_cwd". By default, the nodes already held, or else this machine.
        scheduler_cfg: Keys of `-cfg`.
    """
    mesh, env = f"{_MESH}:1", dict[str, str]()
    if isinstance(appdef, Sequence):
        command = shlex.split(appdef) if isinstance(appdef, str) else list(appdef)
        if (_options_of(command).nodes or (1,))[0] > 1:
            raise UsageError("A list of words is for one node. For --nnodes above 1, give an AppDef with such a role.")
    elif len(appdef.roles) != 1:
        raise UsageError(f"serve takes an AppDef with one role, which runs torchrun. This has {len(appdef.roles)}.")
    else:
        role = appdef.roles[0]
        command = [word.replace("${img_root}", os.getcwd()) for word in (role.entrypoint, *role.args)]
        mesh, env = str(mesh_of_role(appdef, role)._replace(name=_MESH)), role.env
        _options_of(command)
    job = SPMDJob(
        command, mesh, scheduler and status.scheduler_named(scheduler), options.clean(scheduler_cfg or {}), env
    )
    job._hold_hosts()
    return job
