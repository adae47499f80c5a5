"""Where a script's hosts come from: `job.connect()` on any machine, or a job that the script describes itself."""

from monarch_hpc.launch.client.connect import JobState, connect
from monarch_hpc.launch.client.jobs import JobTrait, LocalJob, ProcessJob, SlurmJob, job_load, job_loads
from monarch_hpc.launch.client.preemption import Notice, on_ending, time_left
from monarch_hpc.launch.client.remote_exec import exec_command
from monarch_hpc.launch.slurm import restart_count

__all__ = [
    "JobState",
    "JobTrait",
    "LocalJob",
    "Notice",
    "ProcessJob",
    "SlurmJob",
    "connect",
    "exec_command",
    "job_load",
    "job_loads",
    "on_ending",
    "restart_count",
    "time_left",
]
