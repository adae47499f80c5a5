"""Runs a module again, and gives the new code to the old functions and classes, which others still hold."""

from __future__ import annotations

import contextlib
import enum
import functools
import linecache
from types import CellType, CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

_FIXED = {"__dict__", "__weakref__", "__slots__", "_abc_impl"}


def run_again(module: ModuleType, code: CodeType) -> None:
    names = vars(module)
    before = dict(names)
    try:
        exec(code, names)
    except BaseException:
        names.update(before)
        raise
    linecache.checkcache(code.co_filename)
    patcher, made = _Patcher(module.__name__), dict(names)
    names.update({name: patcher.merged(old, names[name]) for name, old in before.items() if name in names})
    for name, value in made.items():
        if names[name] is value:
            names[name] = patcher.adopted(value)


class _Patcher:
    def __init__(self, module: str) -> None:
        self._module = module
        self._kept: dict[int, Any] = {}  # The old object that stands for a new one, by the id of that.
        self._alive: list[Any] = []

    def merged(self, old: Any, new: Any) -> Any:
        """Return `old`, brought up to date, if it can be; or else `new`."""
        if id(new) in self._kept:
            return self._kept[id(new)]
        if old is new or type(old) is not type(new):
            return new
        if isinstance(new, property):
            parts = [self.merged(getattr(old, one), getattr(new, one)) for one in ("fget", "fset", "fdel")]
            return property(parts[0], parts[1], parts[2], new.__doc__) if type(new) is property else new
        if isinstance(new, staticmethod | classmethod):
            return type(new)(self.merged(old.__func__, new.__func__))
        if isinstance(new, FunctionType | type) and self._is_same(old, new):
            self._kept[id(new)] = old
            self._alive.append(new)
            if isinstance(new, type):
                self._update_class(old, new)
            else:
                self._update_function(old, new)
            return old
        if isinstance(new, functools._lru_cache_wrapper):
            self.merged(old.__wrapped__, new.__wrapped__)
            old.cache_clear()
        return new

    def _is_same(self, old: Any, new: Any) -> bool:
        if (old.__module__, old.__qualname__) != (self._module, new.__qualname__) or new.__module__ != self._module:
            return False
        if isinstance(new, FunctionType):
            return old.__code__.co_freevars == new.__code__.co_freevars and old.__globals__ is new.__globals__
        # Members and fields of these are made with the class.
        has_layout = vars(old).get("__slots__") != vars(new).get("__slots__") or issubclass(new, enum.Enum | tuple)
        return not has_layout

    def _update_function(self, old: FunctionType, new: FunctionType) -> None:
        old.__code__, old.__defaults__, old.__kwdefaults__ = new.__code__, new.__defaults__, new.__kwdefaults__
        old.__doc__ = new.__doc__
        # A decorator's wrapper holds the real function in a cell.
        for name, ours, theirs in zip(
            new.__code__.co_freevars, old.__closure__ or (), new.__closure__ or (), strict=True
        ):
            with contextlib.suppress(ValueError):  # The cell is empty.
                if name != "__class__":
                    ours.cell_contents = self.merged(ours.cell_contents, theirs.cell_contents)
        vars(old).update({name: self._kept.get(id(value), value) for name, value in vars(new).items()})

    def _update_class(self, old: type, new: type) -> None:
        bases = tuple(self._kept.get(id(base), base) for base in new.__bases__)
        if bases != old.__bases__:
            with contextlib.suppress(TypeError):
                old.__bases__ = bases
        for name in vars(old).keys() - vars(new).keys():
            if isinstance(vars(old)[name], FunctionType | property | staticmethod | classmethod):
                delattr(old, name)
        for name, value in vars(new).items():
            if name not in _FIXED and not isinstance(value, MemberDescriptorType):
                setattr(old, name, _rebound(self.merged(vars(old).get(name), value), new, old))

    def adopted(self, value: Any) -> Any:
        """Have a new class or object of the module descend from the classes that were kept."""
        with contextlib.suppress(TypeError):
            if isinstance(value, type) and any(id(base) in self._kept for base in value.__bases__):
                value.__bases__ = tuple(self._kept.get(id(base), base) for base in value.__bases__)
            elif id(type(value)) in self._kept:
                object.__setattr__(value, "__class__", self._kept[id(type(value))])
        return self._kept.get(id(value), value)


def _rebound(value: Any, new: type, old: type, depth: int = 8) -> Any:
    """Return a method of the class `new` as one whose `super()` works in `old`."""
    if isinstance(value, staticmethod | classmethod):
        return type(value)(_rebound(value.__func__, new, old, depth))
    if type(value) is property:
        getter, setter, deleter = (_rebound(part, new, old, depth) for part in (value.fget, value.fset, value.fdel))
        return property(getter, setter, deleter, value.__doc__)
    if not (isinstance(value, FunctionType) and value.__closure__ and depth):
        return old if value is new else value
    cells = list(value.__closure__)
    for index, cell in enumerate(cells):
        with contextlib.suppress(ValueError):  # The cell is empty.
            if (content := _rebound(cell.cell_contents, new, old, depth - 1)) is not cell.cell_contents:
                cells[index] = CellType(content)
    if all(ours is theirs for ours, theirs in zip(cells, value.__closure__, strict=True)):
        return value
    copy = FunctionType(value.__code__, value.__globals__, value.__name__, value.__defaults__, tuple(cells))
    copy.__kwdefaults__ = value.__kwdefaults__
    functools.update_wrapper(copy, value)
    return copy
