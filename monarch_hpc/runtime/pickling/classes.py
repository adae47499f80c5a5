"""Classes by value. A process makes an empty one the first time, and its attributes then arrive as globals do."""

from __future__ import annotations

import contextlib
import enum
import sys
import types
import typing
from collections.abc import Callable, Iterator
from typing import Any

from monarch_hpc.runtime.pickling import namespaces
from monarch_hpc.runtime.pickling.functions import annotations_of
from monarch_hpc.runtime.pickling.namespaces import Class, process

_LARGEST_KEPT = 1 << 16
_OF_EVERY_MEMBER = {"_value_", "_name_", "__objclass__", "_sort_order_", "_inverted_", "_hash_"}


def reduce_class(kind: Any, known: Class, usual: tuple[Any, ...]) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
    """Return the arguments of `make_class`, the attributes, and what `finish_class` needs.

    Args:
        usual: How cloudpickle would pickle the class.
    """
    make, args, (attributes, _) = usual[:3]
    attributes = {
        name: value
        for name, value in attributes.items()
        if name not in ("__module__", "__annotations_cache__") and type(value) is not types.MemberDescriptorType
    }
    if sys.version_info >= (3, 14) and (annotations := annotations_of(kind)):
        attributes["__annotations__"] = annotations
    virtual_subclasses, members = attributes.pop("_abc_impl", []), {}
    if issubclass(kind, enum.Enum):
        values = {name: member._value_ for name, member in kind.__members__.items()}
        args = (*args[:3], values, *args[4:])
        if "__new_member__" in vars(kind) and (data := kind._member_type_) in (str, bytes, int, float):
            made = {name: (member._value_, *data.__getnewargs__(member)) for name, member in kind.__members__.items()}
            make, args = _make_enum, (make, data, *args[:3], made, *args[4:])
        attributes = {name: value for name, value in attributes.items() if _is_users(name) and name not in values}
        members = {
            name: {key: value for key, value in vars(member).items() if key not in _OF_EVERY_MEMBER}
            for name, member in kind.__members__.items()
        }
    elif "__slots__" in attributes and all(isinstance(base, type) for base in args[2] if not typing.get_origin(base)):
        args = (*args[:3], {**args[3], "__slots__": attributes["__slots__"]}, *args[4:])
    identity = (known.id, known.is_named, *known.place)
    making = (identity, kind.__qualname__, (type(kind), *kind.__bases__), make, args)
    return making, attributes, (virtual_subclasses, members)


def _make_enum(make: Callable[..., type], data: Any, bases: Any, name: str, qualname: str, *rest: Any) -> type:
    """Make an enum whose own `__new__` gives a member other data than its value."""

    def new(kind: type, value: Any, content: Any) -> Any:
        member = data.__new__(kind, content)
        member._value_ = value
        return member

    kind = make(bases, name, qualname, {"__new__": new, "__init__": lambda *_: None, **rest[0]}, *rest[1:])
    del kind.__init__  # type: ignore[misc]
    return kind


def _is_users(name: str) -> bool:
    """Enums keep their own tables under names such as `_member_map_`."""
    is_sunder = name.startswith("_") and name.endswith("_") and not name.startswith("__")
    return name in ("_missing_", "_boundary_") or not (is_sunder or name in ("__new__", "__new_member__"))


def make_class(
    identity: tuple[str, bool, str, str], qualname: str, parents: tuple[type, ...], make: Callable[..., type], args: Any
) -> type:
    id, is_named, home, address = identity
    with process.lock:
        if (kind := process.classes_by_id.get(id)) is None:
            with _without_hooks(parents[0], parents[1:]):
                kind = make(*args[:-2], None, None)  # Without cloudpickle's own table of classes.
            namespaces.builtin(kind, "__setattr__")(kind, "__qualname__", qualname)
            Class(kind, id, is_named, *(("", "") if home == process.id else (home, address)))
    return kind


@contextlib.contextmanager
def _without_hooks(metaclass: type, bases: tuple[type, ...]) -> Iterator[None]:
    """The script's own hooks ran when it defined the class, and what they did travels. They must not run again."""
    places = {(parent, "__init_subclass__") for base in bases for parent in base.__mro__}
    places |= {(parent, name) for parent in metaclass.__mro__ for name in ("__prepare__", "__new__", "__init__")}
    hooks = {(kind, name): vars(kind)[name] for kind, name in places if kind in process.classes and name in vars(kind)}
    for kind, name in hooks:
        namespaces.builtin(kind, "__delattr__")(kind, name)
    try:
        yield
    finally:
        for (kind, name), hook in hooks.items():
            namespaces.builtin(kind, "__setattr__")(kind, name, hook)


def keep(kind: type) -> None:
    """A class has been loaded. If it is local and small, keep its state for a while though nothing holds it."""
    known = process.classes[kind]
    if not known.is_whole and sum(arrival.stamp.size for arrival in list(known.arrivals.values())) <= _LARGEST_KEPT:
        process.recent_classes.append(kind)
    known.is_whole = True


def has_own_new(value: Any) -> bool:
    """Say whether unpickling an object would call a `__new__` of the script, with no arguments."""
    kind: Any = type(value)
    if kind.__new__ is object.__new__ or kind not in process.classes or isinstance(value, type):
        return False
    is_usual = kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__
    takes_none = not (hasattr(kind, "__getnewargs__") or hasattr(kind, "__getnewargs_ex__"))
    return is_usual and takes_none and namespaces.builtin(value, "__new__") is object.__new__


def finish_class(kind: Any, state: tuple[Any, Any]) -> None:
    _, (virtual_subclasses, members) = state
    if not process.classes[kind].is_home:
        for subclass in virtual_subclasses:
            kind.register(subclass)
        for name, attributes in members.items():
            for key, value in attributes.items():
                vars(kind[name]).setdefault(key, value)
