"""What a function's code tells about it before it runs."""

from __future__ import annotations

import dis
import functools
import re
from types import CodeType
from typing import NamedTuple

from monarch_hpc.extension.encoding import globals_used_by

_CONSTANT = r"LOAD_(?:CONST|SMALL_INT) .*\n"
# What follows the load of `name` in `name.append(...)`, `name += 1` and `name[0] += 1`.
_TALLY = (
    rf"LOAD_(?:METHOD|ATTR) append\n|{_CONSTANT}(?:INPLACE_ADD .*|BINARY_OP 13)\nSTORE_(?:DEREF|GLOBAL) \1\n"
    rf"|{_CONSTANT}(?:DUP_TOP_TWO .*|COPY 2\nCOPY 2)\n(?:BINARY_SUBSCR .*|BINARY_OP 26)\n"
    r"LOAD_(?:CONST|SMALL_INT) 1\n(?:INPLACE_ADD .*|BINARY_OP 13)\n"
)
_LOAD = re.compile(rf"^LOAD_(?:DEREF|GLOBAL) (\w+)\n(?=({_TALLY})?)", re.MULTILINE)


class CodeFacts(NamedTuple):
    """Of some code, and the code that is nested in it."""

    names: frozenset[str]  # Of attributes, globals and modules, and the strings that could be one.
    read_only: tuple[str, ...]  # The globals that it never assigns.
    imports: frozenset[str]
    tallies: frozenset[str]  # The globals and closure variables that it only appends to, or counts up.
    returns_value: bool


def _instructions(code: CodeType) -> list[dis.Instruction]:
    nested = [one for constant in code.co_consts if type(constant) is CodeType for one in _instructions(constant)]
    return [*dis.get_instructions(code), *nested]


def _returns_value(code: CodeType) -> bool:
    own = list(dis.get_instructions(code))
    for before, one in zip([own[0], *own], own, strict=False):
        is_none = before.opname == "LOAD_CONST" and before.argval is None and not one.is_jump_target
        if (one.opname == "RETURN_VALUE" and not is_none) or (one.opname == "RETURN_CONST" and one.argval is not None):
            return True
    return False


@functools.lru_cache(4096)
def facts_of(code: CodeType) -> CodeFacts:
    every = [one for one in _instructions(code) if one.opname != "EXTENDED_ARG"]
    named = [one for one in every if type(one.argval) is str and (one.opcode in dis.hasname or "CONST" in one.opname)]
    assigned = {one.argval for one in named if one.opname == "STORE_GLOBAL"}
    loads = _LOAD.findall("".join(f"{one.opname} {one.argval}\n" for one in every))
    tuples = [one.argval for one in every if type(one.argval) is tuple]  # Such as the names in a class pattern.
    return CodeFacts(
        frozenset([*(one.argval for one in named), *(part for parts in tuples for part in parts if type(part) is str)]),
        tuple(name for name in globals_used_by(code) if name not in assigned),
        frozenset(one.argval for one in named if one.opname == "IMPORT_NAME"),
        frozenset({name for name, _ in loads} - {name for name, tally in loads if not tally}),
        _returns_value(code),
    )
