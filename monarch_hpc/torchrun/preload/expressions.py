"""The planner's reading of expressions. Each gives a `Value`, or raises `Unsure`."""

from __future__ import annotations

import abc
import ast
import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from monarch_hpc.extension import modules
from monarch_hpc.torchrun.preload import arguments, values
from monarch_hpc.torchrun.preload.values import (
    DATA,
    ENVIRON,
    OBJECT,
    Imported,
    Known,
    Scope,
    Table,
    Unsure,
    UserFunction,
    Value,
    blurred,
    is_plain,
    read,
)
from monarch_hpc.torchrun.worker.preloader import WROTE_FILES

_OPERATORS = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.Subscript, ast.Slice, ast.JoinedStr, ast.FormattedValue)
_CONTAINERS = (ast.Tuple, ast.List, ast.Set, ast.Dict, ast.Starred)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_FILTERS = ("warnings.filterwarnings", "warnings.simplefilter")


def _attempt(compute: Callable[[], Any]) -> Value:
    """If it fails here, it fails in the rank, or is in code that does not run."""
    try:
        return values.computed(compute())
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

    def __init__(self, argv: list[str], env: Mapping[str, str], path: list[str], varying: frozenset[str]) -> None:
        self.argv, self.env, self.path, self._varying = argv, dict(env), list(path), varying
        self.modules: dict[str, Scope] = {}  # The user's own.
        self.steps: list[str] = []
        self.variables: dict[str, int] = {}  # Those that the code reads or sets, with the steps before the first use.
        self.doubt = 0  # In how many blocks the code is that may run, or not, or often.
        self.names_code = False  # Some text in the code is the name of a Python file, which the code may write.

    @abc.abstractmethod
    def call(self, function: UserFunction, args: list[Value], keywords: dict[str, Value]) -> Value: ...

    @contextlib.contextmanager
    def uncertain(self, is_so: object = True) -> Iterator[None]:
        before, self.doubt = self.doubt, self.doubt + bool(is_so)
        try:
            yield
        finally:
            self.doubt = before

    def use_variable(self, name: str) -> None:
        self.variables.setdefault(name, len(self.steps))

    def add_step(self, step: str) -> None:
        if self.doubt:
            raise Unsure
        self.steps.append(step)

    def set_variable(self, name: str, value: str | None) -> None:
        self.use_variable(name)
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
            self.names_code |= isinstance(node.value, str) and node.value.endswith(".py")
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
        if isinstance(node, ast.BoolOp | ast.IfExp):
            return self._choose(node, scope)
        if isinstance(node, (*_OPERATORS, *_CONTAINERS)):
            return self._combine(node, scope)
        raise Unsure

    def _constant(self, value: Value) -> Value:
        if value == Imported("sys.modules"):  # It would show what has been imported too early.
            raise Unsure
        is_constant = isinstance(value, Imported) and value.name in values.CONSTANTS
        return Known(values.CONSTANTS[value.name]) if is_constant else value  # type: ignore[union-attr]

    def attribute(self, holder: Value, name: str) -> Value:
        if isinstance(holder, Scope) and (found := holder.member(name)):
            if isinstance(found, UserFunction) and not (holder.kind != "class" and name in holder.names):
                owners = [one for one in (holder, holder.base) if one and one.kind == found.binds]
                return dataclasses.replace(found, first=found.first or tuple(owners[:1]))
            return found
        if name in values.TEXT_ATTRIBUTES:
            return DATA
        if isinstance(holder, Imported):
            return self._constant(Imported(f"{holder.name}.{name}"))
        if name.startswith("_"):
            return OBJECT
        if isinstance(holder, Known) and (
            isinstance(holder.value, str | tuple) or (isinstance(holder.value, Path) and name in values.PURE_OF_PATHS)
        ):
            return _attempt(lambda: getattr(holder.value, name))
        return blurred(holder)

    def _choose(self, node: ast.BoolOp | ast.IfExp, scope: Scope) -> Value:
        if isinstance(node, ast.IfExp):
            if isinstance(test := read(self.evaluate(node.test, scope)), Known):
                return self.evaluate(node.body if test.value else node.orelse, scope)
            with self.uncertain():
                return blurred(self.evaluate(node.body, scope), self.evaluate(node.orelse, scope))
        possible: list[Value] = []
        for part in node.values:
            with self.uncertain(possible):
                found = self.evaluate(part, scope)
            if not isinstance(found, Known) or part is node.values[-1]:
                possible.append(found)
            elif bool(found.value) == isinstance(node.op, ast.Or):
                possible.append(found)
                break
        return possible[0] if len(possible) == 1 else blurred(*possible)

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

        formula = ast.Expression(rebuilt(node))
        if isinstance(node, _OPERATORS):
            operands = [self._operand(node, one, operands) for one in operands]
        if all(isinstance(one, Known) for one in operands):
            names = {f"_{index}": known(one) for index, one in enumerate(operands)}
            return _attempt(lambda: eval(compile(ast.fix_missing_locations(formula), "", "eval"), names))
        if isinstance(node, ast.List | ast.Dict | ast.Set):
            return Table(holds_objects=blurred(*operands) is OBJECT)
        return DATA if isinstance(node, ast.Compare | ast.JoinedStr) else blurred(*operands)

    def _operand(self, node: ast.expr, value: Value, operands: list[Value]) -> Value:
        """Return a value as an operator sees it, which neither keeps nor changes it."""
        if value == ENVIRON and isinstance(node, ast.Subscript | ast.Compare):
            for other in operands:
                if isinstance(other, Known) and isinstance(other.value, str):
                    self.use_variable(other.value)
            return Known(dict(self.env))
        if isinstance(node, ast.Compare) and value == values.PATH:
            return Known(self.path)
        if value == values.ARGV:
            return Known(self.argv)
        is_identity = isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Is | ast.IsNot)
        if is_identity and Known(None) in operands and isinstance(value, Table | Scope | UserFunction):
            return Known(value)
        return DATA if values.is_readable(value) else read(value)

    def _comprehension(self, node: Any, scope: Scope) -> Value:
        inner = Scope("call", outer=scope)
        with self.uncertain():
            for part in node.generators:
                item = blurred(read(self.evaluate(part.iter, inner)))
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
        if not isinstance(node.func, ast.Attribute):
            return self.apply(self.evaluate(node.func, scope), *self.arguments(node, scope))
        holder, method = self.evaluate(node.func.value, scope), node.func.attr
        args, keywords = self.arguments(node, scope)
        is_parser = isinstance(holder, Table) and isinstance(holder.content, arguments.QuietParser)
        if isinstance(holder, Table) and is_parser and not self.doubt:
            if found := arguments.use_parser(holder, method, args, keywords, self.argv[1:]):
                return found
        elif isinstance(holder, Table) and method in values.READING_TABLES:
            if holder.content is None or not all(isinstance(arg, Known) for arg in args):
                return blurred(holder.item, *args)
            reading = getattr(holder.content, method, None)
            return _attempt(lambda: reading(*map(known, args)) if args else tuple(reading()))  # type: ignore[misc]
        if isinstance(holder, Table) and method in values.CHANGING_TABLES:
            holder.store(*args, *keywords.values())
            return holder.item
        return self.apply(self.attribute(holder, method), args, keywords, method)

    def apply(self, function: Value, args: list[Value], keywords: dict[str, Value], method: str = "") -> Value:
        if isinstance(function, UserFunction):
            return self.call(function, [*function.first, *args], keywords)
        if isinstance(function, Scope) and function.kind == "class":
            instance = Scope("instance", doubt=self.doubt, base=function)
            if function.member("__init__"):
                self.apply(self.attribute(instance, "__init__"), args, keywords)
            return instance
        name, given = function.name if isinstance(function, Imported) else "", [*args, *keywords.values()]
        if name == "os.getenv" or name.startswith("os.environ."):
            return self._use_environment(name.rpartition(".")[2], args, keywords)
        if name == "importlib.util.find_spec" and "." not in known(args[0], str):
            return Known(True if self.is_installed(known(args[0])) else None)
        if name == "getattr" and isinstance(args[1], Known):
            return blurred(self.attribute(args[0], known(args[1], str)), *args[2:])
        if name in values.TABLES and ENVIRON not in given:
            return Table(holds_objects=blurred(*map(read, args), *keywords.values()) is OBJECT)
        if name == "argparse.ArgumentParser":
            return arguments.new_parser(args, keywords)
        if name == "logging.getLogger" and any(
            arg == Known(own) for arg in args for own in ["__main__", *self.modules]
        ):
            return DATA  # No library looks at the logger of one of the user's modules.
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
            return self._apply_harmless(function, args, keywords, method or name.rpartition(".")[2])
        return DATA

    def _apply_harmless(self, function: Value, args: list[Value], keywords: dict[str, Value], word: str) -> Value:
        name, given = function.name if isinstance(function, Imported) else "", [*args, *keywords.values()]
        pure = function.value if isinstance(function, Known) else values.PURE.get(name)
        args = [Known(list(self.argv)) if arg == values.ARGV and name == "len" else arg for arg in args]
        if pure and all(isinstance(read(one), Known) for one in [*args, *keywords.values()]):
            named = {key: known(read(one)) for key, one in keywords.items()}
            return _attempt(lambda: pure(*(known(read(arg)) for arg in args), **named))
        if not is_plain(function) or blurred(*(one for one in given if not values.is_readable(one))) is OBJECT:
            raise Unsure
        if name in values.EXITS and not self.doubt:
            raise Unsure
        only_reads = name == "open" and all(one in (Known("r"), Known("rb")) for one in given[1:2])
        if word in values.WRITERS and not (only_reads and "mode" not in keywords) and WROTE_FILES not in self.steps:
            self.steps.append(WROTE_FILES)
        return DATA

    def is_installed(self, name: str) -> bool:
        """An earlier import may yet make a module importable, so the preloader has to look too."""
        if modules.find(name, self.path):
            return True
        if (step := f"assert not importlib.util.find_spec({name!r})") not in self.steps:
            self.steps.append(step)
        return False

    def _use_environment(self, method: str, args: list[Value], keywords: dict[str, Value]) -> Value:
        if method == "update":
            for name, value in dict(*(known(read(arg), dict) for arg in args), **keywords).items():
                self.set_variable(name, value if isinstance(value, str) else known(value, str))
            return DATA
        if method not in ("get", "getenv", "setdefault", "pop") or not args:
            raise Unsure
        default = [*args[1:], *keywords.values(), Known(None)][0]
        if method in ("get", "getenv") and not isinstance(args[0], Known):
            return blurred(default)
        self.use_variable(name := known(args[0], str))
        found = Known(self.env[name]) if name in self.env else default
        if method == "setdefault":
            self.set_variable(name, known(found, str))
        elif method == "pop":
            self.set_variable(name, None)
        return found


def _filter_text(value: Value) -> str:
    is_category = isinstance(value, Imported) and value.name.isalpha() and value.name.endswith("Warning")
    return value.name if is_category else repr(known(value, str | int))  # type: ignore[union-attr]
