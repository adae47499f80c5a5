"""What all jobs have in common, and the base of a user's own kind of job."""

from __future__ import annotations

import abc
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from monarch_hpc.errors import UsageError
from monarch_hpc.job import cache, files
from monarch_hpc.keywords import aliases
from monarch_hpc.launch import store
from monarch_hpc.launch.client.attachments import attachments
from monarch_hpc.launch.client.connect import JobState, release_meshes
from monarch_hpc.launch.store import contexts, status
from monarch_hpc.launch.store.contexts import JOB_CACHE

J = TypeVar("J", bound="JobTrait")
_NO_MOUNTS = "There are no mounts. Use the shared file system, or `hosts.sync_workspace(...)`."


@dataclass
class TelemetryConfig:
    """What Monarch's programs give to `enable_telemetry`. It has no effect."""

    retention_secs: int = 3600
    include_dashboard: bool = False
    dashboard_port: int = 8265
    snapshot_interval_secs: float = 30.0


@dataclass
class MeshAdminConfig:
    """What Monarch's programs give to `enable_admin`. It has no effect."""

    admin_addr: str | None = None


class JobTrait(abc.ABC):
    """A job's workers outlive the script, until `kill()` or their meshes' `shutdown()`.

    For a scheduler of your own, subclass this with `_create`, `_state`, `can_run` and `_kill`. Its attributes are
    pickled once `_create` has returned.
    """

    # These have names that no subclass will take.
    __id: str | None = None
    __cached: JobTrait | None = None  # The job of an earlier run, which serves in this one's place.
    __noted_in: Path | None = None

    @abc.abstractmethod
    def _create(self, client_script: str | None) -> None:
        """Start workers that call `run_worker_loop_forever`."""

    @abc.abstractmethod
    def _state(self) -> JobState:
        """Wait for the workers, and return `JobState({name: attach_to_workers(...)})`."""

    @abc.abstractmethod
    def can_run(self, spec: JobTrait) -> bool:
        """Say whether this job, from an earlier run, is still alive and can serve in the place of `spec`."""

    @abc.abstractmethod
    def _kill(self) -> None:
        """End the workers."""

    @property
    def apply_id(self) -> str | None:
        """A name for what was started."""
        return self.__id

    @property
    def active(self) -> bool:
        return self.__id is not None and files.running().has(self.__id)

    def apply(self, client_script: str | None = None) -> None:
        """Start the job unless it is running. With a script, the job runs that and ends with it."""
        if self.active:
            return
        self.__id = self.__cached = self.__noted_in = None
        with store.writing():  # First, so that a full store leaves no workers behind.
            files.running().write(id := os.urandom(8).hex())
        try:
            self._create(client_script)
        except BaseException:
            files.running().remove(id)
            raise
        self.__id = id

    def state(self, cached_path: str | None = JOB_CACHE) -> JobState:
        """Start the job if need be, wait for it, and return its meshes.

        Args:
            cached_path: Where the job is noted, so that a rerun with an equal job skips the queue.
        """
        path = contexts.job_file(cached_path) if cached_path else None
        if path and not self.active and (cached := cache.reuse_or_clear(self, path)) is not None:
            self.__id, self.__cached, self.__noted_in = cached.apply_id, cached, None
        self.apply()
        if path and path != self.__noted_in:  # Before `_state`, which may wait in a queue, or keep meshes.
            self.__noted_in = path
            try:
                cache.note(self, path)
                self.dump(path)
            except (UsageError, OSError) as error:
                status.say(f"a rerun will not find this job, so end it with kill(). {error}")
        state = self.__serving()._state()
        if not isinstance(state, JobState):
            raise TypeError(f"{type(self).__name__}._state must return JobState({{name: hosts}}), not {state!r}.")
        attachments.meshes.setdefault(str(self.__id), []).extend(state[name] for name in state)
        return state

    def __serving(self) -> JobTrait:
        return self if self.__cached is None else self.__cached

    def kill(self) -> None:
        """End the workers and their procs. That is no fault."""
        if self.active:
            release_meshes(str(self.__id))
            self.__serving()._kill()
            files.running().remove(str(self.__id))

    def _make_way(self) -> None:
        """End this cached job for a new one."""
        try:
            self.kill()
        except Exception as error:  # Most often its workers are gone already, which must not block every later run.
            status.say(f"the earlier {type(self).__name__} may still run, since its _kill raised {error!r}.")
            files.running().remove(str(self.__id))

    def _on_load(self, handle: str | None) -> None:
        self.__id, self.__noted_in = handle, None

    def _file_content(self) -> dict[str, Any]:
        return files.pickled(self.__serving(), self.__id)

    def dumps(self) -> bytes:
        return json.dumps({"format": store.FORMAT, **self._file_content()}).encode()

    @aliases(path="filename")
    def dump(self, filename: str | os.PathLike[str]) -> None:
        files.write(contexts.job_file(filename), self._file_content())

    def enable_telemetry(
        self: J, config: TelemetryConfig | None = None, mesh_admin_config: MeshAdminConfig | None = None, **kwargs: Any
    ) -> J:
        """Return the job. No service starts, since `monarch top`, `stacks` and `trace` work on any job."""
        if (config or TelemetryConfig(**kwargs)).include_dashboard:
            status.say("there is no dashboard. `monarch top`, `stacks` and `trace` show what the actors do.")
        return self

    def enable_admin(self: J, config: MeshAdminConfig | None = None, **kwargs: Any) -> J:
        """Like `enable_telemetry`."""
        return self

    def telemetry_query_client(self) -> NoReturn:
        """:meta private:"""
        raise NotImplementedError("There are no SQL queries of telemetry. Use `monarch top --json` or `monarch trace`.")

    def profile(self, *args: Any, **kwargs: Any) -> NoReturn:
        """:meta private:"""
        raise NotImplementedError("A job has no profile(). `monarch trace` writes the latest spans of all its actors.")

    def remote_mount(self, *args: Any, **kwargs: Any) -> NoReturn:
        """:meta private:"""
        raise NotImplementedError(_NO_MOUNTS)

    def gather_mount(self, *args: Any, **kwargs: Any) -> NoReturn:
        """:meta private:"""
        raise NotImplementedError(_NO_MOUNTS)
