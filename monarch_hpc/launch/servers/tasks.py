"""A server whose hosts are the tasks of the `srun` around this process, one on each node.

It needs no command of SLURM's, so it also works in a container, and each daemon has its own task's environment.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import subprocess
from collections.abc import Iterator, Mapping
from dataclasses import replace

from monarch_hpc.components.jobspec import JobSpec
from monarch_hpc.components.meshes import DEFAULT_MESH, MeshRequest
from monarch_hpc.errors import UsageError
from monarch_hpc.launch import processes, slurm
from monarch_hpc.launch.servers import lifecycle
from monarch_hpc.launch.store import SLURM, End, Server, ServerRecord
from monarch_hpc.runtime.base import network, system

_FIRST_TASK_SECONDS, _CLEANUP_SECONDS = 300, 5


def is_first() -> bool:
    return not slurm.step_tasks() or os.environ["SLURM_PROCID"] == "0"


def _meeting_place() -> Server:
    """Return the server that all tasks come to. Each may run several commands in turn, and so meet again."""
    step = [os.environ.get(name) for name in ("SLURM_STEP_ID", "SLURM_RESTART_COUNT", "SLURM_SRUN_COMM_PORT")]
    mark = f"task-{os.environ['SLURM_PROCID']}"
    for turn in itertools.count():
        name = hashlib.sha256(repr((step, turn)).encode()).hexdigest()[:8]
        if not (run := (server := Server.at(SLURM, f"{os.environ['SLURM_JOB_ID']}.{name}")).run(0)).has(mark):
            break
    run.write(mark)
    return server


class StepServer:
    def __init__(self, spec: JobSpec) -> None:
        self.server = _meeting_place()
        meshes = [MeshRequest(DEFAULT_MESH, slurm.step_tasks())]
        self._spec = replace(spec, meshes=meshes, spares=0, leased=True, handle=self.server.handle)

    def _daemon(self, variables: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
        # A task can start MPI only once, and that is for the user's program.
        env = {name: value for name, value in os.environ.items() if name not in ("PMI_FD", "PMIX_RANK")}
        return [*self._spec.to_argv(), "serve"], {**env, **variables}

    def give_up(self, reason: str) -> None:
        """Tell the other tasks not to wait for this one."""
        self.server.run(0).end(End("FAILED", reason, 1))

    @contextlib.contextmanager
    def led(self, variables: Mapping[str, str]) -> Iterator[Server]:
        """In the first task, run the server for as long as the block."""
        self.server.register(ServerRecord.of(self._spec))
        is_srun_here = os.environ.get("SLURM_LAUNCH_NODE_IPADDR") in network.own_ips()
        if is_srun_here and os.environ.get("ENVIRONMENT") == "BATCH":
            self.server.write("batch-host", {"node": os.environ["SLURMD_NODENAME"]})
        command, env = self._daemon(variables)
        daemon = subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, start_new_session=True, preexec_fn=system.die_with_parent
        )
        try:
            with lifecycle.owned(self.server):
                yield self.server
        finally:
            with contextlib.suppress(subprocess.TimeoutExpired):  # SLURM would kill it before it had cleaned up.
                daemon.wait(10)
            self.server.run(0).note("first-task-done")

    def follow(self, variables: Mapping[str, str]) -> int:
        """In any other task, be a host until the server ends, and return the first task's status."""
        run = self.server.run(0)
        if not processes.wait_for(lambda: self.server.has("server") or run.has("end"), _FIRST_TASK_SECONDS):
            raise UsageError(
                f"srun's first task has not come to {self.server.path}. Start the same command in every task, and set "
                "MONARCH_HOME to a folder that all the nodes share."
            )
        status = 1 if run.has("end") else processes.run_script(*self._daemon(variables))
        processes.outlast_sigterm()
        end = run.load("end", End) or self.server.load("killed", End)
        status = (end.exit_code or int(end.state != "SUCCEEDED")) if end else status or 1
        if status and self.server.has("server"):  # With --kill-on-bad-exit, SLURM kills the first task at this exit.
            processes.wait_for(lambda: run.has("first-task-done"), _CLEANUP_SECONDS)
        return status
