"""What all our picklers share, and the one that only inspects a value."""

from __future__ import annotations

import os
import pickle
import reprlib
import sys
import zlib
from collections.abc import Callable, Mapping
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from monarch_hpc.runtime.pickling import culprits, exceptions, functions, namespaces, reducers, tensors
from monarch_hpc.runtime.pickling.namespaces import Class, Namespace, process

BufferCallback = Callable[[pickle.PickleBuffer], Any] | None
_OF_MODULE = ("__name__", "__package__", "__path__", "__file__")


class PickleAgain(TypeError):
    """The sender has something to prepare, and then pickles the whole message again."""


class BasePickler(cloudpickle.Pickler):
    """Subclasses say what becomes of a class that travels by value, and of the globals of a function."""

    last: Any = None  # After a failure, the object that caused it.
    is_definition = False  # The value is in a global or a class, and not in a message itself.

    def __init__(self, file: Any, buffer_callback: BufferCallback = None) -> None:
        pickle.Pickler.__init__(self, file, 5, buffer_callback=buffer_callback)
        self._scopes: dict[int, dict[str, Any]] = {}

    def reducer_override(self, value: Any) -> Any:
        if value is tensors.rebuild:
            return NotImplemented
        kind: Any = type(value)
        if kind is FunctionType:
            return NotImplemented if functions.is_importable(value) else self._reduce_function(value)
        if issubclass(kind, type):
            return self._reduce_any_class(value)
        self.last = value
        if kind is ModuleType and (namespace := _namespace_of_module(value)):
            return namespaces.module_of, (namespace, self._globals_of_module(namespace))
        if reducer := reducers.reducer_for(kind):
            return reducer(value)
        if issubclass(kind, BaseException):
            return self._reduce_exception(value)
        if self.is_definition and kind in reducers.PER_PROCESS:
            return reducers.PER_PROCESS[kind](value)
        if self.is_definition and kind is type(os.environ):
            return reducers.reduce_singleton(value)
        if self.is_definition and kind not in self.dispatch_table and _goes_by_name_in_script(value):
            if not namespaces.is_by_value(kind.__module__):
                raise pickle.PicklingError(f"{kind.__qualname__} pickles only its name")
            return object.__new__, (kind,), vars(value)
        return NotImplemented

    def _reduce_any_class(self, kind: type) -> Any:
        known = process.classes.get(kind)
        if known is None or (known.is_home and not namespaces.is_by_value(kind.__module__)):
            usual = self.as_cloudpickle_would(kind)
            if usual is NotImplemented or len(usual) == 2:  # It goes by name.
                return usual
            module = sys.modules.get(kind.__module__)
            if getattr(module, kind.__name__, None) is kind and not namespaces.is_by_value(kind.__module__):
                return getattr, (module, kind.__name__)  # Its module has renamed it, as torch has SDPBackend.
            with process.lock:
                known = process.classes.get(kind) or Class(kind, os.urandom(12).hex(), bool(global_of(kind)))
        return self._reduce_class(kind, known)

    def as_cloudpickle_would(self, kind: type) -> Any:
        return super().reducer_override(kind)

    def _reduce_class(self, kind: type, known: Class) -> Any:
        return namespaces.find_class, (known.id, known.place[1], kind.__qualname__)

    def _reduce_function(self, function: FunctionType) -> Any:
        if namespace := namespaces.namespace_of(function):
            return functions.reduce_function(function, namespace, {}, self._globals_for(function, namespace))
        return self._reduce_with_copies(function)

    def _globals_for(self, function: FunctionType, namespace: Namespace) -> Any:
        """See to it that the function's globals travel. Return what must be pickled with it."""
        return ()

    def _globals_of_module(self, namespace: Namespace) -> Any:
        """The same for a whole module that travels by value."""
        return ()

    def _reduce_with_copies(self, function: FunctionType) -> Any:
        """The function gets a copy of the globals that it uses, unless it is a library's wrapper for another."""
        values = function.__globals__
        module = sys.modules.get(name := str(values.get("__name__")))
        is_wrapper = function.__module__ != name and isinstance(module, ModuleType) and vars(module) is values
        if module and is_wrapper and not namespaces.is_by_value(name):
            return functions.reduce_function(function, module, {})
        scope = self._scopes.setdefault(id(values), {key: values[key] for key in _OF_MODULE if key in values})
        used = functions.globals_used_by(function.__code__)
        return functions.reduce_function(function, scope, {key: values[key] for key in used if key in values})

    def _reduce_exception(self, error: BaseException) -> Any:
        return exceptions.reduce_exception(error)

    def explain(self, error: Exception, roots: Mapping[str, Any]) -> str:
        """Say which part of the named values has made `dump` fail."""
        return f"{culprits.place_of(self.last, roots)} cannot be pickled: {error}"


def _namespace_of_module(module: ModuleType) -> Namespace | None:
    namespace = namespaces.namespace_named(module.__name__) if module.__name__ != namespaces.MAIN else None
    return namespace if namespace and namespace.values is vars(module) else None


def _goes_by_name_in_script(value: Any) -> bool:
    kind: Any = type(value)
    module = kind.__reduce__ is not object.__reduce__ and getattr(value, "__module__", None)
    return isinstance(module, str) and namespaces.is_by_value(module) and isinstance(value.__reduce__(), str)


def global_of(value: Any) -> tuple[Namespace, str] | None:
    """Return the global under which a class or function is found by its name, if its module travels by value."""
    module = getattr(value, "__module__", None)
    if not isinstance(module, str) or not (namespace := namespaces.namespace_named(module)):
        return None
    first, *rest = getattr(value, "__qualname__", "").split(".")
    found = namespace.values.get(first)
    for name in rest:
        found = vars(found).get(name) if isinstance(found, type) else None
    return (namespace, first) if found is value else None


class _Checksum:
    value = size = 0

    def write(self, data: Any) -> None:
        data = data.raw() if type(data) is pickle.PickleBuffer else data
        self.value, self.size = zlib.crc32(data, self.value), self.size + len(data)


class TrialPickler(BasePickler):
    """Finds whether a value can be pickled, and a checksum of it. That leaves out what classes and globals hold."""

    def __init__(self, is_definition: bool = True) -> None:
        super().__init__(file := _Checksum())
        self._file, self.is_definition = file, is_definition

    def measure(self, value: Any) -> tuple[int, int]:
        """Return the checksum and the size."""
        self.dump(value)
        return self._file.value, self._file.size


def checksum(value: Any, is_definition: bool = True) -> int | None:
    """Return None for a value that cannot be pickled."""
    try:
        return TrialPickler(is_definition).measure(value)[0]
    except Exception:
        return None


def sendable(value: Any) -> Any:
    """Return the value, or else text in its place."""
    return value if type(value) in (str, int) or checksum(value, False) is not None else reprlib.repr(value)
