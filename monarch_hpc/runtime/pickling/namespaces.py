"""The modules and classes that travel by value, of which a process has one each, and how their names get values.

The script is such a module, and so is any that was given to `cloudpickle.register_pickle_by_value`. Its *home* is the
process that ran it, where no message changes it. Elsewhere it starts empty. A name there takes the first value that
arrives, and follows that sender's later changes until the process changes it itself.
"""

from __future__ import annotations

import builtins
import importlib.util
import itertools
import math
import os
import pickle
import sys
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, NoReturn

import cloudpickle

from monarch_hpc.runtime.base import frames
from monarch_hpc.runtime.base.locks import RLock

MAIN = "__main__"
ABSENT = object()
_LARGEST_HELD = 1 << 20


class PicklingState:
    """All that pickling remembers from one message to the next. There is one, `process`."""

    def __init__(self) -> None:
        self.lock = RLock()
        # Who this process is, to those that get its definitions.
        self.id = os.urandom(8).hex()
        self.address = ""  # Where they can ask it for one.
        # Takes an address, and a class's id or a module and a name. Returns that object, or raises LookupError.
        self.fetch: Callable[[str, str, str], Any]

        # Its `__main__`, if that is another process's script.
        self.script: Namespace | None = None
        self.script_file: str | None = None  # Every proc gets this source at its start.
        self.goes_back = False  # Its names take earlier values too, since it runs tasks in any order.
        self.kept_for_exit: list[object] = []  # The `__main__` that was replaced, and a weak reference to the new one.

        self.namespaces_by_dict: dict[int, Namespace] = {}
        self.namespaces_by_name: dict[tuple[str, str], Namespace] = {}  # By home and module.
        self.adopted_imports: set[tuple[str, str]] = set()  # The modules and names that `imported.adopt` has filled.

        self.classes: weakref.WeakKeyDictionary[type, Class] = weakref.WeakKeyDictionary()
        self.classes_by_id: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
        self.named_classes: list[type] = []  # Kept alive for good.
        self.recent_classes: deque[type] = deque(maxlen=256)  # Local ones, kept alive for a while.

        self.latest_definitions: tuple[bytes, list[type]] = b"", []  # Those that were loaded last, and their classes.

        self.sent_parameters: dict[int, int] = {}  # A serial number for each tensor, by its id.
        self.new_serial = itertools.count().__next__
        self.received_parameters: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()

    def after_fork(self) -> None:
        self.id = os.urandom(8).hex()
        self.lock._at_fork_reinit()


process = PicklingState()
os.register_at_fork(after_in_child=process.after_fork)


class Stamp(NamedTuple):
    """Which value a sender had for a name."""

    sender: str
    version: int  # Counts the changes that the sender has noticed.
    assigned: int  # The version at which the name last got another object.
    size: int  # Of its pickle.


class Mark:
    """Knows an object again. An address alone may be used anew, but a large object must not be kept alive."""

    def __init__(self, value: Any, size: float = 0) -> None:
        self._id, self._weak, self.is_sure = id(value), None, True
        try:
            self._weak = weakref.ref(value)
        except TypeError:
            self.is_sure = size <= _LARGEST_HELD
            self._held = value if self.is_sure else None

    def matches(self, value: Any) -> bool:
        return id(value) == self._id and (self._weak is None or self._weak() is value)


@dataclass
class Arrival:
    """The value that a name was given here."""

    stamp: Stamp
    mark: Mark
    checksum: int | None = None  # Of this process's copy, as it came.
    is_whole: bool = False  # All that it refers to has been loaded too.


class LazyValue:
    """A value that is made only if its name takes it."""

    def __init__(self, make: Callable[..., Any], *args: Any) -> None:
        self.make, self.args = make, args


class Holder:
    """A module or a class."""

    def __init__(self, home: str, address: str) -> None:
        self._home, self._address = home, address  # Both empty at home.
        self.arrivals: dict[str, Arrival] = {}
        self._sent: dict[str, tuple[Mark, int, Stamp]] = {}

    @property
    def is_home(self) -> bool:
        return not self._home

    @property
    def place(self) -> tuple[str, str]:
        """The id and address of its home."""
        return (self._home, self._address) if self._home else (process.id, process.address)

    @property
    def names(self) -> Mapping[str, Any]:
        raise NotImplementedError

    def _set(self, name: str, value: Any) -> None:
        raise NotImplementedError

    def _is_free(self, name: str) -> bool:
        return name not in self.names

    def stamp(self, name: str, value: Any, checksum: int, size: int) -> tuple[Stamp, Mark]:
        """Note that a name's value is being sent."""
        with process.lock:
            mark, known, stamp = self._sent.get(name) or (None, 0, Stamp("", 0, 0, 0))
            is_assigned = not (mark and mark.matches(value))
            version = stamp.version + (is_assigned or known != checksum)
            stamp = Stamp(process.id, version, version if is_assigned else stamp.assigned, size)
            mark = Mark(value, size)
            self._sent[name] = mark, checksum, stamp
        return stamp, mark

    def offer(self, name: str, value: Any, stamp: Stamp, checksum: Callable[[Any], int | None]) -> Any:
        """Bind a name if it should take the value. Return this process's counterpart of the sender's object."""
        if self.is_home:
            return self.names.get(name) if type(value) is LazyValue else value
        while self._takes(name, before := self.arrivals.get(name), stamp, checksum):
            value = value.make(*value.args) if type(value) is LazyValue else value
            with process.lock:
                if self.arrivals.get(name) is before:  # Or another actor's thread was first.
                    self._set(name, value)
                    may_grow = isinstance(value, list | dict)
                    self.arrivals[name] = Arrival(stamp, Mark(value, math.inf if may_grow else stamp.size))
                    return value
        if before and stamp.sender == self._home != before.stamp.sender:
            before.stamp = stamp
        current = self.names.get(name, ABSENT)
        is_same = before and (before.stamp.sender, before.stamp.assigned) == (stamp.sender, stamp.assigned)
        return current if (before and is_same and before.mark.matches(current)) or type(value) is LazyValue else value

    def _takes(self, name: str, before: Arrival | None, stamp: Stamp, checksum: Callable[[Any], int | None]) -> bool:
        if before is None:
            return self._is_free(name)
        if not before.mark.matches(current := self.names.get(name, ABSENT)):
            return False
        if before.stamp.sender != stamp.sender:
            return type(current) is Missing
        if stamp.version == before.stamp.version or (stamp.version < before.stamp.version and not process.goes_back):
            return False
        is_assigned = before.stamp.assigned != stamp.assigned
        return is_assigned or (before.checksum is not None and before.checksum == checksum(current))


class Namespace(Holder):
    def __init__(self, module: str, values: dict[str, Any], home: str = "", address: str = "") -> None:
        super().__init__(home, address)
        self.module, self.values = module, values
        self.as_module: ModuleType | None = None
        process.namespaces_by_dict[id(values)] = self
        known = process.namespaces_by_name.get((home, module))
        if known is None or known.values is _globals_of(module):  # The module may be a profiler that runs the script.
            process.namespaces_by_name[home, module] = self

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
        return self.is_home or (arrival is not None and arrival.mark.matches(self.values.get(name, ABSENT)))

    def lookup(self, name: str) -> Any:
        """Return a global, from its home if it has not come yet."""
        arrival = self.arrivals.get(name)
        if not self.is_home and not (arrival.is_whole if arrival else name in self.values):
            process.fetch(self._address, self.module, name)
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
        process.classes[kind], process.classes_by_id[id] = self, kind
        if is_named:
            process.named_classes.append(kind)

    @property
    def names(self) -> Mapping[str, Any]:
        return vars(self.kind())

    def _set(self, name: str, value: Any) -> None:
        builtin(self.kind(), "__setattr__")(self.kind(), name, value)

    def _is_free(self, name: str) -> bool:
        return True  # A library's metaclass may have put something in its place.


def builtin(value: Any, name: str) -> Any:
    """Return a special method for an object, without the script's own versions, which have run at home."""
    return next(vars(kind)[name] for kind in type(value).__mro__ if name in vars(kind) and kind not in process.classes)


def _namespace(module: str, home: str, address: str) -> Namespace:
    with process.lock:
        if known := process.namespaces_by_name.get(("" if home == process.id else home, module)):
            return known
        namespace: Namespace = Namespace(module, vars(made := new_module(module, lambda: namespace)), home, address)
        namespace.as_module = made
    top = module.partition(".")[0]
    if top not in sys.modules and importlib.util.find_spec(top) is None:
        sys.modules[module] = made
    return namespace


def new_module(name: str, namespace: Callable[[], Namespace]) -> ModuleType:
    def missing_attribute(attribute: str) -> Any:
        """Pickle, Hydra and the like look things up by names that no function may have mentioned."""
        if attribute.startswith("__"):
            raise AttributeError(f"module {name!r} has no attribute {attribute!r}")
        try:
            return namespace().lookup(attribute)
        except LookupError as error:
            raise AttributeError(*error.args) from None

    module = ModuleType(name)
    vars(module).update(__builtins__=builtins, __getattr__=missing_attribute)
    if name != MAIN:
        del module.__doc__, module.__package__  # So that they take the sender's.
    return module


def module_of(namespace: Namespace, *loaded: Any) -> ModuleType:
    return namespace.as_module or sys.modules[namespace.module]


def is_by_value(module: str) -> bool:
    """Say whether one of this process's own modules travels by value."""
    if module == MAIN:
        return True
    registered = cloudpickle.list_registry_pickle_by_value()
    return bool(registered) and any(f"{module}.".startswith(f"{name}.") for name in registered)


def _own(module: str, values: dict[str, Any]) -> Namespace | None:
    if module == MAIN and process.script:  # A script that an actor runs with `runpy` is not the program's.
        return None
    with process.lock:
        return process.namespaces_by_dict.get(id(values)) or Namespace(module, values)


def namespace_of(function: FunctionType) -> Namespace | None:
    """Return the namespace that a function's globals are, if they are one."""
    values = function.__globals__
    known, module = process.namespaces_by_dict.get(id(values)), values.get("__name__")
    if known and not known.is_home:
        return known
    if not isinstance(module, str) or not is_by_value(module):
        return None
    # Profilers run the script in a dict of their own, and so does submitit.
    file, usual = values.get("__file__"), _globals_of(module)
    is_script = module == MAIN and file != usual.get("__file__") and frames.is_from_file(function.__code__, file)
    return _own(module, values) if is_script or usual is values else None


def _globals_of(module: str) -> dict[str, Any]:
    return getattr(sys.modules.get(module), "__dict__", {})


def namespace_named(module: str) -> Namespace | None:
    script = process.script
    if script and (known := process.namespaces_by_name.get((script.place[0], module))):
        return known
    if not is_by_value(module) or module not in sys.modules:
        return None
    return process.namespaces_by_name.get(("", module)) or _own(module, _globals_of(module))


def find_class(id: str, address: str, name: str) -> type:
    """Return a class that a message has named, and not carried."""
    kind = process.classes_by_id.get(id)
    if kind is None or not process.classes[kind].is_whole:
        try:
            return process.fetch(address, "", id)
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
