"""The command and the variables of each rank."""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import string
import subprocess
import sys

from monarch_hpc.errors import UsageError
from monarch_hpc.extension import process, system
from monarch_hpc.spmd import variables
from monarch_hpc.torchrun.agent import numa
from monarch_hpc.torchrun.agent.children import RankCommand
from monarch_hpc.torchrun.messages import AttemptOrder, Launcher

# Those that differ among a node's ranks, or from one attempt to the next.
VARYING = frozenset({
    "RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE",
    "MASTER_ADDR", "MASTER_PORT", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME",
    "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_ERROR_FILE", "SLURM_PROCID", "SLURM_NODEID", "SLURM_NTASKS",
})  # fmt: skip
_VISIBLE = "CUDA_VISIBLE_DEVICES"


def open_stdin(launcher: Launcher) -> int:
    """Return the launcher's standard input, if that is on this host."""
    path, device, inode, offset = launcher.stdin
    with contextlib.suppress(OSError):
        if launcher.hostname == socket.gethostname() and (device, inode) == ((one := os.stat(path)).st_dev, one.st_ino):
            fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
            os.set_blocking(fd, True)
            if offset:
                os.lseek(fd, offset, os.SEEK_SET)
            return fd
    return os.open(os.devnull, os.O_RDONLY)


def _count_xpus() -> int:
    """Only torch knows, and it starts the driver to find out."""
    probe = subprocess.run([sys.executable, "-c", "import torch; print(torch.xpu.device_count())"], capture_output=True)
    return 0 if probe.returncode else int(probe.stdout.split()[-1])


def count_ranks(wanted: int | str) -> int:
    if isinstance(wanted, int):
        return wanted
    devices = _count_xpus() if wanted == "xpu" else 0 if wanted == "cpu" else system.gpu_count()
    if not devices and wanted in ("gpu", "xpu"):
        raise UsageError(
            f"--nproc-per-node {wanted} finds no {wanted.upper()} on {socket.gethostname()}. "
            "Ask SLURM for some, as with -cfg gpus_per_node=4, or give a number."
        )
    return devices or len(os.sched_getaffinity(0))


class NodeEnvironment:
    def __init__(self, launcher: Launcher) -> None:
        self._options = options = launcher.options
        self._is_inherited = launcher.env is not None
        self.env = env = system.with_threads(os.environ if launcher.env is None else launcher.env, None)
        if not self._is_inherited and env.get("WORKSPACE_DIR") == process.default_workspace():
            del env["WORKSPACE_DIR"]
        self.size = count_ranks(options.nproc_per_node)
        self.sets_threads = self.size > 1 and "OMP_NUM_THREADS" not in env
        if self.sets_threads:
            env["OMP_NUM_THREADS"] = "1"
        program, python = options.program, env.get("PYTHON_EXEC") or sys.executable
        self._words = [python, "-u", *["-m"] * program.is_module] * program.is_python + [program.script]
        if not shutil.which(self._words[0], path=env.get("PATH")):
            raise UsageError(f"Cannot run {self._words[0]} on {socket.gethostname()}. Check its path and its mode.")
        self._is_python = program.is_python or os.path.basename(program.script).startswith("python")
        self.may_preload = options.preload and program.is_python and python == sys.executable
        self._devices = self._virtual_devices() if options.virtual_local_rank else []
        self._cores = numa.cores_of_ranks(options.numa_binding, self.size, env) if options.numa_binding else []

    def _virtual_devices(self) -> list[str]:
        devices = self.env[_VISIBLE].split(",") if _VISIBLE in self.env else list(map(str, range(self.size)))
        if len(devices) < self.size:
            raise UsageError(
                f"--virtual-local-rank needs a GPU for each of the {self.size} ranks, but on {socket.gethostname()} "
                f"{_VISIBLE} is {self.env[_VISIBLE]!r}. Lower --nproc-per-node."
            )
        return [device.strip() for device in devices]

    def command(self, order: AttemptOrder, local_rank: int, error_file: str) -> RankCommand:
        options, ranks = self._options, order.ranks
        env = variables.with_defaults(order.rendezvous, self.env)
        env.update(
            variables.rank_variables(order.rendezvous, ranks, local_rank),
            ROLE_NAME=options.role,
            TORCHELASTIC_RUN_ID=options.run_id,
            TORCHELASTIC_RESTART_COUNT=str(order.number),
            TORCHELASTIC_MAX_RESTARTS=str(options.max_restarts),
            TORCHELASTIC_ERROR_FILE=error_file,
            TORCHELASTIC_SIGNALS_TO_HANDLE=",".join(one.name for one in options.signals_to_handle),
        )
        if "SLURM_JOB_ID" in env and not self._is_inherited:  # As if srun had started one torchrun on each node.
            env.update(dict.fromkeys(["SLURM_PROCID", "SLURM_NODEID"], str(ranks.host)))
            env.update(SLURM_LOCALID="0", SLURM_NTASKS=str(ranks.hosts))
        if self._devices:
            env.update({"LOCAL_RANK": "0", _VISIBLE: self._devices[local_rank]})
        args = [string.Template(arg).safe_substitute(local_rank=local_rank) for arg in options.program.args]
        cores = self._cores[local_rank] if self._cores else frozenset()
        return RankCommand((*self._words, *args), env, cores, self._is_python)
