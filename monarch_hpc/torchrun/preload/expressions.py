"""The planner's reading of expressions. Each gives a `Value`, or raises `Unsure`."""

from __future__ import annotations

import abc
import ast
import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from monarch_hpc.torchrun.preload import values
from monarch_hpc.torchrun.preload.values import (
    DATA,
    ENVIRON,
    OBJECT,
    Imported,
    Known,
    Scope,
    Unsure,
    UserFunction,
    Value,
    blurred,
    is_plain,
)
from monarch_hpc.torchrun.worker.preloader import WROTE_FILES

_OPERATORS = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.Subscript, ast.Slice, ast.JoinedStr, ast.FormattedValue)
_CONTAINERS = (ast.Tuple, ast.List, ast.Set, ast.Dict, ast.Starred)
_CHOICES = (ast.BoolOp, ast.IfExp)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_FILTERS = ("warnings.filterwarnings", "warnings.simplefilter")


def _attempt(compute: Callable[[], Any]) -> Value:
    """If it fails here, it fails in the rank, or is on a side of a choice that is not taken."""
    try:
        return Known(compute())
    except Exception:
        return DATA


def setting(name: str, value: str | None) -> str:
    """Return the step that sets or removes a variable."""
    return f"del os.environ[{name!r}]" if value is None else f"os.environ[{name!r}] = {value!r}"


def known(value: Value, kind: Any = object) -> Any:
    if not isinstance(value, Known) or not isinstance(value.value, kind):
        raise Unsure
    return value.value


class Evaluator(abc.ABC):
    """Follows one rank's environment and import path, and notes their changes as `steps`."""

    def __init__(self, env: Mapping[str, str], path: list[str], varying: frozenset[str]) -> None:
        self.env, self.path, self._varying = dict(env), list(path), varying
        self.steps: list[str] = []
        self.variables: set[str] = set()  # Those that the code reads or sets.
        self.is_certain = True  # Whether the code that is being read surely runs, and only once.

    @abc.abstractmethod
    def call(self, function: UserFunction, args: list[Value], keywords: dict[str, Value]) -> Value: ...

    @contextlib.contextmanager
    def uncertain(self) -> Iterator[None]:
        before, self.is_certain = self.is_certain, False
        try:
            yield
        finally:
            self.is_certain = before

    def add_step(self, step: str) -> None:
        if not self.is_certain:
            raise Unsure
        self.steps.append(step)

    def set_variable(self, name: str, value: str | None) -> None:
        self.variables.add(name)
        if self.env.get(name) == value:
            return
        if name in self._varying:
            raise Unsure
        self.add_step(setting(name, value))
        if value is None:
            del self.env[name]
        else:
            self.env[name] = value

    def evaluate(self, node: ast.expr, scope: Scope) -> Value:
        if isinstance(node, ast.Constant):
            return Known(node.value)
        if isinstance(node, ast.Name):
            return self._constant(scope.look_up(node.id))
        if isinstance(node, ast.Attribute):
            return self.attribute(self.evaluate(node.value, scope), node.attr)
        if isinstance(node, ast.Call):
            return self._call(node, scope)
        if isinstance(node, ast.Lambda):
            return OBJECT
        if isinstance(node, _COMPREHENSIONS):
            return self._comprehension(node, scope)
        if isinstance(node, (*_OPERATORS, *_CONTAINERS, *_CHOICES)):
            return self._combine(node, scope)
        raise Unsure

    def _constant(self, value: Value) -> Value:
        is_constant = isinstance(value, Imported) and value.name in values.CONSTANTS
        return Known(values.CONSTANTS[value.name]) if is_constant else value  # type: ignore[union-attr]

    def attribute(self, holder: Value, name: str) -> Value:
        if isinstance(holder, Imported):
            return self._constant(Imported(f"{holder.name}.{name}"))
        if isinstance(holder, Scope):
            return holder.names.get(name, OBJECT)
        if name.startswith("_"):
            return OBJECT
        if isinstance(holder, Known) and (
            isinstance(holder.value, str) or (isinstance(holder.value, Path) and name in values.PURE_OF_PATHS)
        ):
            return _attempt(lambda: getattr(holder.value, name))
        return blurred(holder)

    def _combine(self, node: ast.expr, scope: Scope) -> Value:
        """Have Python compute an operator on known operands, in a copy of the node that has names for those."""
        operands: list[Value] = []

        def operand(child: Any) -> Any:
            if isinstance(child, list):
                return list(map(operand, child))
            if isinstance(child, ast.Starred | ast.Slice | ast.FormattedValue) or (
                isinstance(node, ast.JoinedStr) and isinstance(child, ast.Constant | ast.JoinedStr)
            ):
                return rebuilt(child)
            if not isinstance(child, ast.expr):
                return child
            operands.append(self.evaluate(child, scope))
            return ast.Name(f"_{len(operands) - 1}", ast.Load())

        def rebuilt(old: ast.expr) -> ast.expr:
            new = copy.copy(old)
            for name, child in ast.iter_fields(old):
                setattr(new, name, operand(child))
            return new

        with self.uncertain() if isinstance(node, _CHOICES) else contextlib.nullcontext():
            formula = ast.fix_missing_locations(ast.Expression(rebuilt(node)))
        if isinstance(node, ast.Subscript | ast.Compare) and ENVIRON in operands:
            self.variables.update(one.value for one in operands if isinstance(one, Known) and type(one.value) is str)
            operands = [Known(dict(self.env)) if one == ENVIRON else one for one in operands]
        if all(isinstance(one, Known) for one in operands):
            names = {f"_{index}": known(one) for index, one in enumerate(operands)}
            return _attempt(lambda: eval(compile(formula, "", "eval"), names))
        if isinstance(node, ast.Compare | ast.JoinedStr):
            return DATA
        return blurred(*(one for one in operands if not (isinstance(node, _OPERATORS) and values.is_readable(one))))

    def _comprehension(self, node: Any, scope: Scope) -> Value:
        inner = Scope(outer=scope)
        with self.uncertain():
            for part in node.generators:
                item = blurred(self.evaluate(part.iter, inner))
                inner.names.update({name.id: item for name in ast.walk(part.target) if isinstance(name, ast.Name)})
                for condition in part.ifs:
                    self.evaluate(condition, inner)
            results = (node.key, node.value) if isinstance(node, ast.DictComp) else (node.elt,)
            return blurred(*[self.evaluate(result, inner) for result in results])

    def arguments(self, node: ast.Call, scope: Scope) -> tuple[list[Value], dict[str, Value]]:
        if any(isinstance(arg, ast.Starred) for arg in node.args) or not all(one.arg for one in node.keywords):
            raise Unsure
        args = [self.evaluate(arg, scope) for arg in node.args]
        return args, {one.arg or "": self.evaluate(one.value, scope) for one in node.keywords}

    def _call(self, node: ast.Call, scope: Scope) -> Value:
        function = self.evaluate(node.func, scope)
        args, keywords = self.arguments(node, scope)
        given = [*args, *keywords.values()]
        if isinstance(function, UserFunction):
            return self.call(function, args, keywords)
        name = function.name if isinstance(function, Imported) else ""
        if name == "os.getenv" or name.startswith("os.environ."):
            return self._use_environment(name.rpartition(".")[2], args, keywords)
        if name in ("sys.path.insert", "sys.path.append"):
            index, entry = known(args[0], int) if len(args) == 2 else len(self.path), known(args[-1], str)
            self.add_step(f"{name}({', '.join(repr(known(arg)) for arg in args)})")
            self.path.insert(index, entry)
        elif name in _FILTERS and args[:1] == [Known("ignore")]:
            texts = [*map(_filter_text, args), *(f"{key}={_filter_text(value)}" for key, value in keywords.items())]
            self.add_step(f"{name}({', '.join(texts)})")
        elif values.is_among(name, values.KEEPING):
            return OBJECT
        elif name not in values.LOOKING:
            if not is_plain(function) or not all(is_plain(one) or values.is_readable(one) for one in given):
                raise Unsure
            word = node.func.attr if isinstance(node.func, ast.Attribute) else name.rpartition(".")[2]
            if word in values.WRITERS and WROTE_FILES not in self.steps:
                self.steps.append(WROTE_FILES)
            pure = function.value if isinstance(function, Known) else values.PURE.get(name)
            if pure and all(isinstance(one, Known) for one in given):
                return _attempt(lambda: pure(*map(known, args), **{key: known(one) for key, one in keywords.items()}))
        return DATA

    def _use_environment(self, method: str, args: list[Value], keywords: dict[str, Value]) -> Value:
        if method == "update":
            for name, value in dict(*(known(arg, dict) for arg in args), **keywords).items():
                self.set_variable(name, value if isinstance(value, str) else known(value, str))
            return DATA
        if method not in ("get", "getenv", "setdefault", "pop") or not args:
            raise Unsure
        default = [*args[1:], *keywords.values(), Known(None)][0]
        if method in ("get", "getenv") and not isinstance(args[0], Known):
            return blurred(default)
        self.variables.add(name := known(args[0], str))
        found = Known(self.env[name]) if name in self.env else default
        if method == "setdefault":
            self.set_variable(name, known(found, str))
        elif method == "pop":
            self.set_variable(name, None)
        return found


def _filter_text(value: Value) -> str:
    is_category = isinstance(value, Imported) and value.name.isalpha() and value.name.endswith("Warning")
    return value.name if is_category else repr(known(value, str | int))  # type: ignore[union-attr]
