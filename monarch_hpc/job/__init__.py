"""Where a script's hosts come from: `job.connect()` on any machine, or a job that the script describes itself."""

from monarch_hpc.job.current import load_current_job, set_current_job
from monarch_hpc.job.files import job_load, job_loads
from monarch_hpc.job.servers import LocalJob, ProcessJob, SlurmJob, hosts_from_config
from monarch_hpc.job.trait import JobTrait, MeshAdminConfig, TelemetryConfig
from monarch_hpc.launch.client.connect import JobState, connect
from monarch_hpc.launch.client.preemption import Notice, on_ending, time_left
from monarch_hpc.launch.client.remote_exec import exec_command
from monarch_hpc.launch.slurm import restart_count
from monarch_hpc.launch.store.contexts import JOB_CACHE as DEFAULT_JOB_PATH

__all__ = [
    "DEFAULT_JOB_PATH",
    "JobState",
    "JobTrait",
    "LocalJob",
    "MeshAdminConfig",
    "Notice",
    "ProcessJob",
    "SlurmJob",
    "TelemetryConfig",
    "connect",
    "exec_command",
    "hosts_from_config",
    "job_load",
    "job_loads",
    "load_current_job",
    "on_ending",
    "restart_count",
    "set_current_job",
    "time_left",
]
