"""What the operating system and the job give a host, and how our own processes start on it."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import glob
import os
import signal
import stat
import sys
import tempfile

import monarch_hpc
from monarch_hpc.runtime.base.frames import PACKAGE

_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36
_MFD_CLOEXEC = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LONGEST_TEMP_DIR = 50  # A socket's path has at most 107 characters.
PYTHON_VERSION = "{}.{}".format(*sys.version_info)
VERSIONS = f"Python {PYTHON_VERSION} with monarch-hpc {monarch_hpc.__version__}"
PYTHON_VARIABLE = "MONARCH_PYTHON"  # The interpreter for procs, in place of the daemon's.
PROC_VARIABLE = "MONARCH_PROC"  # A proc's name, which the processes that it starts inherit.
STACKS_SIGNAL = signal.SIGRTMIN + 5
INTERRUPT_SIGNAL = signal.SIGRTMIN + 6
# What users give to sbatch's `--signal`. It goes to every step of a job, and at some sites to every process.
WARNINGS = signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGXCPU
MPICH_MEMORY = "mpich_shm_"  # MPICH makes this file as it starts, and removes it only when it is finalized.
LIBC = ctypes.CDLL(None, use_errno=True)


def python_args(module: str) -> list[str]:
    """Return the arguments that make Python run `main` of one of our modules.

    With `-m`, a user's `random.py` in the working directory would shadow the standard library's.
    """
    path = f"sys.path[:] = [*filter(None, sys.path), {os.path.dirname(PACKAGE)!r}]"
    flags = ["-P"] * (sys.version_info >= (3, 11))  # From 3.13 on, `-c` itself imports `linecache`.
    return [*flags, "-c", f"import sys; {path}; from monarch_hpc.{module} import main; main()"]


FORK_SERVER_ARGS = python_args("runtime.daemon.forkserver")


def private_folder() -> str:
    """Make a folder for sockets, which only this user can enter."""
    parent = tempfile.gettempdir()
    return tempfile.mkdtemp(prefix="monarch-", dir=parent if len(parent) <= _LONGEST_TEMP_DIR else "/tmp")


def keep_folder(folder: str) -> int:
    """Return a descriptor that keeps systemd's cleaner out of a folder while it is open."""
    fd = os.open(folder, os.O_RDONLY)
    with contextlib.suppress(OSError):
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    return fd


def make_private(folder: str) -> bool:
    """Close a folder to others, and say whether it is there and is this user's."""
    with contextlib.suppress(FileNotFoundError):
        found = os.lstat(folder)
        if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid():
            if found.st_mode & 0o077:
                os.chmod(folder, 0o700)
            return True
    return False


def memory_file(name: str) -> int:
    """Return the descriptor of a new file in memory. conda-forge's Python has no `os.memfd_create`."""
    if (fd := LIBC.memfd_create(name.encode(), _MFD_CLOEXEC)) < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return fd


def unlink_shared_memory(pid: int, *prefixes: str) -> None:
    """Remove the names of the files in /dev/shm that a process has open or mapped, so that they go when it does."""
    held = []
    for link in glob.glob(f"/proc/{pid}/fd/*"):
        with contextlib.suppress(OSError):
            held.append(os.readlink(link))
    with contextlib.suppress(OSError), open(f"/proc/{pid}/maps", errors="replace") as maps:
        held += [line.split(maxsplit=5)[-1].rstrip() for line in maps if "/dev/shm/" in line]
    for path in held:
        if path.startswith(tuple(f"/dev/shm/{prefix}" for prefix in prefixes)):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)


def stacks_file(folder: str, name: str) -> str:
    """Return where a process writes its stacks on `STACKS_SIGNAL`. The first line is the thread to send that to."""
    return f"{folder}/{name}-stacks"


def children_socket(folder: str, name: str) -> str:
    """Return where a proc's children ask it for parts of the script."""
    return f"{folder}/{name}-children"


def default_workspace(folder: str) -> str:
    return f"{folder}/workspace"


def synced_path(folder: str) -> list[str]:
    """Return the folders that syncs to this host have put first on its procs' import path."""
    try:
        with open(f"{folder}/import-path", "rb") as file:
            return os.fsdecode(file.read()).split("\0")
    except FileNotFoundError:
        return []


def write_synced_path(folder: str, entries: list[str]) -> None:
    with open(draft := f"{folder}/import-path-{os.getpid()}", "wb") as file:
        file.write(os.fsencode("\0".join(dict.fromkeys(entries))))
    os.rename(draft, f"{folder}/import-path")


def keep_freed_memory() -> None:
    """Start malloc at the limits to which it would grow by itself, after many blocks that it maps and clears anew."""
    if not any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ):
        LIBC.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        LIBC.mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def set_name(name: str) -> None:
    LIBC.prctl(_PR_SET_NAME, name.encode(errors="replace")[:15], 0, 0, 0)


def die_with_parent() -> None:
    LIBC.prctl(_PR_SET_PDEATHSIG, 9, 0, 0, 0)


def adopt_orphans() -> None:
    LIBC.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def set_exit_status(status: int) -> None:
    """Replace the exit status from an `atexit` hook, without cutting short the hooks that follow."""
    LIBC["__cxa_atexit"](LIBC._exit, ctypes.c_void_p(status), None)


def describe_exit(code: int) -> str:
    """Say how a process has ended, given its exit status or minus its signal."""
    names = {-known: known.name for known in signal.Signals}
    return (
        f"exited with status {code}" if code >= 0 else f"was killed by {names.get(code, 'a signal')} (signal {-code})"
    )


def cpu_count() -> int:
    """Return the number of cores that this process may use."""
    given = (os.environ.get(name, "") for name in ("MONARCH_CPUS", "SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"))
    return min([len(os.sched_getaffinity(0)), *(int(text) for text in given if text.isdecimal() and int(text))])


def gpu_count() -> int:
    """Return the number of GPUs that this process may use, without starting a driver."""
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        if name in os.environ:
            return sum(device.strip() not in ("", "-1", "NoDevFiles") for device in os.environ[name].split(","))
    if "SLURM_JOB_NODELIST" in os.environ:  # An ssh login to a job's node has only the job's id, and its cgroup.
        return 0
    return sum(os.access(device, os.R_OK | os.W_OK) for device in glob.glob("/dev/nvidia[0-9]*"))


def oom_kills() -> int:
    """Return how many processes this cgroup has lost for lack of memory; 0 if it does not say."""
    with open("/proc/self/cgroup") as file:
        groups = {kinds: path for _, kinds, path in (line.rstrip("\n").split(":", 2) for line in file)}
    v1, v2 = f"memory{groups.get('memory')}/memory.oom_control", f"{groups.get('')}/memory.events"
    for path in filter(os.path.exists, (f"/sys/fs/cgroup/{v1}", f"/sys/fs/cgroup/{v2}")):
        with open(path) as file:
            return int(dict(line.split() for line in file).get("oom_kill", 0))
    return 0


def _parse_list(text: str) -> set[int]:
    spans = [part.strip().split("-") for part in text.split(",")]
    return {number for span in spans for number in range(int(span[0]), min(int(span[-1]), 1 << 16) + 1)}


def bind_to(binding: dict[str, str]) -> None:
    """Keep this process on the cores that one entry of `proc_bind` names."""
    for key, value in binding.items():
        cores = _parse_list(str(value))
        if key == "cpunodebind":
            nodes, cores = cores, set()
            for node in nodes:
                with open(f"/sys/devices/system/node/node{node}/cpulist") as file:
                    cores |= _parse_list(file.read())
        allowed = os.sched_getaffinity(0)
        if not cores & allowed:
            raise ValueError(f"proc_bind {binding} names none of the cores of this job, which are {sorted(allowed)}.")
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cores & allowed)
