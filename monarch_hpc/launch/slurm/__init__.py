"""SLURM itself. This file has its commands, and the others write and submit a batch script.

Only fields that are stable across versions are read, and never `--json`.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
import subprocess
import time
from collections.abc import Collection
from dataclasses import dataclass

from monarch_hpc.errors import UsageError

TAG = "monarch:"  # A server's job has a comment of this and its meshes, by which it is known while still queued.

_SQUEUE = ("squeue", "-h", "--all", "--states=all")
_FIELDS = "JobID HetJobID State Reason NodeList RestartCnt StartTime EndTime PreemptTime exit_code Comment Name"
_CONF_PLACES = ("etc/slurm", "etc/slurm-llnl", "run/slurm/conf")
_ALSO_RUNNING = ("SIGNALING", "RESIZING")  # Flags that squeue shows instead, as when a preemption's grace time begins.
# Any state that is not here, such as one that a later SLURM adds, counts as alive.
_ENDED = {
    "COMPLETED": "SUCCEEDED",
    "CANCELLED": "CANCELLED",
    "PREEMPTED": "CANCELLED",
    **dict.fromkeys(["FAILED", "TIMEOUT", "NODE_FAIL", "BOOT_FAIL", "DEADLINE", "OUT_OF_MEMORY"], "FAILED"),
}


class SlurmError(RuntimeError):
    """A SLURM command failed. That says nothing about any job."""

    @property
    def is_silence(self) -> bool:
        return bool(re.search("Unable to contact|gave no answer|Socket timed out", str(self)))


class SlurmMissing(SlurmError, UsageError):
    """A SLURM command is not on the path."""

    def __init__(self, program: str) -> None:
        super().__init__(f"There is no {program} on the path. Run this on a login node, or load your SLURM module.")


@dataclass
class Job:
    id: str
    state: str
    reason: str = ""
    nodes: str = ""
    restarts: int = 0
    start_time: float | None = None
    end_time: float | None = None
    preempted: bool = False
    exit_code: int = 0
    comment: str = ""
    name: str = ""

    @property
    def outcome(self) -> str | None:
        """The TorchX state in which the job has ended, if it has."""
        return _ENDED.get(self.state)

    def time_left(self) -> float | None:
        """Return the seconds until a started job's time limit, if it has one."""
        if not self.nodes or not self.end_time:
            return None
        left = max(0.0, self.end_time - time.time())
        return left if left < 300 * 86400 else None  # SLURM gives a job with no limit a year.

    def ending(self, restarts: int) -> str | None:
        """Say why the run with this restart count is ending, if it is: preempted, time_limit or cancelled."""
        if self.preempted or self.restarts > restarts or self.state == "PREEMPTED":
            return "preempted"
        if self.state == "TIMEOUT" or self.reason == "TimeLimit":
            return "time_limit"
        return "cancelled" if self.outcome or self.state == "COMPLETING" else None


class Recent:
    """What SLURM has said lately. A command tries for 20 s or more before it fails, so a failure is kept too."""

    def __init__(self) -> None:
        self._silence = ("", 0.0)  # As is each job, with the time at which to ask again.
        self._jobs: dict[str, tuple[Job | None, float]] = {}

    def ask(self, *command: str) -> str:
        """Run a command that only asks. For a while after SLURM has not answered, that fails at once."""
        why, due = self._silence
        if time.monotonic() < due:
            raise SlurmError(why)
        try:
            return run(*command)
        except SlurmError as error:
            if error.is_silence:
                self._silence = str(error), time.monotonic() + 20
            raise

    def job(self, job_id: str, guess: Job | None) -> Job | None:
        """Return a job as it was last known, or else `guess`, for callers that ask at every step of a training loop."""
        known, due = self._jobs.get(job_id, (guess, 0))
        if time.monotonic() >= due:
            try:
                known, pause = job(job_id), 10
            except SlurmError:
                pause = 300 if known else 10
            self._jobs[job_id] = known, time.monotonic() + pause
        return known


recent = Recent()


def run(*command: str, timeout: float = 60) -> str:
    # Users' SQUEUE_* and SCANCEL_* settings are filters, which would hide the job.
    env = {key: value for key, value in os.environ.items() if not key.startswith(("SQUEUE_", "SCANCEL_", "SACCT_"))}
    try:
        done = subprocess.run(
            command,
            env={**env, "SLURM_TIME_FORMAT": "%s"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
        )
    except (FileNotFoundError, PermissionError):
        raise SlurmMissing(command[0]) from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{command[0]} gave no answer in {timeout:.0f} s") from None
    if done.returncode:
        raise SlurmError(f"{command[0]} failed: {' '.join(done.stderr.split()) or f'exit status {done.returncode}'}")
    return done.stdout or done.stderr


def _is_number(text: str) -> bool:
    return re.fullmatch("[0-9]{1,11}", text) is not None


def _moment(text: str) -> float | None:
    if _is_number(text):
        return float(text) or None
    with contextlib.suppress(ValueError, OverflowError):
        return time.mktime(time.strptime(text, "%Y-%m-%dT%H:%M:%S"))
    return None


def _exit_status(text: str) -> int:
    """Return it as a shell would. SLURM writes `STATUS:SIGNAL`, but squeue before 23.02 wrote a wait status."""
    if found := re.fullmatch("([0-9]{1,3}):([0-9]{1,3})", text):
        code, signal = map(int, found.groups())
    else:
        code, signal = divmod(int(text) if _is_number(text) else 0, 256)
    return 128 + signal % 128 if signal else code


def parse_queue(text: str) -> dict[str, Job]:
    """Read squeue's lines. A heterogeneous job is its first component, with the nodes of all."""
    jobs: dict[str, Job] = {}
    others = []
    for line in text.splitlines():
        cells = [cell.strip() for cell in line.split("|", len(_FIELDS.split()) - 1)]
        if len(cells) != len(_FIELDS.split()) or not _is_number(cells[0]):
            continue
        id_, leader, state, reason, nodes, restarts, start, end, preempt, status, comment, name = cells
        if _is_number(leader) and leader not in ("0", id_):
            others.append((leader, nodes))
            continue
        jobs[id_] = Job(
            id=id_,
            state="RUNNING" if state in _ALSO_RUNNING else state,
            reason="" if reason == "None" else reason,
            nodes=nodes,
            restarts=int(restarts) if _is_number(restarts) else 0,
            start_time=_moment(start),
            end_time=_moment(end),
            preempted=_moment(preempt) is not None,
            exit_code=_exit_status(status),
            comment=comment,
            name=name,
        )
    for leader, nodes in others:
        if leader in jobs and nodes:
            jobs[leader].nodes += f",{nodes}"
    return jobs


def queue(job_id: str | None = None) -> dict[str, Job]:
    """Return this user's jobs that SLURM still remembers, or only one."""
    layout = ":|,".join(_FIELDS.split()) + ":"
    only = ["--jobs", job_id] if job_id else []
    try:
        return parse_queue(recent.ask(*_SQUEUE, f"--user={os.getuid()}", *only, "-O", layout))
    except SlurmError as error:
        if "Invalid job id" in str(error):
            return {}
        raise


def job(job_id: str) -> Job | None:
    return queue(job_id).get(job_id)


def _tasks(job_id: str) -> dict[str, str]:
    """Map the ids of the array tasks that `job_id` means to their names, such as 36_3."""
    text = run(*_SQUEUE, "--jobs", job_id, "-o", "%A %i")
    rows = re.findall(r"(?m)^([0-9]+) ([0-9]+_)\[?([0-9]+)\]?$", text)
    return {id_: array + task for id_, array, task in rows}


def name_in_environment(job_id: str) -> str:
    """Like `name_of`, for the job around this process or one that is in no array. It asks nothing of SLURM."""
    is_array = job_id == os.environ.get("SLURM_JOB_ID") == os.environ.get("SLURM_ARRAY_JOB_ID")
    return f"{job_id}_{os.environ['SLURM_ARRAY_TASK_ID']}" if is_array else job_id


def name_of(job_id: str) -> str:
    """Return what names this job alone. The id of one task of an array is also that of the whole array."""
    if job_id == os.environ.get("SLURM_JOB_ID") and "SLURM_JOB_NUM_NODES" in os.environ:
        return name_in_environment(job_id)
    with contextlib.suppress(SlurmError):
        return _tasks(job_id).get(job_id, job_id)
    return job_id


def id_of(name: str) -> str:
    """Return the id of an array's task, while SLURM remembers it; any other text as it is."""
    with contextlib.suppress(SlurmError):
        if re.fullmatch("[0-9]{1,10}_[0-9]{1,10}", name):
            return next(iter(_tasks(name)), name)
    return name


def cancel(job_id: str, *flags: str, step: str = "") -> None:
    run("scancel", *flags, name_of(job_id) + (step and f".{step}"))


def requeue(job_id: str) -> None:
    run("scontrol", "requeue", name_of(job_id))


def forbid_requeue(job_id: str) -> None:
    run("scontrol", "update", f"JobId={name_of(job_id)}", "Requeue=0")


def steps(job_id: str) -> set[str]:
    """Return the numbers of a job's running steps."""
    text = run("squeue", "-h", "--all", "--steps", "--jobs", name_of(job_id), "-o", "%i")
    return set(re.findall(r"\.([0-9]+)", text))


def surrounding_job() -> Job:
    """Return the job around this process as it was at its start, for when SLURM cannot be asked."""
    start, end = (_moment(os.environ.get(f"SLURM_JOB_{edge}_TIME", "")) for edge in ("START", "END"))
    nodes = os.environ.get("SLURM_JOB_NODELIST", "")
    return Job(os.environ["SLURM_JOB_ID"], "RUNNING", nodes=nodes, start_time=start, end_time=end)


def accounted(job_ids: Collection[str]) -> dict[str, Job]:
    """Return how forgotten jobs ended, where the site keeps accounts."""
    try:
        text = run("sacct", "-X", "-n", "-P", "-j", ",".join(job_ids), "-o", "JobIDRaw,State,ExitCode")
    except SlurmError:
        return {}
    rows = re.findall(r"^([0-9]+)\|([A-Z_]+)[^|]*\|(.*)$", text, re.MULTILINE)
    return {id_: Job(id_, state, exit_code=_exit_status(status)) for id_, state, status in rows}


@functools.cache
def configuration() -> dict[str, str]:
    return dict(re.findall(r"^(\w+) +=[ \t]*(.*)$", recent.ask("scontrol", "show", "config"), re.MULTILINE))


def kill_wait() -> float:
    """Return the seconds between SLURM's last SIGTERM and its SIGKILL."""
    return float(configuration().get("KillWait", "30").split()[0])


def wait_time() -> int:
    """Return how long srun lets its other tasks run once one has ended, in seconds; 0 for no limit."""
    return int(os.environ.get("SLURM_WAIT") or configuration().get("WaitTime", "0").split()[0])


def is_login_node() -> bool:
    """Say whether this machine can submit jobs, and this process is in none. Debian's package alone cannot."""
    sbatch = shutil.which("sbatch")
    settings = [os.environ.get("SLURM_CONF", ""), *(f"/{place}/slurm.conf" for place in _CONF_PLACES)]
    is_set_up = sbatch != "/usr/bin/sbatch" or "SLURM_CONF_SERVER" in os.environ or any(map(os.path.exists, settings))
    return bool(sbatch) and is_set_up and "SLURM_JOB_ID" not in os.environ


def hostnames(nodes: str) -> list[str]:
    return run("scontrol", "show", "hostnames", nodes).split()


def gpus_of_nodes(job_id: str) -> list[set[int]]:
    """Return, for each component of a job, the numbers of GPUs that it has on its nodes."""
    components = recent.ask("scontrol", "--details", "show", "job", name_of(job_id)).split("\nJobId=")
    return [set(map(int, re.findall(r"(?m)^ +Nodes=.*?[=,]gpu[^(,]*:([0-9]+)", text))) for text in components]


def mpi_plugin() -> str:
    """Return the plugin that suits the mpich wheel, unless srun says that it has none."""
    with contextlib.suppress(SlurmError):
        if "pmi2" not in run("srun", "--mpi=list"):
            return "none"
    return "pmi2"


def is_in_step() -> bool:
    """Say whether srun has started this process. SLURM 26.05 gives a batch script a step's id too, a negative one."""
    return 0 <= int(os.environ.get("SLURM_STEP_ID") or -1) < 1 << 31


def is_in_batch_script() -> bool:
    """Say whether a batch script has started this process, with no srun."""
    return "SLURMD_NODENAME" in os.environ and not is_in_step() and "SLURM_PTY_PORT" not in os.environ


def step_tasks() -> int:
    """Return how many times srun has started this command. It has not, if the user types it in srun's terminal."""
    return 0 if "SLURM_PTY_PORT" in os.environ else int(os.environ.get("SLURM_STEP_NUM_TASKS") or 0)


def restart_count() -> int:
    """Return how many times SLURM has started the batch job around this process again."""
    return int(os.environ.get("SLURM_RESTART_COUNT") or 0)
