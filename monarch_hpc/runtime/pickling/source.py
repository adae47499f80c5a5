"""What the source of a module that travels by value says about its globals."""

from __future__ import annotations
import __future__

import ast
import functools
import linecache
import re
import sys
from collections.abc import Iterator
from importlib.util import resolve_name
from types import CodeType
from typing import Any

from monarch_hpc.runtime.pickling.namespaces import ABSENT, Namespace, is_by_value

_GENERATOR = re.compile(r"[\w.]*(?:Random|RandomState|default_rng|Generator\([\w.]*PCG64)\((?:seed=)?(\w*)\)+")
_IN_NO_FILE = ("<ipython-input", "<python-input", "<stdin>", "<string>")


def lines_in_memory(file: str) -> list[str] | None:
    """Return source that another process could not read from a file, such as a notebook's cell."""
    entry: Any = linecache.cache.get(file, ())
    return entry[2] if len(entry) == 4 and entry[1] is None else None


def remember(file: str, lines: list[str]) -> None:
    """Give tracebacks, debuggers and `inspect` a file's source, whatever is on disk here."""
    linecache.cache[file] = (0, None, lines, file)


@functools.lru_cache(4096)
def parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def _sources(namespace: Namespace) -> Iterator[tuple[str, str]]:
    """Yield the name and text of the module's file, or of a notebook's cells, the latest first."""
    values = namespace.values
    if isinstance(file := values.get("__file__"), str):
        yield file, "".join(linecache.getlines(file))
    if "get_ipython" in values:
        cells = [name for name in list(linecache.cache) if "ipykernel_" in name or name.startswith(_IN_NO_FILE)]
        yield from ((name, "".join(lines_in_memory(name) or ())) for name in reversed(cells))


@functools.lru_cache(4096)
def _imports(text: str) -> list[tuple[str, str, str]]:
    """Return the module, the name there and the name here, for each `from ... import`."""
    return [
        ("." * node.level + (node.module or ""), alias.name, alias.asname or alias.name)
        for node in ast.walk(parse(text))
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    ]


def imported_from(namespace: Namespace, name: str, value: Any) -> tuple[str, str] | None:
    """Return the module and name of a global that was imported from a module which procs can import too."""
    package = namespace.values.get("__package__")
    for _, text in _sources(namespace):
        for module, there, here in _imports(text):
            if here in (name, "*") and (package or not module.startswith(".")):
                module, there = resolve_name(module, package), name if here == "*" else there
                found = getattr(sys.modules.get(module), "__dict__", {}).get(there, ABSENT)
                if found is value and not is_by_value(module):
                    return module, there
    return None


def mentions(namespace: Namespace, word: str) -> bool:
    return any(word in text for _, text in _sources(namespace))


@functools.lru_cache(4096)
def _assigned(text: str) -> list[tuple[str, ast.expr]]:
    """Return each name that is assigned to, with the expression."""
    return [
        (target.id, node.value)
        for node in ast.walk(parse(text))
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value
        for target in (node.targets if isinstance(node, ast.Assign) else [node.target])
        if isinstance(target, ast.Name)
    ]


def is_unseeded(namespace: Namespace, name: str) -> bool:
    """Say whether a name only ever gets a random generator that seeds itself, as in `rng = default_rng()`."""
    texts = [text for _, text in _sources(namespace)]
    values = [value for text in texts for one, value in _assigned(text) if one == name]
    calls = [_GENERATOR.fullmatch(ast.unparse(value)) for value in values]
    is_seeded = any(re.search(rf"\b{name}\.(seed|set_?state|bit_generator)", text) for text in texts)
    has_no_seed = [call and (call[1] in ("", "None") or namespace.values.get(call[1], 0) is None) for call in calls]
    return bool(calls) and all(has_no_seed) and not is_seeded


def decorated_definition(namespace: Namespace, name: str) -> CodeType | None:
    """Return the code of the top-level statement that defines a decorated function."""
    is_postponed = namespace.values.get("annotations") is __future__.annotations
    flags = __future__.annotations.compiler_flag * is_postponed
    for file, text in _sources(namespace):
        for node in reversed(parse(text).body):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == name:
                statement = ast.Module([node], [])
                return compile(statement, file, "exec", flags, dont_inherit=True) if node.decorator_list else None
    return None
