"""Functions by value: their code, their closures, and the globals that they use."""

from __future__ import annotations

import builtins
import contextlib
import dis
import functools
import marshal
import re
import sys
from collections.abc import Iterable, Mapping
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from monarch_hpc.runtime.pickling import source
from monarch_hpc.runtime.pickling.namespaces import Namespace, is_by_value, process

_GLOBAL_OPS = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_SLOTS = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")
_READS_ANY_GLOBAL = {"globals", "eval", "exec"}
_NEVER_SENT = re.compile(r"__(builtins|spec|loader|getattr|cached)__|_+|_\d+|_i+\d*|_[iod]h|In|Out|get_ipython")


def is_importable(value: Any) -> bool:
    """Say whether any process finds a function by its module and name."""
    module = getattr(value, "__module__", None)
    if not isinstance(module, str) or module not in sys.modules:
        return False
    found: Any = sys.modules[module]
    for part in getattr(value, "__qualname__", "<none>").split("."):
        found = getattr(found, part, None) if module != "__main__" else None
    return found is value and not is_by_value(module)


@functools.lru_cache(1 << 16)
def is_sent(name: str) -> bool:
    """The others belong to the import system, or are a notebook's history."""
    return not _NEVER_SENT.fullmatch(name)


@functools.lru_cache(4096)
def _names_in(code: CodeType) -> tuple[tuple[str, ...], frozenset[str]]:
    """Return the globals that code uses, and all its names, with those of the code nested in it."""
    used = [op.argval for op in dis.get_instructions(code) if op.opname in _GLOBAL_OPS]
    names = set(code.co_names)
    for nested in [_names_in(constant) for constant in code.co_consts if type(constant) is CodeType]:
        used += nested[0]
        names |= nested[1]
    return tuple(dict.fromkeys(used)), frozenset(names)


def annotations_of(value: Any) -> dict[str, Any]:
    try:
        return value.__annotations__
    except NameError:  # Python 3.14 evaluates them only now.
        import annotationlib

        return annotationlib.get_annotations(value, format=annotationlib.Format.STRING)


def names_in_annotations(annotations: Mapping[str, Any]) -> list[str]:
    """`typing.get_type_hints` looks these up."""
    return [name for text in annotations.values() if type(text) is str for name in re.findall(r"(?<![.\w])\w+", text)]


def all_globals(values: Mapping[str, Any]) -> list[str]:
    """Return the names to send for a whole module."""
    return list(filter(is_sent, list(values)))


def globals_used_by(code: CodeType) -> tuple[str, ...]:
    """Return the names of the globals that code uses, with those of the code nested in it."""
    return _names_in(code)[0]


def globals_of(code: CodeType, values: Mapping[str, Any]) -> Iterable[str]:
    """Return the names of the globals to send for code, which are all if it can look any up."""
    used = globals_used_by(code)
    if not _READS_ANY_GLOBAL.isdisjoint(name for name in used if name not in values):
        return all_globals(values)
    return [name for name in used if not name.startswith("__") or is_sent(name)]


def names_for(function: FunctionType) -> list[str]:
    return [*globals_of(function.__code__, function.__globals__), *names_in_annotations(annotations_of(function))]


def submodules_of(code: CodeType, values: Iterable[Any]) -> list[ModuleType]:
    """After `import a.b`, code reaches `a.b` through `a`, and importing `a` alone would not do."""
    packages = [value.__name__ for value in values if isinstance(value, ModuleType)]
    found = []
    for package in packages:
        for name in sorted(_names_in(code)[1]):
            if isinstance(module := sys.modules.get(f"{package}.{name}"), ModuleType) and module not in found:
                found.append(module)
                packages.append(f"{package}.{name}")
    return found


def closed_over(function: FunctionType) -> dict[str, Any]:
    """Return the values in a function's closure, by name."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is empty.
            values[name] = cell.cell_contents
    return values


def reduce_function(
    function: FunctionType, scope: Namespace | ModuleType | dict[str, Any], copies: dict[str, Any], after: Any = ()
) -> tuple[Any, ...]:
    """Pickle a function that runs in `scope`, with `copies` added to that. `after` is loaded along with it."""
    code, values = function.__code__, function.__globals__
    reached = [*(values.get(name) for name in globals_used_by(code)), *closed_over(function).values()]
    slots = {name: getattr(function, name) for name in _SLOTS} | {"__annotations__": annotations_of(function)}
    state = (slots, vars(function), copies, submodules_of(code, reached), after)
    return _make_function, (code, scope, function.__closure__), state, None, None, _fill_function


def _make_function(code: CodeType, scope: Any, closure: tuple[CellType, ...] | None) -> FunctionType:
    """Simulator histories name this function, so it keeps its name and place."""
    values = scope.values if type(scope) is Namespace else scope if type(scope) is dict else vars(scope)
    values.setdefault("__builtins__", builtins)
    return FunctionType(code, values, None, None, closure)


def _fill_function(function: FunctionType, state: tuple[Any, ...]) -> None:
    slots, attributes, copies, *_ = state
    for name, value in slots.items():
        setattr(function, name, value)
    vars(function).update(attributes)
    function.__globals__.update(copies)


def reduce_cell(cell: CellType) -> tuple[Any, ...]:
    """A cell is an object of its own, so functions that share a variable still do."""
    try:
        return _make_cell, (), (cell.cell_contents,), None, None, _fill_cell
    except ValueError:
        return _make_cell, ()


def _make_cell() -> CellType:
    return CellType()


def _fill_cell(cell: CellType, state: tuple[Any]) -> None:
    cell.cell_contents = state[0]


@functools.lru_cache(4096)
def _marshalled(code: CodeType, file: str) -> bytes:
    """The same code must give the same bytes, and `marshal` goes by reference counts."""
    return marshal.dumps(code)


def reduce_code(code: CodeType) -> tuple[Any, ...]:
    """cloudpickle drops the file name, which tracebacks and pdb need."""
    file = code.co_filename
    lines = source.lines_in_memory(file) if file != process.script_file else None
    return _load_code, (_marshalled(code, file), lines)


def _load_code(data: bytes, lines: list[str] | None) -> CodeType:
    code = marshal.loads(data)
    if lines and not source.lines_in_memory(code.co_filename):
        source.remember(code.co_filename, lines)
    return code
