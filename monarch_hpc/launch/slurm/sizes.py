"""The most that a job of one node can get, known before any is submitted."""

from __future__ import annotations

import contextlib
import math
import os
import re
from typing import NamedTuple

from monarch_hpc.components.jobspec import JobSpec
from monarch_hpc.components.meshes import parse_gpus, parse_megabytes, split_gres
from monarch_hpc.components.options import parse_time
from monarch_hpc.errors import UsageError
from monarch_hpc.launch import slurm
from monarch_hpc.launch.slurm import sbatch


class NodeSize(NamedTuple):
    cpus: float = math.inf
    gpus: float = math.inf
    megabytes: float = math.inf
    seconds: float = math.inf


def parse_sizes(text: str, partitions: str) -> NodeSize:
    """Return the largest of each resource in sinfo's lines, among these partitions or else in the default one."""
    found = []
    for name, cpus, gres, megabytes, limit in re.findall(r"(?m)^(\S+)\|(\d+)\+?\|(.*)\|(\d+)\+?\|(\S+)$", text):
        if name.rstrip("*") in partitions.split(",") or (not partitions and name.endswith("*")):
            gpus = sum(map(int, re.findall(r"\bgpu(?::[^:,(]+)*?:(\d+)(?=$|[,(])", gres)))
            seconds = math.inf if limit == "n/a" else parse_time(limit)
            found.append(NodeSize(int(cpus), gpus, int(megabytes), seconds))
    return NodeSize(*map(max, zip(*found, strict=True))) if found else NodeSize()


def largest(spec: JobSpec) -> NodeSize:
    """Go by what the job asks for, and for the rest by its partition's nodes, if SLURM says."""
    flags, nodes = sbatch.component_flags(spec, "-")[0], NodeSize()
    with contextlib.suppress(slurm.SlurmError, UsageError):
        text = slurm.recent.ask("sinfo", "-h", "--all", "--exact", "-o", "%P|%c|%G|%m|%l")
        nodes = parse_sizes(text, flags.get("partition") or os.environ.get("SBATCH_PARTITION", ""))
    is_whole = "exclusive" in flags or any(name.startswith(("SBATCH_G", "SBATCH_EXCLUSIVE")) for name in os.environ)
    gpus = (
        flags.get("gpus-per-node")
        or flags.get("gpus")
        or flags.get("gpus-per-task")
        or split_gres(flags.get("gres") or "")[0]
    )
    asked_gpus = sum(parse_gpus(part)[1] for part in gpus.split(",")) if gpus else 0
    return NodeSize(
        int(flags["cpus-per-task"] or 1) if "cpus-per-task" in flags and "exclusive" not in flags else nodes.cpus,
        nodes.gpus if is_whole or "gpus-per-socket" in flags else asked_gpus,
        parse_megabytes(flags.get("mem") or "0") or nodes.megabytes,
        parse_time(flags.get("time") or "0") or nodes.seconds,
    )
