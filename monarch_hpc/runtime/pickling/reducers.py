"""Objects that cloudpickle would refuse, or copy where a process must use its own."""

from __future__ import annotations

import _thread
import contextvars
import dataclasses
import functools
import importlib
import io
import sys
import typing
import weakref
from collections.abc import Callable
from types import BuiltinMethodType, CellType, CodeType, MethodType, ModuleType
from typing import Any

from monarch_hpc.runtime.pickling import functions, namespaces, tensors

Reducer = Callable[[Any], Any]
CachedFunction: type = type(functools.cache(int))


def attribute_of(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _name_in(module: str, value: Any) -> str | None:
    names = getattr(sys.modules.get(module), "__dict__", {})
    return next((name for name, found in list(names.items()) if found is value), None)


def reduce_singleton(value: Any) -> Any:
    """For an object that the module of its class keeps, such as `dataclasses.MISSING`."""
    module = type(value).__module__
    return (attribute_of, (module, name)) if (name := _name_in(module, value)) else NotImplemented


def _reduce_module(module: ModuleType) -> Any:
    """A module may have a class of its own, as `torch.backends.cudnn` has."""
    name = module.__name__
    if sys.modules.get(name) is module and (name == namespaces.MAIN or not namespaces.is_by_value(name)):
        return importlib.import_module, (name,)
    return NotImplemented


def _reduce_method(method: Any) -> Any:
    """`random.gauss` is a method of a hidden generator. With a copy of that, all procs would draw the same."""
    module, name = type(method.__self__).__module__, getattr(method, "__name__", "")
    if method.__self__ is sys:  # The controller has wrapped `sys.exit`.
        return attribute_of, ("sys", name)
    is_exported = getattr(sys.modules.get(module), "__dict__", {}).get(name) is method
    return (attribute_of, (module, name)) if is_exported and not namespaces.is_by_value(module) else NotImplemented


def _reduce_stream(stream: Any) -> Any:
    name = "stdout" if stream is sys.stdout else "stderr" if stream is sys.stderr else None
    return (attribute_of, ("sys", name)) if name else NotImplemented


def _reduce_cached(cached: Any) -> Any:
    """It starts with an empty cache."""
    if functions.is_importable(cached):
        return NotImplemented
    attributes = {name: value for name, value in vars(cached).items() if name != "cache_parameters"}
    return _cached, (cached.__wrapped__, cached.cache_parameters()), attributes


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _reduce_type_name(value: Any) -> Any:
    """These pickle by name, as classes do."""
    if not namespaces.is_by_value(value.__module__ or namespaces.MAIN):
        return NotImplemented
    meaning = [getattr(value, name) for name in ("__supertype__", "__value__") if hasattr(value, name)]
    return _type_name, (type(value), value.__module__, value.__name__, *meaning)


def _type_name(kind: Any, module: str, *args: Any) -> Any:
    """These take their module from the frame that makes them."""
    return eval("kind(*args)", {"__name__": module, "kind": kind, "args": args})


def _reduce_property(value: Any) -> Any:
    """cloudpickle knows only `property` itself."""
    return _property, (type(value), value.fget, value.fset, value.fdel), getattr(value, "__dict__", None)


def _property(kind: Any, *accessors: Any) -> Any:
    property.__init__(made := property.__new__(kind), *accessors)
    return made


def _reduce_weak_dict(values: Any) -> Any:
    return type(values), (), None, None, iter(list(values.items()))


_TYPE_NAMES = ("NewType", "ParamSpec", "TypeVarTuple", "TypeAliasType")
_BY_TYPE: dict[Any, Reducer] = {
    CodeType: functions.reduce_code,
    CellType: functions.reduce_cell,
    MethodType: _reduce_method,
    BuiltinMethodType: _reduce_method,
    CachedFunction: _reduce_cached,
    type(dataclasses.MISSING): reduce_singleton,
    type(dataclasses.KW_ONLY): reduce_singleton,
    weakref.WeakKeyDictionary: _reduce_weak_dict,
    weakref.WeakValueDictionary: _reduce_weak_dict,
    **{getattr(typing, name, 0): _reduce_type_name for name in _TYPE_NAMES},
}


@functools.lru_cache(1024)
def reducer_for(kind: type) -> Reducer | None:
    if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
        return tensors.reduce_tensor
    if issubclass(kind, ModuleType):
        return _reduce_module
    if issubclass(kind, io.TextIOBase):
        return _reduce_stream
    if issubclass(kind, property) and kind is not property:
        return _reduce_property
    return _BY_TYPE.get(kind)


def _new_variable(name: str, default: list[Any]) -> contextvars.ContextVar[Any]:
    return contextvars.ContextVar(name, default=default[0]) if default else contextvars.ContextVar(name)


def _reduce_variable(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return _new_variable, (variable.name, [contextvars.Context().run(variable.get)])
    except LookupError:
        return _new_variable, (variable.name, [])


# In a global or a class, each process has its own of these, as it would after an import.
PER_PROCESS: dict[type, Reducer] = {
    _thread.LockType: lambda _: (_thread.allocate_lock, ()),
    _thread.RLock: lambda _: (_thread.RLock, ()),
    _thread._local: lambda _: (_thread._local, ()),
    contextvars.ContextVar: _reduce_variable,
}
