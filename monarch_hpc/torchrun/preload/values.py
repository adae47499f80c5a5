"""What the planner knows of a value in the user's code, and which of the standard library's functions it trusts."""

from __future__ import annotations

import ast
import builtins
import enum
import logging
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple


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
class Table:
    """A list, a set or a dict, such as one of variables or a registry of classes; or a parser of arguments."""

    content: Any = None  # None if it is not known. Its items cannot change.
    holds_objects: bool = False
    is_shared: bool = False  # Something that counts as `DATA` may be it, or hold it.

    @property
    def item(self) -> Opaque:
        return OBJECT if self.holds_objects else DATA

    def store(self, *items: Value) -> None:
        self.content = None
        self.holds_objects |= blurred(*items) is OBJECT
        if self.holds_objects and self.is_shared:
            raise Unsure


@dataclass(eq=False)
class Scope:
    """One of the user's modules, or a call, a class or an instance in one."""

    kind: str = "module"
    names: dict[str, Value] = field(default_factory=dict)
    outer: Scope | None = None
    doubt: int = 0  # The evaluator's, when this was made.
    package: str = ""
    folders: list[str] = field(default_factory=list)  # Those of a package's modules.
    base: Scope | None = None  # That of a class, or the class of an instance.
    global_names: set[str] = field(default_factory=set)
    results: list[Value] = field(default_factory=list)  # What a call may have returned by now.

    def look_up(self, name: str) -> Value:
        if name in self.names:
            return self.names[name]
        return self.outer.look_up(name) if self.outer else Imported(name if hasattr(builtins, name) else "?")

    def member(self, name: str) -> Value | None:
        return self.names.get(name) or (self.base.member(name) if self.base else None)

    @property
    def module(self) -> Scope:
        return self.outer.module if self.outer else self


@dataclass(frozen=True, eq=False)
class UserFunction:
    node: ast.FunctionDef
    scope: Scope
    defaults: dict[str, Value]
    binds: str = "instance"  # The kind of scope that it gets first, as a method.
    first: tuple[Value, ...] = ()


class Pair(NamedTuple):
    """A tuple that is there to be unpacked."""

    first: Value
    second: Value


Value = Opaque | Known | Imported | Table | Scope | UserFunction | Pair
DATA, OBJECT = Opaque.DATA, Opaque.OBJECT

ENVIRON, PATH, ARGV = Imported("os.environ"), Imported("sys.path"), Imported("sys.argv")
# The planner calls these itself, if it knows their arguments.
PURE: dict[str, Callable[..., Any]] = {
    **{name: getattr(builtins, name) for name in ("str", "int", "float", "bool", "len", "min", "max", "range")},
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
CONSTANTS = {
    "typing.TYPE_CHECKING": False,
    **{f"logging.{name}": getattr(logging, name) for name in ("DEBUG", "INFO", "WARN", "WARNING", "ERROR")},
    **{f"os.{name}": getattr(os, name) for name in ("sep", "pathsep", "pardir", "name")},
    **{f"sys.{name}": getattr(sys, name) for name in ("platform", "version_info")},
}
# Given data, these give data, and change nothing but files and output. A final dot stands for all of a module.
_HARMLESS = (
    "abs", "all", "any", "dict", "divmod", "enumerate", "exit", "format", "frozenset", "list", "open", "repr",
    "round", "set", "sorted", "sum", "tuple", "zip",
    "argparse.", "datetime.", "json.", "math.", "os.path.", "pathlib.Path.", "platform.", "re.",
    "os.getpid", "os.getppid", "os.listdir", "os.makedirs", "os.mkdir", "os.write", "socket.gethostname",
    "sys.argv.index", "sys.exit", "sys.stderr.flush", "sys.stderr.write", "sys.stdout.flush", "sys.stdout.write",
    "time.monotonic", "time.perf_counter", "time.process_time", "time.sleep", "time.strftime", "time.time",
    "time.time_ns", "os.fsync", "os.getuid", "os.remove", "os.replace", "os.uname", "sys.stdout.isatty",
    "importlib.metadata.version", "packaging.version.", "torch.cuda.device_count", "torch.cuda.is_available",
    "logging.FileHandler", "logging.Formatter", "logging.NullHandler", "logging.StreamHandler", "struct.", "textwrap.",
    "torch.distributed.is_available", "torch.distributed.is_initialized", "torch.tensor", "numpy.array",
    "torch.device", "transformers.utils.check_min_version", "transformers.utils.versions.require_version",
)  # fmt: skip
# These take anything, and only look at it or keep it.
LOOKING = ("print", "isinstance", "issubclass", "hasattr", "callable", "warnings.warn")
KEEPING = (
    "object", "property", "type", "typing.", "typing_extensions.", "collections.namedtuple", "contextvars.ContextVar",
    "dataclasses.field", "enum.auto", "functools.partial", "threading.Lock", "threading.RLock", "threading.local",
    "logging.getLogger", "transformers.logging.get_logger", "transformers.utils.logging.get_logger",
)  # fmt: skip
TABLES = ("dict", "list", "set", "collections.OrderedDict", "collections.defaultdict")
READING_TABLES = ("get", "items", "keys", "values")
CHANGING_TABLES = ("add", "append", "extend", "insert", "pop", "setdefault", "update")
TEXT_ATTRIBUTES = ("__doc__", "__file__", "__module__", "__name__", "__qualname__", "__version__")
EXITS = ("exit", "sys.exit")
# Reading these shows nothing that a fork has in common with others.
_READABLE = ("sys.argv", "sys.executable", "sys.stderr", "sys.stdout", "sys.version")
# A script that sleeps may be waiting for the files of another rank.
WRITERS = (
    "open", "makedirs", "mkdir", "remove", "rename", "replace", "sleep", "symlink_to", "touch", "unlink", "write_bytes",
    "write_text",
)  # fmt: skip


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
    """Return what is known of something that may be, or hold, any of these. It may change the tables among them."""
    for table in values:
        if isinstance(table, Table):
            table.content, table.is_shared = None, True
    return DATA if all(is_plain(read(value)) for value in values) else OBJECT


def read(value: Value) -> Value:
    """Return a value as something sees it that does not keep it."""
    if isinstance(value, Table):
        return value.item if value.content is None else Known(value.content)
    return value


def computed(result: object) -> Value:
    """Return what stands for a result that Python has computed for the planner."""
    if isinstance(result, list | dict | set):
        return Table(None if isinstance(result, set) else result)  # The order of a set differs among processes.
    return Known(result)
