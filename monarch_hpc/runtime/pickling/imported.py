"""A global from `from module import name`. It is the module's own object in every process.

The script may have changed that object, as it does a configuration, so its contents travel.
"""

from __future__ import annotations

import itertools
import sys
import threading
from typing import Any

from monarch_hpc.runtime.pickling import reducers
from monarch_hpc.runtime.pickling.namespaces import process

Contents = tuple[Any, dict[str, Any]] | None  # Items and attributes.

_loading = threading.local()


def is_generator(value: Any) -> bool:
    return type(value).__module__ in ("random", "numpy.random.mtrand", "numpy.random._generator")


def contents_of(module: str, value: Any) -> Contents:
    """Random generators are left out, so that each process draws its own numbers."""
    if module.partition(".")[0] in sys.stdlib_module_names or callable(value) or is_generator(value):
        return None
    items = dict(dict.items(value)) if isinstance(value, dict) else value.copy() if type(value) in (list, set) else None
    return items, {name: part for name, part in getattr(value, "__dict__", {}).items() if not is_generator(part)}


def note_modules() -> None:
    """Call this before loading a pickle, which imports what it needs."""
    _loading.modules = len(sys.modules)


def _is_blank(value: Any) -> bool:
    return value is None or (type(value) in (list, dict, set) and not value)


def adopt(module: str, name: str, contents: Contents) -> Any:
    """If this process had imported the module before, it may have filled in what the script has left blank."""
    is_first = (module, name) not in process.adopted_imports
    may_be_filled = is_first and module in itertools.islice(list(sys.modules), _loading.modules)
    process.adopted_imports.add((module, name))
    value, (items, attributes) = reducers.attribute_of(module, name), contents or (None, {})
    for held, sent in (value, items), (getattr(value, "__dict__", {}), attributes):
        if may_be_filled and isinstance(sent, dict):
            held.update({key: part for key, part in sent.items() if not (_is_blank(part) and key in held)})
        elif sent is not None and not (may_be_filled and not sent):
            if held is value:
                held.clear()
            (held.extend if type(held) is list else held.update)(sent)
    return value
