"""Exceptions, whole: with their attributes, cause and context, and without running their `__init__` again."""

from __future__ import annotations

import builtins
import contextlib
import copyreg
import inspect
import traceback
from collections.abc import Callable
from typing import Any

from monarch_hpc.runtime.protocol.stats import printable

GROUP: Any = getattr(builtins, "BaseExceptionGroup", ())
_LEFT_OUT = ("name", "filename")  # Pickle drops these of some built-in exceptions.
# An exception, its summary, its cause, its context, and whether that is hidden.
Link = tuple[bytes, str, int, int, bool]


def last_lines(error: BaseException) -> list[str]:
    """Return what a traceback says below its frames."""
    kind, args = type(error), error.args
    is_plain = kind.__module__ == "builtins" and kind.__str__ is BaseException.__str__ and not vars(error)
    if is_plain and len(args) == 1 and type(args[0]) is str and args[0] and not isinstance(error, NameError):
        return [f"{kind.__qualname__}: {args[0]}\n"]
    return traceback.format_exception_only(error)


def summary(error: BaseException) -> str:
    """Return an exception's type and message, as one short line."""
    line = last_lines(error)[-1 if isinstance(error, SyntaxError) else 0].splitlines()[0]
    return printable(line[:200])


def stand_in(summary: str) -> RuntimeError:
    return RuntimeError(f"{summary} (the exception itself could not be sent)")


def reduce_exception(error: Any, chain: Any = None, sendable: Callable[[Any], Any] | None = None) -> Any:
    """Pickle an exception.

    Args:
        chain: The function that loads a link, and the result of `chain_of`.
        sendable: Replaces an argument or attribute that cannot be pickled.
    """
    kind = type(error)
    reduced: Any = copyreg.dispatch_table[kind](error) if kind in copyreg.dispatch_table else error.__reduce_ex__(5)
    if isinstance(reduced, str) or len(reduced) > 3:
        return reduced
    make, args = reduced[:2]
    attributes: Any = reduced[2] if len(reduced) > 2 else None
    base = next(parent for parent in kind.__mro__ if parent.__module__ == "builtins")
    is_usual = make is kind and kind.__reduce__ is base.__reduce__
    if is_usual:
        slots = [name for name in _LEFT_OUT if hasattr(base, name) and getattr(error, name, None) is not None]
        slots += copyreg._slotnames(kind)  # type: ignore[attr-defined]
        attributes = {**(attributes or {}), **{name: getattr(error, name) for name in slots if hasattr(error, name)}}
    if is_usual and isinstance(error, GROUP):
        args = (error.message, list(error.exceptions))
    elif is_usual and sendable:
        args, attributes = tuple(map(sendable, args)), {name: sendable(value) for name, value in attributes.items()}
    # Pickle would call the class with `args`, which are seldom what a user's `__init__` takes.
    if is_usual and (inspect.isfunction(kind.__init__) or inspect.isfunction(kind.__new__)):
        make, args = _rebuild, (kind, base, args)
    return make, args, (attributes, chain), None, None, _set_state


def _rebuild(kind: Any, base: Any, args: tuple[Any, ...]) -> BaseException:
    error = base.__new__(kind, *args)
    with contextlib.suppress(TypeError):  # Its own `__init__` never called this one.
        base.__init__(error, *args)
    return error


def chain_of(error: BaseException, dumps: Callable[[BaseException], bytes]) -> list[Link]:
    """Pickle each exception that led to this one by itself, so that one which cannot travel costs no other."""
    found = [error]
    links: list[Link] = []

    def place_of(other: BaseException | None) -> int:
        if other is not None and not any(other is known for known in found):
            found.append(other)
        return next((index for index, known in enumerate(found) if known is other), -1)

    for one in found:
        data = b""
        with contextlib.suppress(Exception):
            data = dumps(one) if links else b""
        links.append((data, summary(one), place_of(one.__cause__), place_of(one.__context__), one.__suppress_context__))
    return links


def _set_state(error: BaseException, state: tuple[Any, Any]) -> None:
    attributes, chain = state
    if type(error).__setstate__ is not BaseException.__setstate__ and attributes:
        error.__setstate__(attributes)
    else:
        for name, value in (attributes or {}).items():
            object.__setattr__(error, name, value)  # The class may be a frozen dataclass.
    if chain:
        loads, links = chain
        found = [error, *(_load_link(loads, *link[:2]) for link in links[1:]), None]
        for one, (*_, cause, context, is_hidden) in zip(found, links, strict=False):
            linked = {"__cause__": found[cause], "__context__": found[context], "__suppress_context__": is_hidden}
            for name, value in linked.items():
                object.__setattr__(one, name, value)


def _load_link(loads: Callable[[bytes], Any], data: bytes, summary: str) -> BaseException:
    try:
        return loads(data)
    except Exception:
        return stand_in(summary)
