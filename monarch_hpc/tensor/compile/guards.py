"""The Python state that a function can reach, and a quick check that it is as it was.

One slow walk finds the places that hold the state. A check reads them all in a few flat loops, and compares what they
hold by identity.
"""

from __future__ import annotations

import array
import contextlib
import enum
import functools
import inspect
import io
import itertools
import logging
import numbers
import operator
import os
import pickle
import random
import sys
import threading
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any

import torch

from monarch_hpc.extension.encoding import closed_over, globals_used_by
from monarch_hpc.extension.system import frames
from monarch_hpc.tensor.api import bytecode
from monarch_hpc.tensor.api.opaque import OpaqueObject, OpaqueRef
from monarch_hpc.tensor.api.remote import Remote
from monarch_hpc.tensor.base.active import locally
from monarch_hpc.tensor.values import generators
from monarch_hpc.tensor.values.tensor import Tensor
from monarch_hpc.torch_internals import HOOKS, module_hooks, tree_any_only

_MOST_VALUES, _MOST_BYTES = 500_000, 1 << 20  # With more, checking would take longer than running the function.
_ABSENT = object()
_PLAIN = (type(None), type(...), str, bytes, numbers.Number, range, enum.Enum, os.PathLike)
_PLAIN += (torch.dtype, torch.device, torch.layout, torch.memory_format)  # type: ignore[assignment]
_PASSIVE_MODULES = ("builtins", "abc", "typing", "types", "argparse")
_READ_ANY_ATTRIBUTE = {"getattr", "setattr", "vars", "__dict__", "asdict", "astuple", "attrgetter", "replace", "copy"}
_READ_ANY_ATTRIBUTE |= {"deepcopy", "globals", "eval"}
_CONSTRUCTORS = ("__init__", "__post_init__", "__new__")
_WRAPPERS: dict[Any, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
}
_OF_FUNCTION = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__")
_OF_TENSOR = operator.attrgetter("requires_grad", *HOOKS)


def plain_key(value: Any) -> Any:
    """Return a key that tells an immutable value from any other, as 0.0 from -0.0 and 1 from True, or else None."""
    if isinstance(value, tuple):
        keys = tuple(map(plain_key, value))
        return None if None in keys else (type(value), keys)
    if isinstance(value, _PLAIN):
        return type(value), value if isinstance(value, int | str | bytes | enum.Enum) else repr(value)
    return None


def is_handle(value: Any) -> bool:
    """Say whether it is a mesh, a stream, an actor or the like, whose attributes are not the program's state."""
    return frames.is_our_class(type(value)) and not isinstance(value, Tensor | Remote | OpaqueRef | OpaqueObject)


def shared_generators() -> Any:
    """Return the states of the generators behind the script's own calls of torch's, Python's and numpy's functions."""
    numpy_random = sys.modules.get("numpy.random")
    numpy_state = numpy_random and pickle.dumps(numpy_random.get_state(legacy=False))
    return generators.current_state(), random.getstate(), numpy_state


def _is_tally(value: Any) -> bool:
    return isinstance(value, int | list | dict) and not tree_any_only(torch.Tensor, torch.is_tensor, value)


def _imported_as(names: Iterable[str], package: str | None) -> set[str]:
    """Return what some import statements may mean, since they may be relative."""
    parts = package.split(".") if package else []
    return {".".join(filter(None, [*parts[:depth], name])) for name in names for depth in range(len(parts) + 1)}


def _contents(cell: types.CellType) -> tuple[Any, ...]:
    try:
        return (cell.cell_contents,)
    except ValueError:
        return (_ABSENT,)


def _slot(holder: Any, slot: Any) -> tuple[Any, ...]:
    try:
        return (slot.__get__(holder),)
    except AttributeError:
        return (_ABSENT,)


def _class_and_dict(reference: Callable[[], Any]) -> tuple[Any, ...]:
    return type(value := reference()), getattr(value, "__dict__", None)


def _bytes_of(tensor: torch.Tensor) -> Any:
    data = bytearray(tensor.nbytes)
    if data:
        torch.frombuffer(data, dtype=tensor.dtype).view(tensor.shape).copy_(tensor.detach())
    return tensor.dtype, tensor.shape, data


class Guards:
    """What a function and some of its arguments could read when this was made.

    It follows closures, defaults, containers and attributes, and in the user's own code also globals. Of the user's own
    objects, only the attributes count that this code names, so that a trainer's other business forces no recording.
    """

    def __init__(self, function: Any, arguments: Iterable[Any]) -> None:
        self.tensors: list[Tensor] = []
        self.is_complete = True  # Otherwise some state cannot be checked, such as an iterator's.
        self._views: list[Any] = []  # Containers, and live views of dicts.
        self._entries: list[tuple[Callable[[Any, Any], Any], Any]] = []  # A mapping's `get`, and a key.
        self._readers: list[Callable[[], tuple[Any, ...]]] = []
        self._probes: list[Callable[[], Any]] = []  # What these return is compared by value.
        with locally():
            _Walk(self, function).run([function, *arguments, *module_hooks()])
            self._sizes = list(map(len, self._views))
            self._filled = list(itertools.compress(self._views, self._sizes))
            self._values, self._probed = self._read(), [probe() for probe in self._probes]

    def _read(self) -> list[Any]:
        values = [get(key, _ABSENT) for get, key in self._entries]
        values += itertools.chain.from_iterable([*self._filled, *(read() for read in self._readers)])
        values += itertools.chain.from_iterable(map(_OF_TENSOR, self.tensors))
        return values

    def check(self) -> tuple[bool, bool]:
        """Say whether the state is the same, and whether it may be so again, as when only a flag differs."""
        if list(map(len, self._views)) != self._sizes:
            return False, False
        with locally():
            values, is_same = self._read(), [probe() for probe in self._probes] == self._probed
        for index in itertools.compress(itertools.count(), map(operator.is_not, values, self._values)):
            if (before := plain_key(self._values[index])) is None:
                return False, False
            is_same = is_same and before == plain_key(values[index])
        return is_same, True


class _Walk:
    def __init__(self, guards: Guards, function: Any) -> None:
        self._guards = guards
        # The function's own package is the user's, even if it is installed.
        package = str(function.__module__).partition(".")[0] if inspect.isfunction(function) else None
        self._package = None if package in ("torch", "monarch_hpc") else package
        self._names: set[str] = set()
        self._has_iterator = False
        self._seen: dict[tuple[int, bool], Any] = {}
        self._todo: list[tuple[Any, bool]] = []  # With whether a library holds it, which may read any attribute.
        self._namespaces: list[tuple[Mapping[str, Any], set[str]]] = []  # With the names in each that are watched.
        self._classes: set[type] = set()  # Those whose attributes are watched.
        self._passive: dict[type, bool] = {}  # Whether only the user's code reads its instances' attributes.

    def run(self, roots: list[Any]) -> None:
        self._follow(roots)
        while self._todo and self._guards.is_complete:
            value, in_library = self._todo.pop()
            if (id(value), in_library) not in self._seen:
                self._seen[id(value), in_library] = value
                self._visit(value, in_library)
            self._guards.is_complete &= len(self._seen) + len(self._todo) < _MOST_VALUES
            if not self._todo:
                self._watch_named()
        self._guards.is_complete &= not (self._has_iterator and "next" in self._names)
        if not self._names.isdisjoint(("environ", "getenv")):
            self._guards._probes.append(os.environ.copy)

    def _follow(self, values: Iterable[Any], in_library: bool = False) -> None:
        values = [type(value) if issubclass(type(value), enum.Enum) else value for value in values]  # For its methods.
        self._todo += [(value, in_library) for value in values if not issubclass(type(value), _PLAIN)]

    def _is_users(self, module: Any, file: str | None) -> bool:
        if module == "__main__" or str(module).partition(".")[0] == self._package:
            return True
        return file is not None and not frames.is_installed(file)

    def _is_users_class(self, kind: type) -> bool:
        module = sys.modules.get(kind.__module__)
        return module is None or self._is_users(kind.__module__, getattr(module, "__file__", None))

    def _watch_view(self, view: Any, in_library: bool) -> None:
        self._guards.is_complete &= len(view) < _MOST_VALUES
        if self._guards.is_complete:
            self._guards._views.append(view)
            self._follow(view, in_library)

    def _watch_entries(self, mapping: Mapping[str, Any], keys: Iterable[str]) -> None:
        for key in keys:
            self._guards._entries.append((mapping.get, key))
            self._follow([mapping.get(key)])

    def _watch_reader(self, read: Callable[..., tuple[Any, ...]], *args: Any, in_library: bool = False) -> None:
        self._guards._readers.append(functools.partial(read, *args))
        self._follow(read(*args), in_library)

    def _watch_probe(self, probe: Callable[[Any], Any], value: Any) -> None:
        self._guards.is_complete &= getattr(value, "nbytes", 0) <= _MOST_BYTES
        if self._guards.is_complete:
            self._guards._probes.append(functools.partial(probe, value))

    def _watch_named(self) -> None:
        reads_any = not self._names.isdisjoint(_READ_ANY_ATTRIBUTE)
        for namespace, watched in self._namespaces:
            names = {name for name in namespace if name[:2] != "__"} if reads_any else namespace.keys() & self._names
            self._watch_entries(namespace, names - watched)
            watched |= names

    def _watch_namespace(self, namespace: Mapping[str, Any]) -> None:
        self._guards._views.append(namespace)  # A new attribute may hide a class's.
        self._namespaces.append((namespace, set()))

    def _visit(self, value: Any, in_library: bool) -> None:
        kind = type(value)
        if kind is types.FunctionType:
            self._visit_function(value)
        elif issubclass(kind, types.ModuleType):
            self._visit_module(value)
        elif issubclass(kind, type):
            self._visit_class(value)
        elif kind in _WRAPPERS:
            self._follow([getattr(value, name) for name in _WRAPPERS[kind]], in_library)
        elif issubclass(kind, weakref.ref):
            self._follow([value()], in_library)
        elif kind in weakref.ProxyTypes:
            with contextlib.suppress(ReferenceError):
                self._follow([value.__repr__.__self__], in_library)
        elif not (is_handle(value) or issubclass(kind, logging.Logger | io.IOBase)):
            self._visit_contents(value, in_library)
            self._visit_attributes(value, in_library)

    def _visit_module(self, module: types.ModuleType) -> None:
        paths = [vars(module).get("__file__"), *vars(module).get("__path__", ())]
        if self._is_users(module.__name__, next(filter(None, paths), None)):
            self._watch_namespace(vars(module))

    def _visit_function(self, function: types.FunctionType) -> None:
        code, skipped = function.__code__, frozenset[str]()
        if is_users := self._is_users(function.__globals__.get("__name__"), code.co_filename):
            facts = bytecode.facts_of(code)
            values = {**function.__globals__, **closed_over(function)}
            skipped = frozenset(name for name in facts.tallies if _is_tally(values.get(name)))
            self._names |= facts.names
            self._watch_entries(function.__globals__, [name for name in globals_used_by(code) if name not in skipped])
            self._watch_entries(sys.modules, _imported_as(facts.imports, function.__globals__.get("__package__")))
            if "globals" in facts.names:
                self._watch_namespace(function.__globals__)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name not in skipped and name != "__class__":
                self._watch_reader(_contents, cell, in_library=not is_users)
        self._watch_reader(_OF_FUNCTION, function)
        self._follow([vars(function)])

    def _visit_class(self, kind: type, skipped: tuple[str, ...] = ()) -> None:
        """A library may call any method of its subclass, and Python any special one."""
        own = list(filter(self._is_users_class, kind.__mro__))
        self._passive[kind] = all(base in own or base.__module__ in _PASSIVE_MODULES for base in kind.__mro__)
        for base in own:
            if base not in self._classes:
                self._classes.add(base)
                self._watch_namespace(vars(base))
            special = [name for name, value in vars(base).items() if name[:2] == "__" and inspect.isroutine(value)]
            others = [name for name in vars(base) if name[:2] != "__" and not self._passive[kind]]
            self._watch_entries(vars(base), {*special, *others}.difference(skipped))

    def _visit_contents(self, value: Any, in_library: bool) -> None:
        guards = self._guards
        is_numpy = str(type(value).__module__).partition(".")[0] == "numpy"
        if isinstance(value, dict | types.MappingProxyType):
            kind: Any = next(one for one in (OrderedDict, dict, types.MappingProxyType) if isinstance(value, one))
            self._watch_view(kind.keys(value), in_library)
            if kind.__len__(value):
                self._watch_view(kind.values(value), in_library)
        elif isinstance(value, list | set | deque | KeysView | ValuesView):
            self._watch_view(value, in_library)
        elif isinstance(value, operator.attrgetter | operator.methodcaller):
            self._names.add("attrgetter")
        elif isinstance(value, tuple | frozenset):
            self._follow(value, in_library)
        elif isinstance(value, Tensor):
            if (id(value), not in_library) not in self._seen:
                guards.tensors.append(value)
                self._follow(_OF_TENSOR(value))
        elif isinstance(value, torch.Tensor):
            guards.is_complete &= value.layout is torch.strided
            if guards.is_complete and not value.is_meta:
                self._watch_probe(_bytes_of, value)
        elif isinstance(value, torch.Generator):
            self._watch_probe(lambda generator: _bytes_of(generator.get_state()), value)
        elif isinstance(value, random.SystemRandom | ItemsView | threading.local):
            guards.is_complete &= in_library
        elif isinstance(value, bytearray | array.array | random.Random) or (is_numpy and not callable(value)):
            self._watch_probe(pickle.dumps, value)
        elif isinstance(value, Iterator | memoryview):
            guards.is_complete &= in_library
            self._has_iterator = True

    def _visit_attributes(self, value: Any, in_library: bool) -> None:
        kind: Any = type(value)
        if kind not in self._passive:
            self._visit_class(kind, _CONSTRUCTORS)
        is_passive = self._passive[kind]
        for base in kind.__mro__:
            for slot in vars(base).values() if "__slots__" in vars(base) else ():
                if type(slot) is types.MemberDescriptorType:
                    self._watch_reader(_slot, value, slot, in_library=not is_passive)
        with contextlib.suppress(AttributeError):
            attributes = object.__getattribute__(value, "__dict__")
            if is_passive and kind.__weakrefoffset__ and kind.__eq__ is object.__eq__:  # Others may be copies.
                self._guards._readers.append(functools.partial(_class_and_dict, weakref.ref(value)))
            if is_passive and not in_library:
                self._watch_namespace(attributes)
            else:
                self._watch_view(attributes.values(), not is_passive)
