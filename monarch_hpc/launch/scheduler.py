"""Our TorchX schedulers. They need no entry point: `Runner("monarch", {"slurm": create_scheduler})`."""

from __future__ import annotations

import contextlib
import io
import json
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchx.schedulers.api import DescribeAppResponse, ListAppResponse, Scheduler
from torchx.specs import AppDef, AppDryRunInfo, AppState, ReplicaStatus, Role, RoleStatus, runopts

from monarch_hpc.components import layers, options
from monarch_hpc.components.meshes import (
    UNSET,
    WORKER,
    WORKER_AS_MODULE,
    MeshRequest,
    metadata_key,
    needs_of,
    parse_meshes,
)
from monarch_hpc.errors import UsageError
from monarch_hpc.launch import processes, slurm, store
from monarch_hpc.launch.plan import Plan
from monarch_hpc.launch.servers import direct, lifecycle
from monarch_hpc.launch.slurm import outputs, sbatch
from monarch_hpc.launch.store import LOCAL, SLURM, Server, status
from monarch_hpc.launch.store.specs import server_spec
from monarch_hpc.runtime.base import inheritance, keys

CONTROLLER = "monarch/controller"  # Metadata: the fields of a Plan that say who drives the server, in JSON.

_submitting = threading.Lock()  # Threads that redirect stderr at once can lose it for good.


def _mesh_of(app: AppDef, role: Role) -> MeshRequest:
    """Return the role as a mesh. Its resource counts, since users change that after `host_mesh`."""
    host_type = app.metadata.get(metadata_key(role.name, "host_type"), UNSET)
    asked = (role.resource.cpu, role.resource.gpu, role.resource.memMB)
    if needs_of(host_type)[:3] != asked:
        parts = [f"{key}={value}" for key, value in zip(("cpu", "gpu", "mem"), asked, strict=True) if value >= 0]
        host_type = "+".join(parts) or UNSET
    return MeshRequest(role.name, role.num_replicas, host_type)


def _plan_of(app: AppDef, chosen: options.Options) -> Plan:
    if not app.roles:
        raise UsageError("The AppDef has no roles. Make one with components.host_mesh(meshes=[...]).")
    first = app.roles[0]
    for role in app.roles:
        if tuple(role.args[:2]) not in (WORKER, WORKER_AS_MODULE) or role.entrypoint != first.entrypoint:
            raise UsageError(f"The role {role.name!r} must run a mesh's daemon, as from one call of host_mesh().")
    meshes = parse_meshes(str(_mesh_of(app, role)) for role in app.roles)
    return Plan(
        name=app.name,
        meshes=meshes,
        python=first.entrypoint,
        options=chosen,
        port=first.port_map.get("mesh", 0),
        image=first.image,
        env={role.name: role.env for role in app.roles},
        **json.loads(app.metadata.get(CONTROLLER, "{}")),
    )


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
        return DescribeAppResponse(
            app_id=app_id,
            state=spec.state,
            num_restarts=current.job.restarts if current.job else 0,
            msg=current.reason,
            roles=[Role(mesh.name, mesh.image, num_replicas=mesh.num_hosts) for mesh in spec.meshes],
            roles_statuses=[
                RoleStatus(
                    mesh.name, [ReplicaStatus(i, mesh.state, mesh.name, h) for i, h in enumerate(mesh.hostnames)]
                )
                for mesh in spec.meshes
            ],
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
        plan = _plan_of(app, options.without_defaults(cfg))
        return AppDryRunInfo(
            plan, lambda plan: f"# On this machine, once per host:\n{sbatch.join(plan.command())} serve"
        )

    def schedule(self, dryrun_info: AppDryRunInfo) -> str:
        return direct.start_local(dryrun_info.request).id


@dataclass
class SlurmRequest:
    plan: Plan
    script: str
    log: str


def _outer_variables() -> list[str]:
    """Return the variables that would bring an outer job's settings into the new one."""
    names = {store.SERVER_VARIABLE, "MONARCH_CPUS", "MONARCH_INTERFACE", "MONARCH_PORTS", "MONARCH_LOG_DIR"}
    if "SLURM_JOB_ID" in os.environ:
        names |= {name for name in os.environ if name.startswith(("SLURM_", "SLURMD_", "SRUN_", "PMI_", "PMIX_"))}
        names |= {"CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"}
        names -= {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT"}
    return sorted(names & set(os.environ))


def _submit(request: SlurmRequest) -> str:
    """Submit through submitit, and return the job's id."""
    import submitit
    from submitit.core.utils import FailedJobError, FailedSubmissionError

    class Executor(submitit.SlurmExecutor):
        def _make_submission_file_text(self, command: str, uid: str) -> str:
            return command

        def _make_submission_command(self, submission_file_path: Path) -> list[str]:
            changes = dict.fromkeys(_outer_variables(), "") | sbatch.overruled_variables(request.plan)
            words = sorted(f"{name}={value}" if value else f"-u{name}" for name, value in changes.items())
            return ["env", *words, "sbatch", str(submission_file_path)]

    # submitit expands %j and the like in its folder's path, so that cannot be the store.
    scratch = tempfile.TemporaryDirectory(prefix="monarch-", dir="/tmp" if "%" in tempfile.gettempdir() else None)
    try:
        with scratch as folder, _submitting, contextlib.redirect_stderr(io.StringIO()):  # It prints what we report.
            os.environ[inheritance.STARTED_WITH] = inheritance.checksums()  # Not on a command line, which others read.
            try:
                return Executor(folder)._submit_command(request.script).job_id
            finally:
                del os.environ[inheritance.STARTED_WITH]
    except (FailedJobError, FailedSubmissionError) as error:
        is_ours = not {*request.plan.flags, *request.plan.options} & {"mem"}
        if is_ours and f"\n{sbatch.WHOLE_MEMORY}\n" in request.script:  # Some sites refuse any request for memory.
            request.script = request.script.replace(f"\n{sbatch.WHOLE_MEMORY}\n", "\n")
            return _submit(request)
        lines = [line.removeprefix("sbatch: ").removeprefix("error: ") for line in str(error).splitlines()]
        raise UsageError(f"SLURM refused the job: {'; '.join(lines)}. --dryrun shows what was asked for.") from None


class SlurmScheduler(_StoreScheduler):
    """One SLURM job for a server, with one component per host type."""

    def __init__(self, session_name: str = "monarch") -> None:
        super().__init__(SLURM, session_name)

    @store.writing()
    def _submit_dryrun(self, app: AppDef, cfg: Mapping[str, Any]) -> AppDryRunInfo:
        plan = _plan_of(app, options.resolve(cfg))
        groups = sbatch.components(plan.meshes)
        plan.meshes = [mesh for group in groups for mesh in group]
        plan.check()
        plan.options = layers.fit(plan.options, plan.meshes)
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
        script = sbatch.render(plan, str(keys.home()), log, plan.options.get("mpi") or slurm.mpi_plugin())
        return AppDryRunInfo(
            SlurmRequest(plan, script, plan.flags.get("output") or log), lambda request: request.script
        )

    @store.writing()
    def schedule(self, dryrun_info: AppDryRunInfo) -> str:
        request: SlurmRequest = dryrun_info.request
        for program in ("sbatch", "srun"):
            if not shutil.which(program):
                raise slurm.SlurmMissing(program)
        folder, began = store.site(SLURM), time.time()
        if (other := os.environ.get("SBATCH_CLUSTERS", folder.name)) not in (
            folder.name,
            os.environ.get("SLURM_CLUSTERS"),
        ):
            raise UsageError(
                f"SBATCH_CLUSTERS would send the job to {other}, while SLURM's other commands ask {folder.name}. "
                "Unset it, or log in to that cluster."
            )
        folder.mkdir(parents=True, exist_ok=True)
        if folder.parts[1] in ("tmp", "dev", "run"):
            status.say(f"the nodes must see {keys.home()}. If each has its own /{folder.parts[1]}, set MONARCH_HOME.")
        taken = store.Folder(folder).names()  # SLURM's ids start again when a cluster is set up anew.
        with processes.signals_held():  # Between sbatch and the record, Ctrl-C would leave a job that nobody knows of.
            server = Server(folder / _submit(request))
            try:
                with contextlib.suppress(store.DamagedRecord):
                    if server.id in taken and (earlier := server.record()) and earlier.created < began:
                        server.retire()
                (folder / f"{server.id}_submission.sh").write_text(request.script)
                place = request.plan.flags.get("chdir") or ""
                log = os.path.abspath(os.path.join(place, server.id.join(outputs.around_id(request.log))))
                if not server.has("server"):
                    server.register(request.plan.record(log))
            except OSError:
                slurm.cancel(server.id)
                raise
        return server.id


def create_scheduler(session_name: str, **kwargs: Any) -> SlurmScheduler:
    return SlurmScheduler(session_name)


def scheduler_for(name: str) -> Scheduler:
    return SlurmScheduler() if status.scheduler_named(name) == SLURM else LocalScheduler()
