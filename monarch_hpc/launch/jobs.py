"""Jobs: a description of named host meshes, which a script starts or finds again by itself."""

from __future__ import annotations

import abc
import json
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from monarch_hpc.actor.host_mesh import host_facts, this_host
from monarch_hpc.components.meshes import Mesh, parse_meshes
from monarch_hpc.errors import UsageError
from monarch_hpc.launch import connect, lifecycle, outputs, remote, run, status, store
from monarch_hpc.launch.connect import JobState
from monarch_hpc.launch.status import Status
from monarch_hpc.launch.store import JOB_CACHE, LOCAL, SLURM, DamagedRecord
from monarch_hpc.runtime.execution import context


def _meshes(counts: Mapping[str, int]) -> list[Mesh]:
    if not counts:
        raise UsageError("The job has no meshes. Give it one, such as {'trainers': 2}.")
    return parse_meshes(f"{name}:{count}" for name, count in counts.items())


def _in_use(current: Status) -> bool:
    """Say whether a batch script or another controller depends on the server."""
    if current.record.batch or connect.is_attached(current.server):
        return True
    if current.state == "PENDING":
        return False
    facts = [connect.wait(host_facts(mesh), None) for mesh in remote.meshes_of(current)]
    return any(host.controllers > 1 for mesh in facts for host in mesh)


class JobTrait(abc.ABC):
    """A job's workers outlive the script, until `kill()` or their meshes' `shutdown()`."""

    _start_timeout: float | None = None

    def __init__(self, **spec: Any) -> None:
        self._spec = json.loads(json.dumps(spec, default=os.fspath))  # The constructor's arguments.
        self._handle: str | None = None

    @abc.abstractmethod
    def _request(self) -> run.Request:
        """Return the hosts to ask for."""

    @property
    def active(self) -> bool:
        return status.live(self._handle) is not None

    def apply(self, client_script: str | None = None) -> None:
        """Start the job unless it is running. With a script, the job runs that and ends with it."""
        if self.active:
            return
        request = self._request()
        try:
            server = run.submit_batch(request, [os.fspath(client_script)]) if client_script else run.start(request)
        except UsageError as error:
            raise RuntimeError(f"The job did not start. {error}") from None
        self._handle = server.handle

    def state(self, cached_path: str | None = JOB_CACHE) -> JobState:
        """Start the job if need be, wait for it, and return its meshes.

        Args:
            cached_path: Where the job is noted, so that a rerun with an equal job skips the queue.
        """
        if (around := self._surrounding_batch()) is not None:
            return connect.attach(around)
        if cached_path and not self.active:
            self._adopt(Path(cached_path))
        fresh = not self.active
        self.apply()
        try:
            if cached_path:
                self.dump(cached_path)
            context.current()  # This controller's own daemon starts during the wait.
            ready = status.wait_until_ready(status.find(self._handle), self._start_timeout)
        except TimeoutError as error:
            self.kill()
            raise RuntimeError(f"{error} It has been cancelled.") from None
        except (KeyboardInterrupt, OSError):
            if fresh:
                self.kill()
            raise
        return connect.attach(ready)

    def _surrounding_batch(self) -> Status | None:
        """Return the server whose batch script this is, if it has this job's meshes."""
        around = status.live(os.environ.get(store.SERVER_VARIABLE))
        if not around or not around.record.batch:
            return None
        held = {mesh.name: mesh.hosts for mesh in around.record.layout()}
        return around if all(held.get(mesh.name) == mesh.hosts for mesh in self._request().meshes) else None

    def _adopt(self, path: Path) -> None:
        """Take over the job noted at `path` if it is live and equal. End one that is not equal, unless it is in use."""
        try:
            cached = job_load(path)
        except FileNotFoundError:
            return
        except UsageError as error:
            status.say(f"{error} Starting a new job.")
            return
        current = status.live(cached._handle)
        if current and not current.record.batch and (type(cached), cached._spec) == (type(self), self._spec):
            self._handle = cached._handle
        elif current and _in_use(current):
            status.say(f"{current.server.handle} is in use, so it keeps running beside the new job.")
        else:
            cached.kill()

    def kill(self) -> None:
        """End the workers and their procs. That is no fault."""
        if current := status.live(self._handle):
            connect.release(current.server)
            lifecycle.kill(current.server)
        self._handle = None

    def _content(self) -> dict[str, Any]:
        kind = next(name for name, known in _KINDS.items() if isinstance(self, known))
        return {"kind": kind, "spec": self._spec, "handle": self._handle}

    def dumps(self) -> bytes:
        return json.dumps({"format": store.FORMAT, **self._content()}).encode()

    def dump(self, path: str | os.PathLike[str]) -> None:
        store.write_json(Path(path), self._content())


class ProcessJob(JobTrait):
    """One local daemon for each host of `{name: count}`, with `env` added to its environment."""

    def __init__(self, meshes: Mapping[str, int], env: Mapping[str, str] | None = None) -> None:
        super().__init__(meshes=dict(meshes), env=dict(env or {}))

    def _request(self) -> run.Request:
        return run.Request("process_job", LOCAL, _meshes(self._spec["meshes"]), env=self._spec["env"])


class LocalJob(JobTrait):
    """Every name is `this_host()`."""

    def __init__(self, hosts: Sequence[str] = ("hosts",)) -> None:
        super().__init__(hosts=[hosts] if isinstance(hosts, str) else list(hosts))
        self._applied = False

    def _request(self) -> run.Request:
        return run.Request("local_job", LOCAL)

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
        return JobState({name: this_host() for name in self._spec["hosts"]})

    def kill(self) -> None:
        super().kill()
        self._applied = False


class SlurmJob(JobTrait):
    """One SLURM job, whose nodes are dealt to `meshes` in order.

    Args:
        python_exe: The interpreter on the nodes; by default this one.
        slurm_args: `#SBATCH` options, such as `--reservation=NAME`.
        monarch_port: The port that daemons try first; by default a free one.
        log_dir: Where the job's output goes; by default the working directory.
        job_start_timeout: The seconds that `state()` waits before it cancels the job; by default no limit.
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
        gpus_per_node: int | None = None,
        cpus_per_task: int | None = None,
        mem: str | None = None,
        job_start_timeout: float | None = None,
        account: str | None = None,
        qos: str | None = None,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        super().__init__(**{**arguments, "meshes": dict(meshes)})
        self._start_timeout = job_start_timeout

    def add_mesh(self, name: str, num_nodes: int) -> None:
        if self.active:
            raise RuntimeError("The job has started, so it cannot take another mesh. Call kill() first.")
        self._spec["meshes"][name] = num_nodes

    def _request(self) -> run.Request:
        spec = self._spec
        log_dir = os.path.abspath(spec["log_dir"] or ".")
        os.makedirs(log_dir, exist_ok=True)
        extra = [spec["slurm_args"]] if isinstance(spec["slurm_args"], str) else spec["slurm_args"]
        cfg = {key: spec[key] for key in ("partition", "account", "qos", "gpus_per_node", "cpus_per_task", "mem")}
        cfg["time"], cfg["python"] = spec["time_limit"], spec["python_exe"]
        cfg["sbatch"] = [
            shlex.quote(f"--output={outputs.pattern(log_dir, 'slurm_%j.out')}"),
            f"--ntasks-per-node={spec['ntasks_per_node']}",
            "--exclusive" if spec["exclusive"] else "--exclusive=",
            *(flag.removeprefix("#SBATCH") for flag in extra),
        ]
        return run.Request(spec["job_name"], SLURM, _meshes(spec["meshes"]), cfg=cfg, port=spec["monarch_port"])


_KINDS: dict[str, type[JobTrait]] = {kind.__name__: kind for kind in (LocalJob, ProcessJob, SlurmJob)}


def _restored(data: bytes | str, origin: Path) -> JobTrait:
    content = store.parse_json(data, origin)
    try:
        job = _KINDS[content["kind"]](**content["spec"])
        job._handle = content["handle"] and str(content["handle"])
    except (KeyError, TypeError, ValueError):
        raise DamagedRecord(origin) from None
    return job


def job_loads(data: bytes | str) -> JobTrait:
    return _restored(data, Path("given to job_loads"))


def job_load(path: str | os.PathLike[str] = JOB_CACHE) -> JobTrait:
    return _restored(Path(path).read_bytes(), Path(path))
