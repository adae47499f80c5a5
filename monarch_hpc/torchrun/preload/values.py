"""What the planner knows of a value in the user's code, and which of the standard library's functions it trusts."""

from __future__ import annotations

import ast
import builtins
import enum
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


class Unsure(Exception):
    """The code may change what a later import does."""


class Opaque(enum.Enum):
    DATA = "text, numbers, files and containers of those, whose methods affect no import"
    OBJECT = "anything"


@dataclass(frozen=True)
class Known:
    """It is the same whenever this rank runs these files."""

    value: Any


@dataclass(frozen=True)
class Imported:
    """A library's module, or something in one."""

    name: str


@dataclass(eq=False)
class Scope:
    """One of the user's modules, or a call or a class in one."""

    names: dict[str, Value] = field(default_factory=dict)
    outer: Scope | None = None
    package: str = ""
    folders: list[str] = field(default_factory=list)  # Those of a package's modules.

    def look_up(self, name: str) -> Value:
        if name in self.names:
            return self.names[name]
        return self.outer.look_up(name) if self.outer else Imported(name if hasattr(builtins, name) else "?")


@dataclass(eq=False)
class UserFunction:
    node: ast.FunctionDef
    scope: Scope


Value = Opaque | Known | Imported | Scope | UserFunction
DATA, OBJECT = Opaque.DATA, Opaque.OBJECT

ENVIRON = Imported("os.environ")
# The planner calls these itself, if it knows their arguments.
PURE: dict[str, Callable[..., Any]] = {
    **{name: getattr(builtins, name) for name in ("str", "int", "float", "bool", "len", "min", "max")},
    **{
        f"os.path.{name}": getattr(os.path, name)
        for name in ("join", "dirname", "basename", "abspath", "realpath", "normpath", "split", "splitext")
    },
    "os.getcwd": os.getcwd,
    "os.cpu_count": os.cpu_count,
    "pathlib.Path": Path,
    "pathlib.Path.cwd": Path.cwd,
}
PURE_OF_PATHS = ("parent", "parents", "name", "stem", "resolve", "absolute", "joinpath", "with_name", "as_posix")
CONSTANTS = {"typing.TYPE_CHECKING": False, "os.sep": os.sep, "os.pathsep": os.pathsep, "os.pardir": os.pardir}
# Given data, these give data, and change nothing but files and output. A final dot stands for all of a module.
_HARMLESS = (
    "abs", "all", "any", "dict", "divmod", "enumerate", "exit", "format", "frozenset", "list", "open", "range", "repr",
    "round", "set", "sorted", "sum", "tuple", "zip",
    "argparse.", "datetime.", "json.", "math.", "os.path.", "pathlib.Path.", "platform.", "re.",
    "os.getpid", "os.getppid", "os.listdir", "os.makedirs", "os.mkdir", "os.write", "socket.gethostname",
    "sys.argv.index", "sys.exit", "sys.stderr.flush", "sys.stderr.write", "sys.stdout.flush", "sys.stdout.write",
    "time.monotonic", "time.perf_counter", "time.process_time", "time.sleep", "time.strftime", "time.time",
    "time.time_ns",
)  # fmt: skip
# These take anything, and only look at it or keep it.
LOOKING = ("print", "isinstance", "hasattr", "callable")
KEEPING = ("logging.getLogger", "typing.", "dataclasses.field", "collections.namedtuple", "enum.auto", "object")
# Reading these shows nothing that a fork has in common with others.
_READABLE = ("sys.argv", "sys.executable", "sys.platform", "sys.stderr", "sys.stdout", "sys.version", "os.name")
WRITERS = ("open", "makedirs", "mkdir", "write_text", "write_bytes", "touch", "unlink", "rename", "symlink_to")


def is_among(name: str, table: tuple[str, ...]) -> bool:
    return any(name.startswith(entry) if entry.endswith(".") else name == entry for entry in table)


def is_harmless(name: str) -> bool:
    return name in PURE or is_among(name, _HARMLESS)


def is_readable(value: Value) -> bool:
    return isinstance(value, Imported) and value.name.startswith(_READABLE)


def is_plain(value: Value) -> bool:
    """Say whether nothing that affects an import can be reached through a value."""
    return value is DATA or isinstance(value, Known) or (isinstance(value, Imported) and is_harmless(value.name))


def blurred(*values: Value) -> Opaque:
    """Return what is known of something that may be, or hold, any of these."""
    return DATA if all(map(is_plain, values)) else OBJECT
