"""Reads the source of a suspended coroutine, to tell a loop that would never end from one that is getting work done.

A loop is *endless* if it has no way out, or none but a flag that it never touches. When in doubt, it is not.
"""

from __future__ import annotations

import ast
import functools
import linecache
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from monarch_hpc.runtime.pickling import source

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_LOOPS = (ast.While, ast.For, ast.AsyncFor)
_CATCH_ALL = re.compile(r"(asyncio\.)?CancelledError|(Base)?Exception|KeyboardInterrupt")


class Place(NamedTuple):
    """What is around a line, within its function."""

    is_endless: bool
    is_consumer: bool  # That endless loop takes its work from a queue or channel.
    is_guarded: bool  # A handler around it expects some exception, which may be how a loop in a callee ends.
    is_in_block: bool  # In a `with` block, and that within the endless loop if there is one.
    drains_generator: bool  # It is the head of an `async for` that goes on for as long as its generator does.


@functools.lru_cache(4096)
def place_of(file: str, line: int, trusts_flags: bool) -> Place:
    """A library's flag, as in `while not self._eof`, is set by work that is under way, and so is not to be trusted."""
    module = source.parse("".join(linecache.getlines(file)))
    around: list[Any] = [node for node in ast.walk(module) if isinstance(node, ast.stmt) and _spans(node, line)]
    scope = max((index for index, node in enumerate(around) if isinstance(node, _SCOPES)), default=-1)
    loop, is_guarded, is_in_block, drains = None, False, False, False
    for node in around[scope + 1 :]:
        if loop is None and not is_guarded and _never_ends(node, module if trusts_flags else None):
            loop, is_in_block = node, False
        drains |= isinstance(node, ast.AsyncFor) and node.lineno == line and not (_exits_of(node) or is_guarded)
        is_guarded |= _expects_exception(node)
        is_in_block |= isinstance(node, ast.With | ast.AsyncWith)
    is_consumer = bool(loop and re.search(r"await [^\n]*\.(get|recv)\(\)", ast.unparse(loop)))
    return Place(loop is not None, is_consumer, is_guarded, is_in_block, drains)


def _spans(node: Any, line: int) -> bool:
    return node.lineno <= line <= node.end_lineno


def _expects_exception(node: Any) -> bool:
    if isinstance(node, ast.With | ast.AsyncWith):
        managers = [ast.unparse(item.context_expr) for item in node.items]
        return any(re.search(r"\b(suppress|timeout|timeout_at)\(", one) and "Cancelled" not in one for one in managers)
    caught = [handler.type for handler in getattr(node, "handlers", ()) if handler.type]
    names = [ast.unparse(one) for kinds in caught for one in getattr(kinds, "elts", [kinds])]
    return not all(map(_CATCH_ALL.fullmatch, names))


def _never_ends(loop: Any, module: ast.Module | None) -> bool:
    if isinstance(loop, ast.While):
        tests = [loop.test]
    elif isinstance(loop, ast.For) and re.fullmatch(r"(itertools\.)?(count|cycle)\(.*\)", ast.unparse(loop.iter)):
        tests = []
    else:
        return False
    exits = _exits_of(loop)
    if any(test is None for test in exits):
        return False
    flags = {flag for test in tests + exits for flag in _flags(test)}
    return not flags or bool(module and "" not in flags and not _may_touch(loop, flags, exits, module))


def _exits_of(loop: Any) -> list[Any]:
    """Return, for each `break` and `return`, the test of the `if` around it."""

    def exits(node: ast.AST, test: Any, is_nested: bool) -> Iterator[Any]:
        is_on_cancel = isinstance(node, ast.ExceptHandler) and node.type and "Cancelled" in ast.unparse(node.type)
        if isinstance(node, ast.Return) or (isinstance(node, ast.Break) and not is_nested):
            yield test
        elif not (is_on_cancel or isinstance(node, _SCOPES)):
            test = node.test if isinstance(node, ast.If) else None
            for child in ast.iter_child_nodes(node):
                yield from exits(child, test, is_nested or isinstance(node, _LOOPS))

    return [test for statement in loop.body for test in exits(statement, None, False)]


def _flags(test: ast.AST) -> list[str]:
    """Return the variables and the attributes of one that a test reads, with an empty name for anything else."""
    if isinstance(test, ast.Constant):
        return []
    if isinstance(test, ast.BoolOp):
        return [flag for part in test.values for flag in _flags(part)]
    found = re.fullmatch(r"(?:not )?(?:self\.)?(\w+)(?:\.is_set\(\))?", ast.unparse(test))
    return [found[1] if found else ""]


def _may_touch(loop: Any, flags: set[str], tests: list[Any], module: ast.Module) -> bool:
    """Say whether the loop, or a function that it reaches, may mention a flag outside those tests."""
    nodes = list(ast.walk(module))
    defined = [node for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    names, skipped = {node.name for node in defined}, {id(node) for test in tests for node in ast.walk(test)}
    stored = {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    bodies, reached = list(loop.body), set()
    for body in bodies:
        for node in ast.walk(body):
            name = getattr(node, "attr", None) or getattr(node, "id", None)
            if (name in flags and id(node) not in skipped) or _gives_self_away(node, names | stored):
                return True
            if name not in reached:
                reached.add(name)
                bodies += [function for function in defined if function.name == name]
    return not flags.isdisjoint(names)  # It is a property.


def _gives_self_away(node: ast.AST, known: set[str]) -> bool:
    """It is an argument, or a method of it from another file is called."""
    if not isinstance(node, ast.Call):
        return False
    method = re.fullmatch(r"self\.(\w+)", ast.unparse(node.func))
    arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
    return bool(method and method[1] not in known) or any(getattr(one, "id", "") == "self" for one in arguments)
