"""What a proc takes over from its spawner on any host: the import path, the environment and torch's settings.

Each has a function for the spawner, and one for the proc or its daemon.
"""

from __future__ import annotations

import contextlib
import operator
import os
import re
import site
import sys
import zlib
from collections.abc import Mapping
from typing import Any, TypeVar

T = TypeVar("T")
_STANDARD, _SITE = b"\0standard", b"\0site"  # On an import path, these stand for the interpreter's own folders.
Changes = dict[bytes, bytes | None]


class _Inheritance:
    """What this process got as a proc. It tells the program's own changes from the rest."""

    def __init__(self) -> None:
        self.at_start: tuple[dict[bytes, bytes], Changes] | None = None  # Its environment, and its spawner's changes.
        self.torch_settings: dict[str, Any] = {}


_inherited = _Inheritance()


def _kind_of(entry: str, sites: list[str]) -> bytes | None:
    library = os.path.dirname(os.__file__)
    is_archive = entry.endswith(".zip") and os.path.dirname(entry) == os.path.dirname(library)
    if entry == library or is_archive or os.path.basename(entry) == "lib-dynload":
        return _STANDARD
    return b"%s%d" % (_SITE, sites.index(entry)) if entry in sites else None


def import_path() -> list[bytes]:
    """Return this process's import path, for an interpreter that may be installed elsewhere."""
    sites = site.getsitepackages()
    return list(dict.fromkeys(_kind_of(entry, sites) or os.fsencode(entry) for entry in map(os.path.abspath, sys.path)))


def adopt_import_path(path: list[bytes]) -> None:
    """Keep the spawner's order. What only this host has, as from its PYTHONPATH, stays beside its own folders."""
    sites, theirs = site.getsitepackages(), set(map(os.fsdecode, path))
    own = [entry for entry in sys.path if entry not in theirs]
    split = max((index + 1 for index, entry in enumerate(own) if _kind_of(entry, sites) == _STANDARD), default=0)
    marks = [one for one in path if one.startswith(_SITE)]  # With system site-packages, a venv has several.
    folders = {mark: [entry for entry in own if _kind_of(entry, sites) == mark] for mark in marks[1:]}
    later = {entry for entries in folders.values() for entry in entries}
    folders |= {
        _STANDARD: own[:split],
        **{mark: [one for one in own[split:] if one not in later] for mark in marks[:1]},
    }
    entries = [entry for one in path for entry in folders.get(one, [os.fsdecode(one)])]
    sys.path[:] = dict.fromkeys([*entries, *own])


STARTED_WITH = "MONARCH_STARTED_WITH"  # For a server: checksums of the variables of the shell that started it.
_OF_THE_JOB = re.compile(rb"(SLURM|SRUN|PMIX?|MONARCH)_.*|WORKSPACE_DIR")
_OF_THE_MACHINE = re.compile(rb".*_VISIBLE_DEVICES|HOSTNAME")
_OF_THE_SHELL = re.compile(
    rb"(SSH|XDG|DBUS|TMUX|TERM|LD|CONDA|_CONDA|LMOD|__LMOD|_ModuleTable|MODULE|BASH|VSCODE|JPY).*"
    rb"|.*PATH|PYTHONHOME|VIRTUAL_ENV|HOST|HOME|DISPLAY|TMPDIR|TMP|TEMP|PWD|OLDPWD|SHLVL|STY|MPLBACKEND|_"
)


def note_environment(inherited: Changes) -> None:
    _inherited.at_start = dict(os.environb), inherited


def differences(before: Mapping[T, T], after: Mapping[T, T]) -> dict[T, T | None]:
    """Return the variables that two environments do not share, with their values in the second."""
    return {name: after.get(name) for name in {**before, **after} if before.get(name) != after.get(name)}


def encoded(changes: Mapping[str, str | None]) -> Changes:
    return {os.fsencode(name): None if value is None else os.fsencode(value) for name, value in changes.items()}


def change_environment(changes: Changes) -> None:
    for name, value in changes.items():
        if value is None:
            os.environb.pop(name, None)
        else:
            os.environb[name] = value


def _first_environment() -> tuple[dict[bytes, bytes], Changes]:
    with open("/proc/self/environ", "rb") as file:
        return dict(entry.split(b"=", 1) for entry in file.read().split(b"\0") if b"=" in entry), {}


def environment_changes(is_same_machine: bool) -> Changes:
    """Return the variables that the program has set or removed, but for those that describe a host or a job."""
    before, inherited = _inherited.at_start or _first_environment()
    changes = inherited | differences(before, dict(os.environb))
    return {
        name: value
        for name, value in changes.items()
        if not _OF_THE_JOB.fullmatch(name) and (is_same_machine or not _OF_THE_MACHINE.fullmatch(name))
    }


def shell_variables() -> dict[bytes, bytes]:
    """Return the controller's variables that would mean the same on any host."""
    bound = (_OF_THE_JOB, _OF_THE_MACHINE, _OF_THE_SHELL)
    # Those of a proc, or of any process in a job, are its host's.
    variables = {} if _inherited.at_start or STARTED_WITH in os.environ else os.environb
    return {name: value for name, value in variables.items() if not any(kind.fullmatch(name) for kind in bound)}


def _checksum(name: bytes, value: bytes) -> str:
    return f"{zlib.crc32(name + b'=' + value):08x}"


def checksums() -> str:
    """Return the value of `STARTED_WITH` for a server that this process starts."""
    return " ".join(_checksum(*variable) for variable in os.environb.items())


def host_environment(shell: Mapping[bytes, bytes], changes: Changes) -> dict[bytes, bytes]:
    """Return this daemon's environment, with what the user has changed since its server was started."""
    old = os.environ.get(STARTED_WITH, "").split()
    newer = {name: value for name, value in shell.items() if old and _checksum(name, value) not in old}
    if "SLURM_JOB_ID" in os.environ and "HOSTNAME" in os.environ:  # srun hands the first node's on to all the others.
        newer[b"HOSTNAME"] = os.fsencode(os.uname().nodename)
    return {name: value for name, value in {**os.environb, **newer, **changes}.items() if value is not None}


# How srun, mpirun and torchrun tell a process which task it is. `srun` in a proc would also obey the bindings.
_OF_THE_TASK = re.compile(
    r"SLURM_(PROCID|LOCALID|NODEID|GTIDS|TASK_PID|NTASKS|NPROCS|NTASKS_PER_.*|STEPID|STEP_(?!GPUS).*|LAUNCH_NODE_IPADDR"
    r"|SRUN_COMM_.*|PTY_.*|CPU_BIND.*|MEM_BIND.*|DISTRIBUTION|MPI_TYPE|PMI.*)(_HET_GROUP_\d+)?"
    r"|(PMI|PMIX|PALS|OMPI_COMM_WORLD|MV2_COMM_WORLD|OMPI_MCA_(ess|orte))_.*|OMPI_(UNIVERSE_SIZE|MCA_(ess|pmix))"
    r"|MPI_LOCAL(RANKID|NRANKS)|TORCHELASTIC_(RUN_ID|USE_AGENT_STORE|ERROR_FILE)"
)
_OF_THE_WORKER = re.compile(r"(|LOCAL_|GROUP_|ROLE_)(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)")


def without_task(env: Mapping[str, T]) -> dict[str, T]:
    """Leave out the ranks of the daemon or the spawner, which libraries in a proc would take for its own."""
    kinds = (_OF_THE_TASK, _OF_THE_WORKER) if "TORCHELASTIC_RUN_ID" in env else (_OF_THE_TASK,)
    return {name: value for name, value in env.items() if not any(kind.fullmatch(name) for kind in kinds)}


_THREADS = "OMP_NUM_THREADS", "MONARCH_DEFAULT_THREADS"  # They are equal if the number is ours.


def with_threads(env: Mapping[str, str], count: int | None) -> dict[str, str]:
    """Return `env` with this default for the size of thread pools, or with none. The user's own number stays."""
    if env.get(_THREADS[0]) != env.get(_THREADS[1]):
        return dict(env)
    others = {name: value for name, value in env.items() if name not in _THREADS}
    return others | dict.fromkeys(_THREADS if count else (), str(count))


# With torch's defaults. A name is an attribute, or else the functions that get and set a value. The older ways to set
# a precision come first: torch refuses to read them after a newer one was used.
_TORCH_SETTINGS: dict[str, Any] = {
    "get_float32_matmul_precision set_float32_matmul_precision": "highest",
    "are_deterministic_algorithms_enabled use_deterministic_algorithms": False,
    "get_default_dtype set_default_dtype": "torch.float32",
    **{f"backends.cudnn.{name}": name in ("enabled", "allow_tf32") for name in ("enabled", "allow_tf32", "benchmark")},
    "backends.cudnn.deterministic": False,
    "backends.mkldnn.enabled": True,
    "backends.mkldnn.deterministic": False,
    **{f"backends.cuda.matmul.allow_{kind}_reduced_precision_reduction": True for kind in ("fp16", "bf16")},
    **{f"backends.{part}fp32_precision": "none" for part in ("", "cuda.matmul.", "cudnn.")},
    **{f"backends.cudnn.{part}.fp32_precision": "tf32" for part in ("conv", "rnn")},
    **{
        f"backends.cuda.{kind}_sdp_enabled backends.cuda.enable_{kind}_sdp": True
        for kind in ("flash", "mem_efficient", "math", "cudnn")
    },
}
_WARN_ONLY = "is_deterministic_algorithms_warn_only_enabled"


def _read(torch: Any, setting: str) -> Any:
    value = operator.attrgetter(setting.split()[0])(torch)
    value = value() if callable(value) else value
    return str(value) if isinstance(value, torch.dtype) else value


def torch_settings() -> dict[str, Any]:
    """Return those that the program has changed."""
    changed = {}
    for setting, default in {**_TORCH_SETTINGS, _WARN_ONLY: False}.items() if "torch" in sys.modules else ():
        with contextlib.suppress(AttributeError, RuntimeError):
            if (value := _read(sys.modules["torch"], setting)) != default:
                changed[setting] = value
    return changed


def adopt_torch_settings(settings: Mapping[str, Any], torch: Any) -> None:
    _write(settings, torch)
    _inherited.torch_settings.update(settings)


def forget_torch_settings(torch: Any) -> None:
    """Go back to torch's defaults for the settings that this proc has adopted, and has not changed since."""
    now, adopted = torch_settings(), _inherited.torch_settings
    _write({name: _TORCH_SETTINGS[name] for name in _TORCH_SETTINGS if now.get(name, ()) == adopted.get(name)}, torch)
    adopted.clear()


def _write(settings: Mapping[str, Any], torch: Any) -> None:
    for setting in filter(settings.__contains__, _TORCH_SETTINGS):
        value, name = settings[setting], setting.split()[-1]
        if _read(torch, setting) == value:  # An earlier setting has implied it.
            continue
        if " " not in setting:
            holder, _, name = name.rpartition(".")
            setattr(operator.attrgetter(holder)(torch), name, value)
        elif name == "use_deterministic_algorithms":
            torch.use_deterministic_algorithms(value, warn_only=_WARN_ONLY in settings)
        else:
            operator.attrgetter(name)(torch)(getattr(torch, value[6:]) if name == "set_default_dtype" else value)
