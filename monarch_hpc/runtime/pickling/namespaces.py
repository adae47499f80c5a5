"""The modules and classes that travel by value, of which a process has one each, and how their names get values.

The script is such a module, and so is any that was given to `cloudpickle.register_pickle_by_value`. Its *home* is the
process that ran it, where no message changes it. Elsewhere it starts empty. A name there takes the first value that
arrives, and follows that sender's later changes until the process changes it itself.
"""

from __future__ import annotations

import builtins
import os
import pickle
import sys
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple, NoReturn

import cloudpickle

from monarch_hpc.runtime.locks import RLock

MAIN = "__main__"
ABSENT = object()
_NUMBERS = frozenset({int, float, complex, bool, type(None)})
_LONGEST_KEPT = 1000


class Process:
    """Who this process is."""

    id = os.urandom(8).hex()
    address = ""  # Where others can ask it for a definition.
    script: Namespace | None = None  # Its `__main__`, if that is another process's script.
    # Takes an address, and a class's id or a module and a name. Returns that object, or raises LookupError.
    fetch: Callable[[str, str, str], Any]


os.register_at_fork(after_in_child=lambda: setattr(Process, "id", os.urandom(8).hex()))


class Stamp(NamedTuple):
    """Which value a sender had for a name."""

    sender: str
    identity: int  # 0 for numbers and short strings, which have none that matters.
    checksum: int


def mark(value: Any) -> Any:
    """Return what differs once a name is bound to something else, without keeping a large value alive."""
    kind = type(value)
    is_small = kind in _NUMBERS or (kind in (str, bytes) and len(value) <= _LONGEST_KEPT)
    return (kind, value) if is_small else id(value)


@dataclass
class Arrival:
    """The value that a name was given here."""

    stamp: Stamp
    mark: Any
    checksum: int | None = None  # Of this process's copy, as it came.
    is_whole: bool = False  # All that it refers to has been loaded too.


class Recipe:
    """A value that is made only if its name takes it."""

    def __init__(self, make: Callable[..., Any], *args: Any) -> None:
        self.make, self.args = make, args


class Holder:
    """A module or a class."""

    def __init__(self, home: str, address: str) -> None:
        self._home, self._address = home, address  # Both empty at home.
        self.arrivals: dict[str, Arrival] = {}

    @property
    def is_home(self) -> bool:
        return not self._home

    @property
    def place(self) -> tuple[str, str]:
        """The id and address of its home."""
        return (self._home, self._address) if self._home else (Process.id, Process.address)

    @property
    def names(self) -> Mapping[str, Any]:
        raise NotImplementedError

    def _set(self, name: str, value: Any) -> None:
        raise NotImplementedError

    def _is_free(self, name: str) -> bool:
        return name not in self.names

    def offer(self, name: str, value: Any, stamp: Stamp, checksum: Callable[[Any], int | None]) -> Any:
        """Bind a name if it should take the value. Return this process's counterpart of the sender's object."""
        if self.is_home:
            return self.names.get(name) if type(value) is Recipe else value
        before = self.arrivals.get(name)
        if self._takes(name, before, stamp, checksum):
            value = value.make(*value.args) if type(value) is Recipe else value
            with lock:
                if self.arrivals.get(name) is before:  # Or another actor's thread was first.
                    self._set(name, value)
                    self.arrivals[name] = Arrival(stamp, mark(value))
        elif before and stamp.sender == self._home and before.stamp.sender != self._home:
            before.stamp = stamp
        current, arrival = self.names.get(name, ABSENT), self.arrivals.get(name)
        is_counterpart = arrival and arrival.stamp[:2] == stamp[:2] and arrival.mark == mark(current)
        return current if is_counterpart or type(value) is Recipe else value

    def _takes(self, name: str, before: Arrival | None, stamp: Stamp, checksum: Callable[[Any], int | None]) -> bool:
        if before is None:
            return self._is_free(name)
        current = self.names.get(name, ABSENT)
        if before.stamp == stamp or before.mark != mark(current):
            return False
        if before.stamp.sender != stamp.sender:
            return type(current) is Missing
        is_bound_anew = before.stamp.identity != stamp.identity or not stamp.identity
        return is_bound_anew or (before.checksum is not None and before.checksum == checksum(current))


class Namespace(Holder):
    def __init__(self, module: str, values: dict[str, Any], home: str = "", address: str = "") -> None:
        super().__init__(home, address)
        self.module, self.values = module, values
        _by_dict[id(values)] = self
        known = _by_name.get((home, module))
        if known is None or known.values is _globals_of(module):  # The module may be a profiler that runs the script.
            _by_name[home, module] = self

    @property
    def names(self) -> Mapping[str, Any]:
        return self.values

    def _set(self, name: str, value: Any) -> None:
        self.values[name] = value

    def __reduce__(self) -> tuple[Any, ...]:
        return _namespace, (self.module, *self.place)

    def has_from_home(self, name: str) -> bool:
        """Say whether a name means here what it means at home, so that the name alone can stand for its value."""
        arrival = self.arrivals.get(name)
        return self.is_home or (arrival is not None and arrival.mark == mark(self.values.get(name, ABSENT)))

    def lookup(self, name: str) -> Any:
        """Return a global, from its home if it has not come yet."""
        arrival = self.arrivals.get(name)
        if not self.is_home and not (arrival.is_whole if arrival else name in self.values):
            Process.fetch(self._address, self.module, name)
        if name not in self.values:
            raise LookupError(f"module {self.module!r} has no attribute {name!r}")
        return self.values[name]


class Class(Holder):
    """What is known of a class that travels by value."""

    def __init__(self, kind: type, id: str, is_named: bool, home: str = "", address: str = "") -> None:
        super().__init__(home, address)
        self.kind, self.id = weakref.ref(kind), id
        self.is_named = is_named  # It is, or was, at the top level of its module. Such a class is kept for good.
        self.is_whole = self.is_home
        classes[kind], classes_by_id[id] = self, kind
        if is_named:
            _kept.append(kind)

    @property
    def names(self) -> Mapping[str, Any]:
        return vars(self.kind())

    def _set(self, name: str, value: Any) -> None:
        setattr(self.kind(), name, value)

    def _is_free(self, name: str) -> bool:
        return True  # A library's metaclass may have put something in its place.


lock = RLock()
os.register_at_fork(after_in_child=lock._at_fork_reinit)
classes: weakref.WeakKeyDictionary[type, Class] = weakref.WeakKeyDictionary()
classes_by_id: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_kept: list[type] = []
_by_dict: dict[int, Namespace] = {}
_by_name: dict[tuple[str, str], Namespace] = {}


def _namespace(module: str, home: str, address: str) -> Namespace:
    with lock:
        if known := _by_name.get(("" if home == Process.id else home, module)):
            return known
        return Namespace(module, {"__name__": module, "__builtins__": builtins}, home, address)


def is_by_value(module: str) -> bool:
    """Say whether one of this process's own modules travels by value."""
    if module == MAIN:
        return True
    registered = cloudpickle.list_registry_pickle_by_value()
    return bool(registered) and any(f"{module}.".startswith(f"{name}.") for name in registered)


def _own(module: str, values: dict[str, Any]) -> Namespace | None:
    if module == MAIN and Process.script:  # A script that an actor runs with `runpy` is not the program's.
        return None
    with lock:
        return _by_dict.get(id(values)) or Namespace(module, values)


def namespace_of(function: FunctionType) -> Namespace | None:
    """Return the namespace that a function's globals are, if they are one."""
    values = function.__globals__
    known, module = _by_dict.get(id(values)), values.get("__name__")
    if known and not known.is_home:
        return known
    if not isinstance(module, str) or not is_by_value(module):
        return None
    # Profilers run the script in a dict of their own, and so does submitit.
    file, usual = values.get("__file__"), _globals_of(module)
    is_script = module == MAIN and file == function.__code__.co_filename and file != usual.get("__file__")
    return _own(module, values) if is_script or usual is values else None


def _globals_of(module: str) -> dict[str, Any]:
    return getattr(sys.modules.get(module), "__dict__", {})


def namespace_named(module: str) -> Namespace | None:
    script = Process.script
    if script and (known := _by_name.get((script.place[0], module))):
        return known
    if not is_by_value(module) or module not in sys.modules:
        return None
    return _by_name.get(("", module)) or _own(module, _globals_of(module))


def find_class(id: str, address: str, name: str) -> type:
    """Return a class that a message has named, and not carried."""
    kind = classes_by_id.get(id)
    if kind is None or not classes[kind].is_whole:
        try:
            return Process.fetch(address, "", id)
        except LookupError as error:
            raise pickle.UnpicklingError(f"The class {name} cannot be had from its script: {error}") from None
    return kind


class Missing:
    """Stands for a value that could not be pickled. Any use of it raises an error that says so."""

    __slots__ = ("_why",)

    def __init__(self, why: str) -> None:
        object.__setattr__(self, "_why", why)

    def __repr__(self) -> str:
        return f"<missing: {self._why}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Missing, (self._why,)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # Tools probe any object for such names.
            raise AttributeError(self._why)
        self._refuse()

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise pickle.PicklingError(self._why)


_OPERATORS = ["add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"]
_USES = (
    "setattr call bool len iter next aiter anext await contains getitem setitem delitem enter exit aenter aexit "
    "str format bytes int float index fspath eq ne lt le gt ge neg"
)
for _use in [*_USES.split(), *_OPERATORS, *(f"r{name}" for name in _OPERATORS)]:
    setattr(Missing, f"__{_use}__", Missing._refuse)
