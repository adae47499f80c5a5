"""Says where in a value the part is that cannot be pickled."""

from __future__ import annotations

import contextlib
import functools
import gc
import reprlib
from collections import deque
from collections.abc import Iterator, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

from monarch_hpc.runtime.pickling import functions, namespaces
from monarch_hpc.runtime.pickling.namespaces import process

_MOST_VISITED = 1_000_000
_ATOMS = (str, bytes, int, float, type(None), ModuleType)


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield what a value holds, each with the text that leads there."""
    if isinstance(value, FunctionType):
        if not functions.is_importable(value):
            name, scope = value.__name__, value.__globals__
            yield from ((f", in the variable {k} of {name}()", v) for k, v in functions.closed_over(value).items())
            yield f", in the defaults of {name}()", (value.__defaults__, value.__kwdefaults__)
            used = () if namespaces.namespace_of(value) else functions.globals_used_by(value.__code__)
            yield from ((f", in the global {key} of {name}()", scope[key]) for key in used if key in scope)
        return
    if isinstance(value, type) and value not in process.classes:
        return
    if isinstance(value, dict):
        yield from ((f"[{reprlib.repr(key)}]", part) for key, part in dict.items(value))
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        yield from ((f".{name}", part) for name, part in zip(value._fields, value, strict=False))
    elif isinstance(value, list | tuple | deque):
        yield from ((f"[{index}]", part) for index, part in enumerate(value))
    names = {MethodType: ["__self__", "__func__"], functools.partial: ["func", "args", "keywords"]}.get(type(value), [])
    for name in [*names, *getattr(type(value), "__slotnames__", ()), *getattr(value, "__dict__", ())]:
        with contextlib.suppress(Exception):
            yield f".{name}", vars(value)[name] if name in getattr(value, "__dict__", ()) else getattr(value, name)
    yield from (("", part) for part in gc.get_referents(value) if part is not getattr(value, "__dict__", None))


def place_of(culprit: Any, roots: Mapping[str, Any]) -> str:
    """Return the shortest way from one of the named values to the culprit."""
    queue, seen = deque(roots.items()), set(map(id, roots.values()))
    while queue and len(seen) < _MOST_VISITED:
        path, value = queue.popleft()
        if value is culprit:
            return path
        with contextlib.suppress(Exception):
            for step, part in _parts(value):
                if id(part) not in seen and (part is culprit or not isinstance(part, _ATOMS)):
                    seen.add(id(part))
                    queue.append((path + step, part))
    return " or ".join(roots)
