"""A digest of a value that is the same in every run, and changes when the value or the user's code behind it does.

Code counts by what it does, and not by its file or lines. Installed libraries count by name alone.
"""

from __future__ import annotations

import dis
import functools
import hashlib
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from types import CodeType, FunctionType, ModuleType
from typing import Any

from monarch_hpc.extension import encoding
from monarch_hpc.extension.encoding import ATOMS
from monarch_hpc.pool.results.sources import Sources

_OF_CODE = (
    "co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_cellvars", "co_argcount",
    "co_kwonlyargcount", "co_posonlyargcount", "co_flags", "co_exceptiontable",
)  # fmt: skip
_PLAIN = ATOMS | {list, tuple, dict}


class _Hash:
    def __init__(self) -> None:
        self.state = hashlib.sha256()
        self.write = lambda data: self.state.update(data.raw() if hasattr(data, "raw") else data)


class _KeyPickler(encoding.BasePickler):
    def __init__(self, file: _Hash, digester: Digester, is_definition: bool) -> None:
        super().__init__(file)
        self._digester, self.is_definition = digester, is_definition

    def persistent_id(self, value: Any) -> bytes | None:
        if type(value) is str:  # Equal strings count alike, whether or not they are one object.
            return b"'" + value.encode(errors="surrogatepass")
        return None if type(value) in _PLAIN else self._digester.stand_in(value)


def _imported_by(code: CodeType) -> Iterator[str]:
    module = ""
    for op in dis.get_instructions(code):
        if op.opname == "IMPORT_NAME":
            yield (module := op.argval)
        elif op.opname == "IMPORT_FROM":
            yield f"{module}.{op.argval}"
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _imported_by(constant)


class Digester:
    """It remembers the classes that it has met, so make a new one when the script may have changed them."""

    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._classes: dict[type, bytes] = {}
        self._open: set[int] = set()

    def digest(self, value: Any, is_definition: bool = False) -> bytes:
        _KeyPickler(file := _Hash(), self, is_definition).dump(value)
        return file.state.digest()

    def _held(self, value: Any) -> bytes:
        """A global that cannot be pickled does not reach the task either."""
        try:
            return self.digest(value, is_definition=True)
        except Exception:
            return type(value).__qualname__.encode()

    def stand_in(self, value: Any) -> bytes | None:
        """Return what counts for a value whose pickle would differ between runs, or say too little."""
        if type(value) in (set, frozenset):
            return self._once(value, b"set", lambda: b"".join([b"set", *sorted(map(self.digest, value))]))
        if isinstance(value, Future):
            return b"future"
        if type(value) is CodeType:
            return self.digest([getattr(value, name, None) for name in _OF_CODE])
        if isinstance(value, ModuleType):
            return value.__name__.encode() + self._sources.of_modules(value.__name__)
        if not isinstance(value, type | FunctionType):
            return self._wrapped(value)
        if isinstance(value, type) and value in self._classes:
            return self._classes[value]
        name = value.__qualname__.encode()
        if encoding.is_importable(value) or value.__module__ == "builtins":
            return b"%s.%s%s" % (value.__module__.encode(), name, self._sources.of_modules(value.__module__))
        if isinstance(value, type):
            return self._once(value, name, lambda: self._classes.setdefault(value, self._class(value)))
        return self._once(value, name, lambda: self._function(value))

    def _once(self, value: Any, name: bytes, describe: Callable[[], bytes]) -> bytes:
        """Within its own description, a value counts by its name."""
        if id(value) in self._open:
            return name
        self._open.add(id(value))
        try:
            return describe()
        finally:
            self._open.remove(id(value))

    def _wrapped(self, value: Any) -> bytes | None:
        """What `functools.cache` and its like return is pickled as a bare name."""
        inner = getattr(value, "__dict__", {}).get("__wrapped__") if callable(value) else None
        if type(inner) is FunctionType and getattr(sys.modules.get(inner.__module__), inner.__name__, None) is value:
            return self.stand_in(inner) if encoding.namespace_of(inner) else self._named(inner)
        return None

    def _named(self, function: FunctionType) -> bytes:
        return f"{function.__module__}.{function.__qualname__}".encode() + self._sources.of_modules(function.__module__)

    def _function(self, function: FunctionType) -> bytes:
        code, values = function.__code__, function.__globals__
        used = [values[name] for name in encoding.globals_of(code, values) if name in values]
        held = [*used, *encoding.closed_over(function).values(), function.__defaults__, function.__kwdefaults__]
        modules = [*_imported_by(code), *(module.__name__ for module in encoding.submodules_of(code, held))]
        return self.digest([code, [*map(self._held, [*held, vars(function)])], self._sources.of_modules(*modules)])

    def _class(self, kind: type) -> bytes:
        """Of the names that Python and libraries give a class, only the methods count."""
        parts = []
        for name, value in vars(kind).items():
            value = value.__func__ if type(value) in (staticmethod, classmethod) else value
            is_method = callable(value) or isinstance(value, property | functools.partialmethod)
            if name == "__dataclass_fields__":
                parts.append((name, self._held([dict(field.metadata) for field in value.values()])))
            elif is_method or not (name.endswith("__") or name == "_abc_impl"):
                parts.append((name, self._held((value.fget, value.fset) if type(value) is property else value)))
        return self.digest(
            [kind.__qualname__, type(kind), kind.__bases__, list(vars(kind).get("__annotations__", ())), parts]
        )
