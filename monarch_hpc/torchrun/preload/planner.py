"""Which of a script's imports may be done before it starts, with the same result.

The planner reads the script from the top, and follows it into the user's own modules and functions. It runs none of
that. It collects the imports of installed libraries, and what the script does to its environment and its import path
between them. It stops at the first statement that may affect a later import in any other way.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib.util
import os
import sys
import tokenize
import warnings
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec
from typing import NamedTuple

from monarch_hpc.torchrun.preload import modules
from monarch_hpc.torchrun.preload.expressions import Evaluator, known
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
    is_readable,
)
from monarch_hpc.torchrun.worker.preloader import IMPORTS, WROTE_FILES

_MOST_STEPS, _MOST_STATEMENTS = 400, 200_000
_RECORD = ".errors.record"  # Torch's decorator for `main`, which only notes its exception.


class PreloadPlan(NamedTuple):
    steps: tuple[str, ...] = ()  # Lines of Python.
    variables: frozenset[str] = frozenset()  # The plan holds only if no import changes these.
    end: str = ""  # The statement at which the planner has stopped.

    def cut(self, length: int) -> PreloadPlan:
        """Return the plan up to the last import among so many steps."""
        imports = [index for index, step in enumerate(self.steps[:length]) if step.startswith(IMPORTS)]
        return self._replace(steps=self.steps[: max(imports, default=-1) + 1])


class _NotInstalled(Unsure):
    """The import raises ImportError."""


class _Returned(Exception):
    pass


@functools.lru_cache(4096)
def _parse(source: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(source)


def plan(
    program: str,
    is_module: bool,
    env: Mapping[str, str],
    path: list[str],
    libraries: tuple[str, ...],
    varying: frozenset[str],
) -> PreloadPlan:
    """Return the plan for a rank with this environment and import path, whose libraries are in these folders."""
    planner = _Planner(env, path, varying, libraries)
    with contextlib.suppress(Unsure, RecursionError, OSError, SyntaxError, ValueError, ImportError):
        planner.run_main(program, is_module)
    return PreloadPlan(tuple(planner.steps), frozenset(planner.variables), planner.place).cut(_MOST_STEPS)


class _Planner(Evaluator):
    def __init__(
        self, env: Mapping[str, str], path: list[str], varying: frozenset[str], libraries: tuple[str, ...]
    ) -> None:
        super().__init__(env, path, varying)
        self._libraries = libraries
        self._modules: dict[str, Scope] = {}  # The user's own.
        self._budget = _MOST_STATEMENTS
        self.place = ""

    # Imports.

    def run_main(self, program: str, is_module: bool) -> None:
        package = ""
        if is_module:
            spec = self._find_main(program)
            if spec.submodule_search_locations is not None:
                spec = self._find_main(program := f"{program}.__main__")
            program, package = spec.origin or "", program.rpartition(".")[0]
        self._run_file(os.path.join(os.getcwd(), program), "__main__", Scope(package=package))
        self.place = ""

    def _find_main(self, name: str) -> ModuleSpec:
        if parent := name.rpartition(".")[0]:
            self._load(parent)
        if not (spec := modules.find(name, modules.folders_of(self._find_main(parent)) if parent else self.path)):
            raise Unsure
        return spec

    def _run_file(self, file: str, name: str, scope: Scope) -> None:
        scope.names.update(__name__=Known(name), __file__=Known(file))
        with tokenize.open(file) as source:
            self._run(_parse(source.read()).body, scope)

    def _load(self, name: str, names: Sequence[str] = ()) -> Scope | None:
        """Follow an import. Return the module if it is the user's own."""
        if name in self._modules:
            return self._modules[name]
        top, parent = name.partition(".")[0], name.rpartition(".")[0]
        if not (spec := modules.find(top, self.path)):
            raise _NotInstalled
        places = [spec.origin] if spec.origin else [f"{folder}/" for folder in modules.folders_of(spec)]
        if top in sys.stdlib_module_names and (not spec.has_location or places[0].startswith(self._libraries)):
            return None  # Those are quick, and a few act as they load.
        if places and all(place.startswith(self._libraries) for place in places):
            step = f"from {name} import {', '.join(names)}" if names else f"import {name}"
            if step not in self.steps:
                self.add_step(step)
            return None
        holder = self._load(parent) if parent else None
        if name in self._modules:  # Its package has imported it.
            return self._modules[name]
        spec = modules.find(name, holder.folders) if holder else spec
        if not spec or not self.is_certain or WROTE_FILES in self.steps or not (spec.origin or ".py").endswith(".py"):
            raise Unsure
        folders = modules.folders_of(spec)
        module = self._modules[name] = Scope(package=name if folders else parent, folders=folders)
        if spec.origin:
            self._run_file(spec.origin, name, module)
        if holder:
            holder.names[name.rpartition(".")[2]] = module
        return module

    def _import(self, node: ast.Import, scope: Scope) -> None:
        for alias in node.names:
            self._load(alias.name)
            bound = alias.name if alias.asname else alias.name.partition(".")[0]
            self._bind(alias.asname or bound, self._modules.get(bound) or Imported(bound), scope)

    def _import_from(self, node: ast.ImportFrom, scope: Scope) -> None:
        name = importlib.util.resolve_name("." * node.level + (node.module or ""), scope.package)
        module = self._load(name, [alias.name for alias in node.names])
        for alias in node.names:
            if alias.name == "*" and module:
                scope.names.update({key: value for key, value in module.names.items() if not key.startswith("_")})
            elif alias.name == "*" and name.partition(".")[0] in ("os", "sys"):
                raise Unsure
            elif module:
                value = module.names.get(alias.name) or self._load(f"{name}.{alias.name}")
                self._bind(alias.asname or alias.name, value or OBJECT, scope)
            else:
                self._bind(alias.asname or alias.name, Imported(f"{name}.{alias.name}"), scope)

    # Names.

    def _bind(self, name: str, value: Value, scope: Scope) -> None:
        if isinstance(value, Known) and isinstance(value.value, list | dict | set):
            value = DATA  # It may be changed under another name.
        if not self.is_certain and (before := scope.names.get(name)) != value:
            value = blurred(value, before or DATA) if before or not isinstance(value, Imported) else value
        scope.names[name] = value

    def _assign(self, target: ast.expr, value: Value | None, scope: Scope) -> None:
        """With no value, delete."""
        if isinstance(target, ast.Name):
            self._bind(target.id, value or OBJECT, scope)
        elif isinstance(target, ast.Tuple | ast.List):
            is_spread = isinstance(value, Known) and isinstance(value.value, tuple | list)
            items = list(map(Known, known(value or DATA))) if is_spread else []
            for index, part in enumerate(target.elts):
                self._assign(part, items[index] if len(items) == len(target.elts) else blurred(value or OBJECT), scope)
        elif isinstance(target, ast.Subscript | ast.Attribute):
            holder = self.evaluate(target.value, scope)
            key = self.evaluate(target.slice, scope) if isinstance(target, ast.Subscript) else DATA
            if holder == ENVIRON:
                self.set_variable(known(key, str), known(value, str) if value else None)
            elif holder is not DATA or not is_plain(value or DATA):
                raise Unsure
        else:
            raise Unsure

    # Functions and classes.

    def _define(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef, scope: Scope) -> None:
        """A library's decorator or base class may register what it is given, but that changes no import."""
        value: Value = UserFunction(node, scope) if isinstance(node, ast.FunctionDef) else OBJECT
        if isinstance(node, ast.ClassDef):
            for base in [*node.bases, *(keyword.value for keyword in node.keywords)]:
                self.evaluate(base, scope)
            self._run(node.body, Scope(outer=scope, package=scope.package))
        else:
            for default in filter(None, [*node.args.defaults, *node.args.kw_defaults]):
                self.evaluate(default, scope)
        for decorator in reversed(node.decorator_list):
            found = self.evaluate(decorator.func if isinstance(decorator, ast.Call) else decorator, scope)
            if isinstance(decorator, ast.Call) and isinstance(found, Imported):
                self.arguments(decorator, scope)
            elif isinstance(decorator, ast.Call):
                found = self.evaluate(decorator, scope)
            if isinstance(found, UserFunction):
                self.call(found, [OBJECT], {})
            elif not isinstance(found, Imported) and not ast.unparse(decorator).endswith((".setter", ".deleter")):
                raise Unsure
            value = value if isinstance(found, Imported) and found.name.endswith(_RECORD) else OBJECT
        self._bind(node.name, value, scope)

    def call(self, function: UserFunction, args: list[Value], keywords: dict[str, Value]) -> Value:
        node, scope = function.node, Scope(outer=function.scope, package=function.scope.package)
        if any(isinstance(part, ast.Yield | ast.YieldFrom) for part in ast.walk(node)):
            raise Unsure
        names = [one.arg for one in [*node.args.posonlyargs, *node.args.args]]
        scope.names.update({one.arg: OBJECT for one in ast.walk(node.args) if isinstance(one, ast.arg)})
        for name, default in zip(reversed(names), reversed(node.args.defaults), strict=False):
            scope.names[name] = Known(default.value) if isinstance(default, ast.Constant) else OBJECT
        for name, value in [*zip(names, args, strict=False), *keywords.items()]:
            is_mutable = isinstance(value, Known) and isinstance(value.value, list | dict | set)
            scope.names[name] = DATA if is_mutable else value
        try:
            self._run(node.body, scope)
        except _Returned as returned:
            return returned.args[0]
        return Known(None)

    # Statements.

    @contextlib.contextmanager
    def _perhaps(self) -> Iterator[None]:
        """Surround statements that may run, or not, or often."""
        try:
            with self.uncertain():
                yield
        except _Returned:
            raise Unsure from None

    def _run(self, body: Sequence[ast.stmt], scope: Scope) -> None:
        for node in body:
            self._budget -= 1
            self.place = f"line {node.lineno} of {getattr(scope.look_up('__file__'), 'value', 'the script')}"
            if self._budget < 0:
                raise Unsure
            self._run_one(node, scope)

    def _run_one(self, node: ast.stmt, scope: Scope) -> None:
        match node:
            case ast.Import():
                self._import(node, scope)
            case ast.ImportFrom():
                self._import_from(node, scope)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                self._define(node, scope)
            case ast.Expr(value) | ast.Assert(value):
                self.evaluate(value, scope)
            case ast.Assign(targets, value):
                found = self.evaluate(value, scope)
                for target in targets:
                    self._assign(target, found, scope)
            case ast.AnnAssign(target, _, value) if value:
                self._assign(target, self.evaluate(value, scope), scope)
            case ast.AugAssign(ast.Name(name), _, value) if is_plain(scope.look_up(name)):
                self._bind(name, blurred(self.evaluate(value, scope)), scope)
            case ast.Delete(targets):
                for target in targets:
                    self._assign(target, None, scope)
            case ast.Return(value):
                raise _Returned(self.evaluate(value, scope) if value else Known(None))
            case ast.If():
                self._branch(node, scope)
            case ast.For():
                self._loop(node, scope)
            case ast.With():
                self._with(node, scope)
            case ast.Try():
                self._try(node, scope)
            case ast.Raise() | ast.Break() | ast.Continue() if not self.is_certain:
                pass
            case ast.Pass() | ast.AnnAssign():
                pass
            case _:
                raise Unsure

    def _branch(self, node: ast.If, scope: Scope) -> None:
        if isinstance(test := self.evaluate(node.test, scope), Known):
            return self._run(node.body if test.value else node.orelse, scope)
        with self._perhaps():
            self._run([*node.body, *node.orelse], scope)

    def _loop(self, node: ast.For, scope: Scope) -> None:
        items = self.evaluate(node.iter, scope)
        jumps = any(isinstance(part, ast.Break | ast.Continue) for part in ast.walk(node))
        if isinstance(items, Known) and isinstance(items.value, tuple | list) and not jumps:
            for item in items.value:
                self._assign(node.target, Known(item), scope)
                self._run(node.body, scope)
            return self._run(node.orelse, scope)
        with self._perhaps():
            self._assign(node.target, DATA if is_readable(items) else blurred(items), scope)
            before = None
            while before != scope.names:  # Names only get vaguer, so this ends.
                before = dict(scope.names)
                self._run([*node.body, *node.orelse], scope)

    def _with(self, node: ast.With, scope: Scope) -> None:
        for item in node.items:
            if self.evaluate(item.context_expr, scope) is not DATA:
                raise Unsure
            if item.optional_vars:
                self._assign(item.optional_vars, DATA, scope)
        self._run(node.body, scope)

    def _try(self, node: ast.Try, scope: Scope) -> None:
        """Only for a block of imports is it known whether, and where, it raises."""
        only_imports = all(
            isinstance(one, ast.Import | ast.ImportFrom)
            or (isinstance(one, ast.Assign) and isinstance(one.value, ast.Constant))
            for one in node.body
        )
        if not only_imports:
            with self._perhaps():
                handlers = [statement for handler in node.handlers for statement in handler.body]
                return self._run([*node.body, *handlers, *node.orelse, *node.finalbody], scope)
        try:
            self._run(node.body, scope)
        except _NotInstalled:
            caught = ast.unparse(node.handlers[0].type or ast.Name("Exception")) if node.handlers else ""
            if not any(kind in caught for kind in ("ImportError", "ModuleNotFoundError")) and caught != "Exception":
                raise
            self._run(node.handlers[0].body, scope)
        else:
            self._run(node.orelse, scope)
        self._run(node.finalbody, scope)
