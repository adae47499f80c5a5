"""Our TorchX schedulers. They need no entry point: `Runner("monarch", {"slurm": create_scheduler})`."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torchx.schedulers.api import DescribeAppResponse, ListAppResponse, Scheduler
from torchx.specs import AppDef, AppDryRunInfo, AppState, ReplicaStatus, Role, RoleStatus, runopts

from monarch_hpc.components import layers, options
from monarch_hpc.components.jobspec import JobSpec
from monarch_hpc.errors import UsageError
from monarch_hpc.launch import processes, slurm, store
from monarch_hpc.launch.servers import direct, lifecycle
from monarch_hpc.launch.servers.checks import check
from monarch_hpc.launch.slurm import outputs, sbatch
from monarch_hpc.launch.store import LOCAL, SLURM, Server, ServerRecord, status
from monarch_hpc.launch.store.specs import server_spec
from monarch_hpc.runtime.base import keys


class _StoreScheduler(Scheduler):
    """What both schedulers share: their servers are in the store."""

    def _run_opts(self) -> runopts:
        opts = runopts()
        for key, (_, meaning) in options.KEYS.items():
            opts.add(key, type_=str, help=meaning)
        return opts

    def _validate(self, *args: Any) -> None:
        """Unlike TorchX's own check, accept a role with no resource: it takes whole nodes."""

    def describe(self, app_id: str) -> DescribeAppResponse | None:
        server = status.server_at(f"{self.backend}:///{app_id}")
        current = server and status.status(server)
        if not current:
            return None
        spec = server_spec(current)
        restarts = current.job.restarts if current.job else 0
        roles, statuses = [], []
        for mesh in spec.meshes:
            replicas = [ReplicaStatus(rank, mesh.state, mesh.name, host) for rank, host in enumerate(mesh.hostnames)]
            roles.append(Role(mesh.name, mesh.image, num_replicas=mesh.num_hosts))
            statuses.append(RoleStatus(mesh.name, replicas))
        return DescribeAppResponse(
            app_id, spec.state, num_restarts=restarts, msg=current.reason, roles=roles, roles_statuses=statuses
        )

    def _cancel_existing(self, app_id: str) -> None:
        lifecycle.kill_unless_over(status.find(f"{self.backend}:///{app_id}"))

    def list(self, cfg: Mapping[str, Any] | None = None) -> Any:
        mine = [one for one in status.everything(ended_too=True) if one.server.scheduler == self.backend]
        return [ListAppResponse(one.server.id, AppState[one.state]) for one in mine]


class LocalScheduler(_StoreScheduler):
    """Daemons on this machine. Unlike those of TorchX's `local_cwd`, they outlive the process that started them."""

    def __init__(self, session_name: str = "monarch") -> None:
        super().__init__(LOCAL, session_name)

    def _submit_dryrun(self, app: AppDef, cfg: Mapping[str, Any]) -> AppDryRunInfo:
        spec = JobSpec.from_appdef(app, LOCAL, options.without_defaults(cfg))
        return AppDryRunInfo(
            spec, lambda spec: f"# On this machine, once per host:\n{sbatch.join(spec.to_argv())} serve"
        )

    def schedule(self, dryrun_info: AppDryRunInfo) -> str:
        return direct.start_local(dryrun_info.request).id


@dataclass
class SlurmRequest:
    spec: JobSpec
    script: str
    log: str


class SlurmScheduler(_StoreScheduler):
    """One SLURM job for a server, with one component per host type."""

    def __init__(self, session_name: str = "monarch") -> None:
        super().__init__(SLURM, session_name)

    @store.writing()
    def _submit_dryrun(self, app: AppDef, cfg: Mapping[str, Any]) -> AppDryRunInfo:
        spec = JobSpec.from_appdef(app, SLURM, options.resolve(cfg))
        groups = sbatch.components(spec.meshes)
        spec = replace(spec, meshes=[mesh for group in groups for mesh in group])
        check(spec)
        spec = replace(spec, options=layers.fit(spec.options, spec.meshes))
        if len(groups) > 1 and any(sum(mesh.hosts for mesh in group) == 1 for group in groups):
            status.say(
                "a host type has only one node, so SLURM will end this job if any node dies. "
                "To outlive a dead node, give each type at least two."
            )
        try:
            folder = store.site(SLURM)
        except slurm.SlurmError:  # A dry run works away from the cluster too.
            folder = keys.home() / SLURM
        folder.mkdir(parents=True, exist_ok=True)
        keys.user_key()  # By this file, the job knows that it sees the store.
        log = outputs.pattern(folder, "%j.log")
        script = sbatch.render(spec, str(keys.home()), log, spec.options.get("mpi") or slurm.mpi_plugin())
        request = SlurmRequest(spec, script, spec.flags.get("output") or log)
        return AppDryRunInfo(request, lambda request: request.script)

    @store.writing()
    def schedule(self, dryrun_info: AppDryRunInfo) -> str:
        from monarch_hpc.launch.slurm.submit import submit

        request: SlurmRequest = dryrun_info.request
        for program in ("sbatch", "srun"):
            if not shutil.which(program):
                raise slurm.SlurmMissing(program)
        folder, began = store.site(SLURM), time.time()
        other = os.environ.get("SBATCH_CLUSTERS", folder.name)
        if other not in (folder.name, os.environ.get("SLURM_CLUSTERS")):
            raise UsageError(
                f"SBATCH_CLUSTERS would send the job to {other}, while SLURM's other commands ask {folder.name}. "
                "Unset it, or log in to that cluster."
            )
        folder.mkdir(parents=True, exist_ok=True)
        if folder.parts[1] in ("tmp", "dev", "run"):
            status.say(f"the nodes must see {keys.home()}. If each has its own /{folder.parts[1]}, set MONARCH_HOME.")
        taken = store.Folder(folder).names()  # SLURM's ids start again when a cluster is set up anew.
        with processes.signals_held():  # Between sbatch and the record, Ctrl-C would leave a job that nobody knows of.
            job_id, request.script = submit(request.spec, request.script)
            server = Server(folder / job_id)
            try:
                with contextlib.suppress(store.DamagedRecord):
                    if server.id in taken and (earlier := server.record()) and earlier.created < began:
                        server.retire()
                (folder / f"{server.id}_submission.sh").write_text(request.script)
                place = request.spec.flags.get("chdir") or ""
                log = os.path.abspath(os.path.join(place, server.id.join(outputs.around_id(request.log))))
                if not server.has("server"):
                    server.register(ServerRecord.of(request.spec, log))
            except OSError:
                slurm.cancel(server.id)
                raise
        return server.id


def create_scheduler(session_name: str, **kwargs: Any) -> SlurmScheduler:
    return SlurmScheduler(session_name)


def scheduler_for(name: str) -> Scheduler:
    return SlurmScheduler() if status.scheduler_named(name) == SLURM else LocalScheduler()
