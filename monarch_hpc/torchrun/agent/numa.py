"""`--numa-binding`: the cores near each rank's GPU."""

from __future__ import annotations

import os
import socket
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path

from monarch_hpc.errors import UsageError

Cores = frozenset[int]
_CPUS = Path("/sys/devices/system/cpu")


def _nodes_of_gpus(env: Mapping[str, str]) -> list[int]:
    """Return the NUMA node of each visible GPU. This does not start CUDA."""
    query = ["nvidia-smi", "--query-gpu=index,uuid,pci.bus_id", "--format=csv,noheader"]
    rows = [line.split(", ") for line in subprocess.check_output(query, env=env, text=True).splitlines()]
    names = env["CUDA_VISIBLE_DEVICES"].replace(",", " ").split() if "CUDA_VISIBLE_DEVICES" in env else None
    if names is not None:
        rows = [row for name in names for row in rows if name == row[0] or row[1].startswith(name)]
    files = [Path("/sys/bus/pci/devices", row[2][-12:].lower(), "numa_node") for row in rows]
    return [max(int(file.read_text()), 0) if file.exists() else 0 for file in files]


def _grouped(cores: Iterable[int], pattern: str) -> list[Cores]:
    """Group cores by what the last of their files that match says, such as the list of those that share a cache."""
    groups: dict[str, set[int]] = {}
    for core in sorted(cores):
        files = sorted((_CPUS / f"cpu{core}").glob(pattern))
        groups.setdefault(files[-1].read_text() if files else "", set()).add(core)
    return list(map(frozenset, groups.values()))


def _choose(mode: str, node: int, place: int, sharing: int) -> Cores:
    """Return the cores of the GPU that has this place among those of its NUMA node."""
    allowed = frozenset(os.sched_getaffinity(0))
    near = frozenset(core for core in allowed if (_CPUS / f"cpu{core}/node{node}").exists()) or allowed
    if mode == "socket":
        return frozenset().union(*(one for one in _grouped(allowed, "topology/physical_package_id") if one & near))
    if mode == "core-complex":
        caches = sorted(_grouped(near, "cache/index*/shared_cpu_list"), key=len, reverse=True)
        return caches[place % len(caches)]
    if mode == "exclusive":
        whole = _grouped(near, "topology/thread_siblings_list")
        first, last = (len(whole) * index // sharing for index in (place, place + 1))
        return frozenset().union(*whole[first : max(last, first + 1)])
    return near


def cores_of_ranks(mode: str, size: int, env: Mapping[str, str]) -> list[Cores]:
    try:
        nodes = _nodes_of_gpus(env)[:size]
    except (OSError, subprocess.CalledProcessError):
        nodes = []
    if len(nodes) < size:
        raise UsageError(
            f"--numa-binding needs a GPU for each of the {size} ranks, but nvidia-smi shows {len(nodes)} on "
            f"{socket.gethostname()}. Drop the flag, or lower --nproc-per-node."
        )
    return [_choose(mode, node, nodes[:rank].count(node), nodes.count(node)) for rank, node in enumerate(nodes)]
