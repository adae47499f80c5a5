"""The jobs whose workers are a server of ours: on SLURM, or on this machine."""

from __future__ import annotations

import abc
import json
import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from monarch_hpc.actor import HostMesh, this_host
from monarch_hpc.components import options
from monarch_hpc.components.jobspec import JobSpec
from monarch_hpc.components.meshes import MeshRequest, parse_meshes
from monarch_hpc.errors import UsageError
from monarch_hpc.extension import process
from monarch_hpc.extension.allocation import local_hosts
from monarch_hpc.job import cache, files
from monarch_hpc.job.trait import JobTrait
from monarch_hpc.launch import run, store
from monarch_hpc.launch.client import claims, connect
from monarch_hpc.launch.client.connect import JobState
from monarch_hpc.launch.servers import lifecycle
from monarch_hpc.launch.slurm import outputs
from monarch_hpc.launch.store import LOCAL, SLURM, contexts, status
from monarch_hpc.launch.store.contexts import JOB_CACHE

_NOT_ON_SLURM = ("out_of_cluster", "attach_to", "bind_to")


def _meshes(counts: Mapping[str, int]) -> list[MeshRequest]:
    if not counts:
        raise UsageError("The job has no meshes. Give it one, such as {'trainers': 2}.")
    return parse_meshes(f"{name}:{count}" for name, count in counts.items())


class ServerJob(JobTrait):
    """Its file holds no code, and its server says whether it is alive and who uses it."""

    _start_timeout: float | None = None
    _ready: status.Status

    def __init__(self, **arguments: Any) -> None:
        self._arguments = json.loads(json.dumps(arguments, default=os.fspath))  # As a job file has them.
        self._handle: str | None = None
        self._loaded = False

    @abc.abstractmethod
    def _job_spec(self) -> JobSpec:
        """Return the hosts to ask for."""

    @property
    def apply_id(self) -> str | None:
        return self._handle

    @property
    def active(self) -> bool:
        return status.live(self._handle) is not None

    def apply(self, client_script: str | None = None) -> None:
        if not self.active:
            self._create(client_script)

    def _create(self, client_script: str | None) -> None:
        spec = self._job_spec()
        try:
            server = run.submit_batch(spec, [os.fspath(client_script)]) if client_script else run.start(spec)
        except UsageError as error:
            raise RuntimeError(f"The job did not start. {error}") from None
        self._handle = server.handle

    def state(self, cached_path: str | None = JOB_CACHE) -> JobState:
        if (around := self._surrounding_batch()) is not None:
            return connect.attach(around)
        path = contexts.job_file(cached_path) if cached_path else None
        if path and not self.active and isinstance(cached := cache.reuse_or_clear(self, path), ServerJob):
            self._handle = cached._handle
        fresh = not self.active
        self.apply()
        try:
            current = status.find(self._handle)
            with claims.waiting(current.server):  # Before the note, through which other scripts learn of the job.
                if path:
                    cache.note(self, path)
                    self.dump(path)
                process.start()  # This controller's own daemon starts during the wait.
                self._ready = status.wait_until_ready(current, self._start_timeout)
        except TimeoutError as error:
            ended = self._end(unless_shared=True)
            raise RuntimeError(f"{error} It has been cancelled." if ended else str(error)) from None
        except (KeyboardInterrupt, OSError):
            if fresh:
                self._end(unless_shared=True)
            raise
        return self._state()

    def _state(self) -> JobState:
        return connect.attach(self._ready)

    def _surrounding_batch(self) -> status.Status | None:
        """Return the server whose batch script this is, if it has this job's meshes."""
        around = status.live(os.environ.get(store.SERVER_VARIABLE))
        if not around or not around.record.batch:
            return None
        held = {mesh.name: mesh.hosts for mesh in around.record.layout()}
        return around if all(held.get(mesh.name) == mesh.hosts for mesh in self._job_spec().meshes) else None

    def can_run(self, spec: JobTrait) -> bool:
        server = status.server_at(self._handle or "")
        if not (isinstance(spec, ServerJob) and server and (record := server.record())) or record.batch:
            return False
        return (self._kind(), self._arguments) == (spec._kind(), spec._arguments)

    def _is_in_use(self) -> bool:
        return bool((current := status.live(self._handle)) and claims.in_use(current))

    def _make_way(self) -> None:
        if self._is_in_use():
            status.say(f"{self._handle} is in use, so it stays beside the new job.")
        else:
            self.kill()

    def kill(self) -> None:
        """End the workers and their procs. That is no fault.

        If another script's equal job has the same workers, this ends only this script's procs, and the last script's
        `kill()` ends the workers. A job from `job_load` or `job_loads` always ends.
        """
        self._kill()

    def _kill(self) -> None:
        self._end(unless_shared=not self._loaded)

    def _end(self, unless_shared: bool) -> bool:
        shared = False
        if current := status.live(self._handle):
            claims.drop(current.server)  # First, so that of two scripts that end together, one finds itself alone.
            shared = unless_shared and claims.held(current)
            connect.release(current.server)
            if shared:
                handle = current.server.handle
                status.say(f"another script uses {handle}, so it stays. `monarch kill {handle}` ends it now.")
            else:
                lifecycle.kill(current.server)
        self._handle = None
        return not shared

    def _kind(self) -> str:
        """Return the name of our class, also for a user's subclass of it."""
        return next(kind.__name__ for kind in reversed(type(self).__mro__) if kind.__name__ in files.KINDS)

    def _on_load(self, handle: str | None) -> None:
        self._handle, self._loaded = handle, True

    def _file_content(self) -> dict[str, Any]:
        return {"kind": self._kind(), "spec": self._arguments, "handle": self._handle}


class ProcessJob(ServerJob):
    """One local daemon for each host of `{name: count}`, with `env` added to its environment."""

    def __init__(self, meshes: Mapping[str, int], env: Mapping[str, str] | None = None) -> None:
        super().__init__(meshes=dict(meshes), env=dict(env or {}))

    def _job_spec(self) -> JobSpec:
        meshes = _meshes(self._arguments["meshes"])
        return JobSpec("process_job", LOCAL, meshes, env={mesh.name: self._arguments["env"] for mesh in meshes})


class LocalJob(ServerJob):
    """Every name is `this_host()`."""

    def __init__(self, hosts: Sequence[str] = ("hosts",)) -> None:
        super().__init__(hosts=[hosts] if isinstance(hosts, str) else list(hosts))
        self._applied = False

    def _job_spec(self) -> JobSpec:
        return JobSpec("local_job", LOCAL)

    @property
    def active(self) -> bool:
        return self._applied or super().active

    def apply(self, client_script: str | None = None) -> None:
        if client_script:
            super().apply(client_script)
        else:
            self._applied = True

    def state(self, cached_path: str | None = JOB_CACHE) -> JobState:
        self.apply()
        return self._state()

    def _state(self) -> JobState:
        return JobState({name: this_host() for name in self._arguments["hosts"]})

    def kill(self) -> None:
        super().kill()
        self._applied = False


class SlurmJob(ServerJob):
    """One SLURM job, whose nodes are dealt to `meshes` in order.

    Args:
        python_exe: The interpreter on the nodes; by default this one.
        slurm_args: `#SBATCH` options, such as `--reservation=NAME`.
        monarch_port: The port that daemons try first; by default a free one.
        log_dir: Where the job's output goes; by default the working directory.
        job_start_timeout: The seconds that `state()` waits before it cancels the job; by default no limit.
        cfg: Any other key of `-cfg`, such as `gres="gpu:a100:4"`, `constraint` or `mem_per_cpu`.
    """

    def __init__(
        self,
        meshes: Mapping[str, int],
        python_exe: str = sys.executable,
        slurm_args: Sequence[str] = (),
        monarch_port: int = 0,
        job_name: str = "monarch_job",
        ntasks_per_node: int = 1,
        time_limit: str | int | None = None,
        partition: str | None = None,
        log_dir: str | None = None,
        exclusive: bool = True,
        gpus_per_node: int | str | None = None,
        cpus_per_task: int | None = None,
        mem: str | None = None,
        job_start_timeout: float | None = None,
        account: str | None = None,
        qos: str | None = None,
        **cfg: Any,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name not in ("self", "__class__", "cfg")}
        if refused := [name for name in _NOT_ON_SLURM if cfg.pop(name, None)]:
            raise UsageError(
                f"SlurmJob has no {refused[0]}. Run the script on a login node, and choose a network with interface=."
            )
        super().__init__(**{**arguments, **cfg, "meshes": dict(meshes)})
        self._start_timeout = job_start_timeout
        options.clean(cfg)
        self._cfg_keys = list(cfg)

    def add_mesh(self, name: str, num_nodes: int) -> None:
        self._change(meshes=self._arguments["meshes"] | {name: num_nodes})

    def share_node(self, tasks_per_node: int, gpus_per_task: int, partition: str) -> None:
        """Ask for part of each node: so many GPUs, with the cores and the memory that the site gives by default."""
        self._change(exclusive=False, gpus_per_node=tasks_per_node * gpus_per_task or None, partition=partition)

    def _change(self, **arguments: Any) -> None:
        if self.active:
            raise RuntimeError("The job has started, so it cannot take another mesh or size. Call kill() first.")
        self._arguments |= arguments

    def _job_spec(self) -> JobSpec:
        given = self._arguments
        log_dir = os.path.abspath(given["log_dir"] or ".")
        os.makedirs(log_dir, exist_ok=True)
        extra = [given["slurm_args"]] if isinstance(given["slurm_args"], str) else given["slurm_args"]
        cfg = {key: given[key] for key in ("partition", "account", "qos", "gpus_per_node", "cpus_per_task", "mem")}
        cfg["time"], cfg["python"] = given["time_limit"], given["python_exe"]
        more = options.clean({key: given[key] for key in self._cfg_keys})
        cfg["sbatch"] = [
            shlex.quote(f"--output={outputs.pattern(log_dir, 'slurm_%j.out')}"),
            f"--ntasks-per-node={given['ntasks_per_node']}",
            "--exclusive" if given["exclusive"] else "--exclusive=",
            *(re.sub(r"""^\s*#SBATCH(.*?)(\s#[^"'\n]*)?$""", r"\1", flag, flags=re.MULTILINE) for flag in extra),
            more.pop("sbatch", ""),
        ]
        meshes = _meshes(given["meshes"])
        return JobSpec(given["job_name"], SLURM, meshes, options=cfg | more, port=given["monarch_port"])


def hosts_from_config(name: str) -> HostMesh:
    """As in Monarch, a placeholder: this host twice, whatever the name. `connect()` gives real hosts."""
    return local_hosts({"hosts": 2})
