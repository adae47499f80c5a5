"""Notices, while a preloader imports, when a library depends on which process it is in."""

from __future__ import annotations

import contextlib
import mmap
import os
import random
import sys
import tempfile
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NoReturn

from monarch_hpc.extension.system import frames
from monarch_hpc.torchrun.worker.fork_safety import ForkSeeds
from monarch_hpc.torchrun.worker.link import Message

# These only pass on what their callers ask for.
_CARRIERS = (
    "os", "collections.abc", "_collections_abc", "random", "secrets", "uuid", "importlib", "_frozen_importlib",
    "_frozen_importlib_external", "monarch_hpc.torchrun",
)  # fmt: skip
_SNAPSHOTS = "monarch_hpc.runtime.snapshots"
# What these do with the environment, the pid or random bytes as they load is right in every fork. Those in the first
# line look at all variables, to find their own or to pass them on.
_VETTED = (
    "ctypes.util", "fsspec.config", "git.cmd", "networkx", "platform", "subprocess", "tqdm.utils", "urllib.request",
    "filelock", "fsspec.spec", "logging", "multiprocess.process", "multiprocessing.process", "numpy", "psutil", "sympy",
    "tempfile", "torch.distributed._composable.contract", "transformers.utils.hub", "opentelemetry.context", _SNAPSHOTS,
    "joblib._multiprocessing_helpers", "scipy.stats._distribution_infrastructure",
)  # fmt: skip
# Large native code that reads no rank as it loads. Any other is searched for the variables' names.
_VETTED_NATIVE = (
    "/lib-dynload/", "/torch/", "/triton/", "/nvidia/", "/numpy/", "/scipy/", "/sklearn/", "/pandas/", "/pyarrow/",
    "/PIL/", "/tokenizers/", "/safetensors/", "/hf_xet/", "/regex/", "/yaml/",
)  # fmt: skip
_NAME_ENDINGS = ("RANK", "WORLD_SIZE", "MASTER_PORT", "RESTART_COUNT")
_TEMPLATES = "torch.distributed.nn.jit.instantiator"  # In some versions it makes a folder, and imports from that.
_STARTS_A_DRIVER = ("cuInit", "cudaGetDeviceCount", "cudaSetDevice", "hipInit", "MPI_Init", "MPI_Init_thread")
_NO_CUDA_INIT = "PYTORCH_NVML_BASED_CUDA_CHECK"  # With this, torch counts the GPUs and does not start CUDA.
_METADATA = (".egg-info", ".dist-info")  # An editable install leaves one among the user's files, and torch reads it.
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/lib", "/usr/local/", "/usr/share/")


def _is_within(module: str, packages: Iterable[str]) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def _caller(carriers: Iterable[str] = _CARRIERS) -> str:
    frame: FrameType | None = sys._getframe()
    while frame and _is_within(frames.module_of(frame), carriers):
        frame = frame.f_back
    return frames.module_of(frame) if frame else ""


def signature(path: str) -> list[int]:
    """Return what changes when a file does."""
    with contextlib.suppress(OSError):
        facts = os.stat(path)
        return [facts.st_ino, facts.st_size, facts.st_mtime_ns]
    return []


class _WatchedVariables(dict[bytes, bytes]):
    on_read: Callable[[str], None]

    def __getitem__(self, name: bytes) -> bytes:
        self.on_read(os.fsdecode(name))
        return super().__getitem__(name)


class _WatchedPid(int):
    def __init__(self, _: int) -> None:
        self.mark = {"alive"}  # Unlike a number, a set can have a weak reference.


class ImportWatch:
    """Its hooks are in place from `install` to `remove`, and act while it `is_on`.

    Args:
        pause: Gets the reason, and returns in a fork that is for one rank.
        give_up: Gets what the library does that no preloader may.
    """

    def __init__(
        self,
        order: Message,
        handlers: dict[str, Callable[..., object]],
        seeds: ForkSeeds,
        pause: Callable[[str], None],
        give_up: Callable[[str], NoReturn],
    ) -> None:
        self._handlers, self._seeds, self._pause, self._give_up = handlers, seeds, pause, give_up
        self.varying: set[str] = set(order["varying"])  # Those that differ among ranks or attempts.
        self.is_on = self._is_one_rank = False
        self.may_read_files = True
        self.is_starting = True  # Python may yet run the user's `sitecustomize`.
        self._folder: str = order["folder"]
        self._libraries = (*order["libraries"], f"{self._folder}/")
        self._read: set[str] = set()
        self._files: dict[str, list[int]] = {}
        self._made: list[str] = []
        self._pids: list[weakref.ref[set[str]]] = []
        self._variables = _WatchedVariables(os.environb)
        self._variables.on_read = partial(self._when_on, self._on_variable)
        self._undo = contextlib.ExitStack()

    def install(self) -> None:
        hooks: dict[str, Callable[..., None]] = {
            "exec": self._on_exec,
            "open": self._on_open,
            "import": self._on_import,
            "ctypes.dlopen": self._on_native,
            "ctypes.dlsym": self._on_symbol,
        }
        self._handlers.update({event: partial(self._when_on, hook) for event, hook in hooks.items()})
        self._handlers["os.putenv"] = self._handlers["os.unsetenv"] = self._on_set
        self._undo.callback(self._handlers.clear)
        self._undo.enter_context(self._watching_variables())
        self._replace(os, "getpid", partial(self._get_pid, os.getpid))
        for holder, name in ((os, "urandom"), (random, "_urandom")):
            self._wrap(holder, name, self._on_random_bytes)
        for name in ("exists", "isdir", "isfile"):
            self._wrap(os.path, name, self._on_look)
        self._wrap(Path, "exists", self._on_look)
        usual_seed = random.Random.seed

        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            usual_seed(generator, a, version)
            self._when_on(lambda: self._seeds.on_seed(generator, a is None, _is_within(_caller(), _VETTED)))

        self._replace(random.Random, "seed", seed)
        self._replace(tempfile, "mkdtemp", partial(self._make_folder, tempfile.mkdtemp))

    def remove(self) -> None:
        self._undo.close()
        for folder in self._made:  # An earlier rank has removed it at its exit.
            os.makedirs(folder, exist_ok=True)

    def _replace(self, holder: object, name: str, new: object) -> None:
        self._undo.callback(setattr, holder, name, getattr(holder, name))
        setattr(holder, name, new)

    def _wrap(self, holder: object, name: str, hook: Callable[..., object]) -> None:
        usual = getattr(holder, name)

        def watched(*args: Any, **options: Any) -> Any:
            self._when_on(hook, *args, **options)
            return usual(*args, **options)

        self._replace(holder, name, watched)

    @contextlib.contextmanager
    def _watching_variables(self) -> Iterator[None]:
        views, self._hides_cuda_check = (vars(os.environ), vars(os.environb)), _NO_CUDA_INIT not in os.environ
        for view in views:
            view["_data"] = self._variables
        os.environ.setdefault(_NO_CUDA_INIT, "1")
        yield
        if self._hides_cuda_check:
            os.environ.pop(_NO_CUDA_INIT, None)
        plain = dict(self._variables.items())
        for view in views:
            view["_data"] = plain

    def _when_on(self, hook: Callable[..., object], *args: Any, **options: Any) -> None:
        if self.is_on:
            self.is_on = False
            try:
                hook(*args, **options)
            finally:
                self.is_on = True

    def split(self) -> None:
        """Call this in a fork that has the variables of one rank, and is for no other."""
        self._is_one_rank = True

    def begin_step(self, is_import: bool) -> None:
        self.is_on, self._read = is_import, self._read & self.varying

    def environment(self) -> dict[str, str]:
        return {os.fsdecode(name): os.fsdecode(value) for name, value in self._variables.items()}

    def findings(self) -> Message:
        """Return the varying variables and the files that the imports have read, and the last one's variables."""
        return {"read": sorted(self._read & self.varying), "names": sorted(self._read), "files": self._files}

    def _depend_on(self, names: Collection[str], what: str) -> None:
        if "MASTER_PORT" in names:  # It is new in each attempt, and the library may go on to meet the other ranks.
            self._give_up(f"{what}, and so may depend on MASTER_PORT")
        if not self._is_one_rank:
            self._pause(f"{_caller()} {what}")
        self._read.update(names)

    def _on_variable(self, name: str) -> None:
        if name not in self.varying:
            self._read.add(name)
        elif not _is_within(_caller(), _VETTED):
            self._depend_on([name], f"reads {name}")

    def _on_random_bytes(self, *_: object) -> None:
        if not _is_within(caller := _caller(), _VETTED):
            self._give_up(f"uses random bytes, in {caller}")

    def _get_pid(self, usual: Callable[[], int]) -> int:
        """In a name, a pid need only differ among ranks. One that is kept as a number would name the wrong process."""
        if not self.is_on or _is_within(_caller(), _VETTED):
            return usual()
        self._when_on(self._depend_on, [], "uses its pid")
        pid = _WatchedPid(usual())
        self._pids.append(weakref.ref(pid.mark))
        return pid

    def fault(self) -> str:
        return "keeps its pid" if any(mark() for mark in self._pids) else ""

    def _on_set(self, raw: bytes, *_: object) -> None:
        name = os.fsdecode(raw)
        self._hides_cuda_check &= not (self.is_on and name == _NO_CUDA_INIT)
        if self.is_on and name in self.varying:
            self._give_up(f"sets {name}")

    def _on_import(self, name: str, file: str | None, *_: object) -> None:
        if name == "mpi4py.MPI":
            self._give_up("starts MPI")
        self._on_native(file)

    def _on_native(self, file: object) -> None:
        if isinstance(file, str) and "/" in file and not any(part in file for part in _VETTED_NATIVE):
            endings: tuple[str, ...] = ()
            with contextlib.suppress(OSError, ValueError), open(file, "rb") as opened:
                content = mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ)
                with content:
                    endings = tuple(ending for ending in _NAME_ENDINGS if content.find(f"{ending}\0".encode()) >= 0)
            if endings:
                self._depend_on([name for name in self.varying if name.endswith(endings)], f"loads {file}")

    def _on_symbol(self, _: object, name: object) -> None:
        if name in _STARTS_A_DRIVER:
            self._give_up(f"calls {name}")
        if name in ("getenv", "secure_getenv"):
            self._depend_on(self.varying, f"calls {name}")

    def _on_exec(self, code: CodeType) -> None:
        file = getattr(code, "co_filename", "")
        if file.startswith("/") and not file.startswith(self._libraries) and os.path.isfile(file):
            if not self.is_starting:
                self._give_up(f"imports {file}, which is no installed library")
            self._files.setdefault(file, signature(file))

    def _may_be_users(self, file: str) -> bool:
        """Say whether a file may hold the user's data or settings. `_on_exec` sees the user's code."""
        is_code = file.endswith((".py", ".pyc", ".__path_hook__")) or file in sys.path
        return not (is_code or file.startswith(self._libraries))

    def _on_open(self, path: object, mode: str | None, flags: int) -> None:
        if isinstance(path, int) or flags & os.O_ACCMODE != os.O_RDONLY:
            return
        if mode is None and _is_within(_caller(), [_SNAPSHOTS]):  # A batch job keeps its records with `os.open`.
            return
        file = os.path.abspath(os.fsdecode(path))  # type: ignore[arg-type]
        if self._may_be_users(file) and not file.startswith((*_SYSTEM_FOLDERS, f"{sys.prefix}/")):
            if not (self.may_read_files or os.path.dirname(file).endswith(_METADATA)):
                self._give_up(f"reads {file}, which the script may have written")
            self._files.setdefault(file, signature(file))

    def _on_look(self, path: object = None, **_: object) -> None:
        """A library may wait for a file, or do without it, that the script makes before the import."""
        if not self.may_read_files and isinstance(path, str | Path) and not os.path.lexists(path):
            file = os.path.abspath(path)
            if file.startswith(f"{os.getcwd()}/") and self._may_be_users(file):
                self._give_up(f"looks for {file}, which the script may have written")

    def _make_folder(self, usual: Callable[..., str], *args: Any, **options: Any) -> str:
        """Ranks would share a temporary folder, and the first to exit would remove it."""
        if not self.is_on:
            return usual(*args, **options)
        if _caller((*_CARRIERS, "tempfile")) != _TEMPLATES:
            self._give_up("makes a temporary folder")
        self._made.append(usual(dir=self._folder))
        return self._made[-1]
