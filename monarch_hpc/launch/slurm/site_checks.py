"""What `monarch doctor` reads off SLURM's settings: those that a launch cannot put right by itself."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from monarch_hpc.components.options import Options
from monarch_hpc.launch import slurm


class Finding(NamedTuple):
    verdict: str  # "ok"; "note" for an odd set-up that works all the same; or "FAIL".
    check: str
    detail: str
    fix: str = ""


def _partition(chosen: Options) -> dict[str, str]:
    """Return the settings of the partition that a job would go to."""
    wanted = chosen.get("partition") or os.environ.get("SBATCH_PARTITION") or os.environ.get("SLURM_JOB_PARTITION", "")
    for line in slurm.run("scontrol", "--oneliner", "--all", "show", "partition").splitlines():
        found = dict(re.findall(r"(\w+)=(\S+)", line))
        if found.get("PartitionName") == wanted.partition(",")[0] or (not wanted and found.get("Default") == "YES"):
            return found
    return {}


def _memory(settings: dict[str, str], partition: dict[str, str], chosen: Options) -> Finding:
    places, names = (partition, settings), ("DefMemPerCPU", "DefMemPerNode")
    defaults = [f"{name}={one[name]}" for one in places for name in names if one.get(name, "").isdecimal()]
    accounting = settings.get("JobAcctGatherParams", "")
    is_enforced = settings.get("ConstrainRAMSpace") == "yes" or "OverMemoryKill" in accounting
    if defaults and is_enforced and "mem" not in chosen:
        detail = f"a job that names CPUs or GPUs, but no memory, is killed beyond the site's {defaults[0]} (MiB)"
        return Finding("note", "memory", detail, "Add -cfg mem=64G, or what each host needs.")
    return Finding("ok", "memory", "no default limit on memory will end a job")


def _time(partition: dict[str, str], chosen: Options) -> Finding:
    limit = chosen.get("time") or os.environ.get("SBATCH_TIMELIMIT")
    if not limit and (default := partition.get("DefaultTime", ""))[:1].isdecimal():
        detail = f"a job that names no time ends after the partition's DefaultTime, {default}"
        return Finding("note", "time", detail, f"Add -cfg time=LIMIT; its MaxTime is {partition.get('MaxTime')}.")
    return Finding("ok", "time", f"a job may run for {limit or partition.get('MaxTime', 'UNLIMITED')}")


def _preemption(settings: dict[str, str], partition: dict[str, str]) -> Finding:
    mode = partition.get("PreemptMode") or settings.get("PreemptMode", "OFF")
    if not re.search("REQUEUE|CANCEL", mode):
        return Finding("ok", "preemption", "no preemption ends a job here")
    kill_wait = slurm.kill_wait()
    if grace := int(partition.get("GraceTime", 0)):
        return Finding("ok", "preemption", f"a preempted job has {grace + kill_wait:g} s to save")
    detail = f"the partition has no GraceTime, so a preempted job may have only KillWait, {kill_wait:g} s, to save"
    return Finding("note", "preemption", detail, "Keep job.on_ending's function shorter than that, or save often.")


def findings(chosen: Options) -> Iterator[Finding]:
    settings = slurm.configuration()
    partition = _partition(chosen)
    yield Finding("ok", "slurm", f"version {settings.get('SLURM_VERSION')}, cluster {settings.get('ClusterName')}")
    if "slurmdbd" in settings.get("AccountingStorageType", ""):
        yield Finding("ok", "accounting", "accounting is on")
    else:
        yield Finding("note", "accounting", "accounting is off, so only the store remembers how old jobs ended")
    yield _memory(settings, partition, chosen)
    yield _time(partition, chosen)
    yield _preemption(settings, partition)
    if settings.get("JobRequeue", "1").lower() in ("0", "no"):
        detail = "with JobRequeue=0, a job from your own sbatch script cannot start again; those of --batch can"
        yield Finding("note", "sbatch", detail, "Add `#SBATCH --requeue` to scripts that use job.on_ending.")
    if "cgroup" not in (tracker := settings.get("ProctrackType", "cgroup")):
        detail = f"with {tracker}, sbatch's --signal reaches every process, and ends those that actors have started"
        yield Finding("note", "signal", detail, "Write it as --signal=B:USR1@90, or use job.on_ending instead.")
    if seconds := slurm.wait_time():
        detail = f"with WaitTime={seconds}, `srun python train.py` is refused if it has more than one task"
        yield Finding("note", "srun", detail, "Remove srun from that line of your sbatch scripts.")
