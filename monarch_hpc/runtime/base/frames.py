"""Says whose a frame, a file or a module is: the user's, a library's, or that of one of our parts.

No other file tells that from a name, since a move would break it silently. A test checks `PATHS` against the tree.
"""

from __future__ import annotations

import functools
import os
import site
import sys
from types import CodeType, FrameType, ModuleType

import monarch_hpc

PACKAGE = os.path.dirname(os.path.abspath(monarch_hpc.__file__))
_STDLIB = os.path.dirname(os.__file__)

# Our files and folders, relative to the package, by the role that their frames play.
PATHS = {
    "runtime": ("runtime/", "actor/", "extension/", "keywords.py"),
    "tensor engine": ("tensor/", "torch_internals.py"),
    "tools": ("debugger/", "observe/", "shape.py"),
    "wrappers": ("actor/telemetry.py", "runtime/execution/exporting.py"),
    "runners": ("runtime/execution/runner.py", "runtime/execution/async_runner.py"),
    "main loops": ("runtime/proc/main.py", "tensor/worker/executor.py"),
    "debug session": ("debugger/session.py",),
}


def _under(folder: str, paths: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(f"{folder}/{path}" for path in paths)


# The frames of this process.

_OURS = f"{PACKAGE}/"
_RUNTIME = _under(PACKAGE, PATHS["runtime"])
_TENSOR_ENGINE = _under(PACKAGE, PATHS["tensor engine"])
_WRAPPERS = _under(PACKAGE, PATHS["wrappers"])


def is_ours(file: str) -> bool:
    return file.startswith(_OURS)


def is_runtime(file: str) -> bool:
    """Say whether a file only carries calls, so that a traceback is clearer without it."""
    return file.startswith(_RUNTIME)


def is_tensor_engine(file: str) -> bool:
    return file.startswith(_TENSOR_ENGINE)


def is_wrapper(file: str) -> bool:
    """Say whether a file of ours has decorators, whose frames lie between those of the user's code."""
    return file in _WRAPPERS


@functools.cache
def installed_folders() -> tuple[str, ...]:
    folders = (_STDLIB, *site.getsitepackages(), site.getusersitepackages(), PACKAGE)
    return (*(f"{folder}/" for folder in folders), "<frozen")


def is_installed(file: str) -> bool:
    """Say whether code is a library's or ours, and not the user's own."""
    return file.startswith(installed_folders())


def belongs_to(file: str, module: ModuleType) -> bool:
    """Say whether a file is a module's own, or lies anywhere in it if it is a package."""
    own = str(module.__file__)
    return file.startswith(own.removesuffix("__init__.py")) if own.endswith("/__init__.py") else file == own


def is_from_file(code: CodeType, file: object) -> bool:
    return code.co_filename == file


def was_defined_as(code: CodeType, name: str) -> bool:
    """Say whether a function's `def` has this name, whatever a decorator has called it since."""
    return code.co_name == name


def function_in(code: CodeType, package: ModuleType) -> tuple[str, str] | None:
    """Return the names of a function's file and of the function, if it is a package's."""
    return (os.path.basename(code.co_filename), code.co_name) if belongs_to(code.co_filename, package) else None


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_in_module(frame: FrameType | None, names: tuple[str, ...]) -> bool:
    """Say whether a frame runs in one of the modules with exactly these names."""
    return frame is not None and frame.f_globals.get("__name__") in names


def is_in_stdlib(frame: FrameType) -> bool:
    return module_of(frame).partition(".")[0] in sys.stdlib_module_names


def is_our_class(kind: type) -> bool:
    return str(kind.__module__).startswith("monarch_hpc.")


# The frames that other processes report. Only a path's last parts count, since their hosts may keep things elsewhere.

_ANY_STDLIB = f"/{os.path.basename(_STDLIB)}"
_REPORTED_INTERNALS = _under("/monarch_hpc", PATHS["runtime"] + PATHS["tools"])
_REPORTED_MAIN_LOOPS = _under("/monarch_hpc", PATHS["runners"] + PATHS["main loops"])
_REPORTED_SESSION = _under("/monarch_hpc", PATHS["debug session"])
_REPORTED_CARRIERS = _under(_ANY_STDLIB, ("threading.py", "asyncio/", "selectors.py", "contextlib.py", "queue.py"))


def is_reported_internal(file: str) -> bool:
    """Say whether a file is the runtime's or one of our tools', which a listing of stacks leaves out."""
    return any(part in file for part in _REPORTED_INTERNALS)


def is_reported_carrier(file: str) -> bool:
    """Say whether a file is one of the standard library's on which the runtime's threads start and wait."""
    return any(part in file for part in _REPORTED_CARRIERS)


def is_reported_main_loop(file: str) -> bool:
    """Say whether a thread with this file on its stack runs an actor, a proc's main loop or a tensor stream."""
    return file.endswith(_REPORTED_MAIN_LOOPS)


def is_reported_debug_session(file: str) -> bool:
    return file.endswith(_REPORTED_SESSION)


def is_reported_collective(file: str) -> bool:
    """Say whether a thread whose innermost frame is in this file may be waiting for other ranks."""
    return any(f"/torch/{part}/" in file for part in ("distributed", "autograd", "nn/parallel"))


def is_reported_bdb(file: str) -> bool:
    """Say whether a file is the base of pdb, where the frames of the paused code end."""
    return file.endswith(f"{_ANY_STDLIB}/bdb.py")
