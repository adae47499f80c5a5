"""Jobs: a description of named host meshes, which a script starts or finds again by itself."""

from __future__ import annotations

import abc
import json
import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from monarch_hpc.actor import this_host
from monarch_hpc.components import options
from monarch_hpc.components.jobspec import JobSpec
from monarch_hpc.components.meshes import MeshRequest, parse_meshes
from monarch_hpc.errors import UsageError
from monarch_hpc.extension import process
from monarch_hpc.launch import run, store
from monarch_hpc.launch.client import claims, connect
from monarch_hpc.launch.client.connect import JobState
from monarch_hpc.launch.servers import lifecycle
from monarch_hpc.launch.slurm import outputs
from monarch_hpc.launch.store import JOB_CACHE, LOCAL, SLURM, DamagedRecord, status


def _meshes(counts: Mapping[str, int]) -> list[MeshRequest]:
    if not counts:
        raise UsageError("The job has no meshes. Give it one, such as {'trainers': 2}.")
    return parse_meshes(f"{name}:{count}" for name, count in counts.items())


def _notes(path: Path) -> Path:
    """Return the folder that notes every live job of the cache `path`, which itself names only the latest."""
    return path.with_name(f"{path.name}.d")


def _noted(path: Path) -> list[tuple[JobTrait, status.Status]]:
    """Return the cache's live jobs, the latest first, and forget those that have ended."""
    found: dict[str | None, tuple[JobTrait, status.Status | None]] = {}
    for note in [path, *sorted(_notes(path).glob("*.json"))]:
        try:
            cached = job_load(note)
        except FileNotFoundError:
            continue
        except UsageError as error:
            status.say(f"{error} Its job is left as it is.")
            continue
        if cached._handle not in found:
            found[cached._handle] = cached, status.live(cached._handle)
        if not (current := found[cached._handle][1]) and note != path:
            note.unlink(missing_ok=True)
        elif current and note == path:  # It may come from `dump`, or from a version that kept no folder.
            cached._note(path)
    return [(cached, current) for cached, current in found.values() if current]


class JobTrait(abc.ABC):
    """A job's workers outlive the script, until `kill()` or their meshes' `shutdown()`."""

    _start_timeout: float | None = None

    def __init__(self, **arguments: Any) -> None:
        self._arguments = json.loads(json.dumps(arguments, default=os.fspath))  # As a job file has them.
        self._handle: str | None = None
        self._loaded = False

    @abc.abstractmethod
    def _job_spec(self) -> JobSpec:
        """Return the hosts to ask for."""

    @property
    def active(self) -> bool:
        return status.live(self._handle) is not None

    def apply(self, client_script: str | None = None) -> None:
        """Start the job unless it is running. With a script, the job runs that and ends with it."""
        if self.active:
            return
        spec = self._job_spec()
        try:
            server = run.submit_batch(spec, [os.fspath(client_script)]) if client_script else run.start(spec)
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
            current = status.find(self._handle)
            with claims.waiting(current.server):  # Before the note, through which other scripts learn of the job.
                if cached_path:
                    self._note(Path(cached_path))
                    self.dump(cached_path)
                process.start()  # This controller's own daemon starts during the wait.
                ready = status.wait_until_ready(current, self._start_timeout)
        except TimeoutError as error:
            ended = self._end(unless_shared=True)
            raise RuntimeError(f"{error} It has been cancelled." if ended else str(error)) from None
        except (KeyboardInterrupt, OSError):
            if fresh:
                self._end(unless_shared=True)
            raise
        return connect.attach(ready)

    def _surrounding_batch(self) -> status.Status | None:
        """Return the server whose batch script this is, if it has this job's meshes."""
        around = status.live(os.environ.get(store.SERVER_VARIABLE))
        if not around or not around.record.batch:
            return None
        held = {mesh.name: mesh.hosts for mesh in around.record.layout()}
        return around if all(held.get(mesh.name) == mesh.hosts for mesh in self._job_spec().meshes) else None

    def _note(self, path: Path) -> None:
        self.dump(_notes(path) / (re.sub(r"\W+", "-", self._handle or "") + ".json"))

    def _adopt(self, path: Path) -> None:
        """Take over a live and equal job of the cache. If there is none, end its other jobs that are not in use."""
        noted = _noted(path)
        for cached, current in noted:
            if not current.record.batch and (type(cached), cached._arguments) == (type(self), self._arguments):
                self._handle = cached._handle
                return
        for cached, current in noted:
            if claims.in_use(current):
                status.say(f"{current.server.handle} is in use, so it stays beside the new job.")
            else:
                cached.kill()

    def kill(self) -> None:
        """End the workers and their procs. That is no fault.

        If another script's equal job has the same workers, this ends only this script's procs, and the last script's
        `kill()` ends the workers. A job from `job_load` or `job_loads` always ends.
        """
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

    def _content(self) -> dict[str, Any]:
        kind = next(name for name, known in _KINDS.items() if isinstance(self, known))
        return {"kind": kind, "spec": self._arguments, "handle": self._handle}

    def dumps(self) -> bytes:
        return json.dumps({"format": store.FORMAT, **self._content()}).encode()

    def dump(self, path: str | os.PathLike[str]) -> None:
        store.write_json(Path(path), self._content())


class ProcessJob(JobTrait):
    """One local daemon for each host of `{name: count}`, with `env` added to its environment."""

    def __init__(self, meshes: Mapping[str, int], env: Mapping[str, str] | None = None) -> None:
        super().__init__(meshes=dict(meshes), env=dict(env or {}))

    def _job_spec(self) -> JobSpec:
        meshes = _meshes(self._arguments["meshes"])
        return JobSpec("process_job", LOCAL, meshes, env={mesh.name: self._arguments["env"] for mesh in meshes})


class LocalJob(JobTrait):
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
        return JobState({name: this_host() for name in self._arguments["hosts"]})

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
        super().__init__(**{**arguments, **cfg, "meshes": dict(meshes)})
        self._start_timeout = job_start_timeout
        options.clean(cfg)
        self._cfg_keys = list(cfg)

    def add_mesh(self, name: str, num_nodes: int) -> None:
        if self.active:
            raise RuntimeError("The job has started, so it cannot take another mesh. Call kill() first.")
        self._arguments["meshes"][name] = num_nodes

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


_KINDS: dict[str, type[JobTrait]] = {kind.__name__: kind for kind in (LocalJob, ProcessJob, SlurmJob)}


def _restored(data: bytes | str, origin: Path) -> JobTrait:
    content = store.parse_json(data, origin)
    try:
        job = _KINDS[content["kind"]](**content["spec"])
        job._handle = content["handle"] and str(content["handle"])
        job._loaded = True
    except (KeyError, TypeError, ValueError):
        raise DamagedRecord(origin) from None
    return job


def job_loads(data: bytes | str) -> JobTrait:
    return _restored(data, Path("given to job_loads"))


def job_load(path: str | os.PathLike[str] = JOB_CACHE) -> JobTrait:
    return _restored(Path(path).read_bytes(), Path(path))
