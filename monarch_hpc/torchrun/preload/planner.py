"""Which of a script's imports may be done before it starts, with the same result.

The planner reads the script from the top, and follows it into the user's own modules and functions. It runs none of
that. It collects the imports of installed libraries, and what the script does to its environment and its import path
between them. It stops at the first statement that may affect a later import in any other way.
"""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import functools
import importlib.util
import itertools
import os
import re
import sys
import tokenize
import warnings
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec
from typing import NamedTuple

from monarch_hpc.extension import modules
from monarch_hpc.torchrun.preload.expressions import Evaluator, known
from monarch_hpc.torchrun.preload.values import (
    DATA,
    ENVIRON,
    EXITS,
    OBJECT,
    Imported,
    Known,
    Pair,
    Scope,
    Table,
    Unsure,
    UserFunction,
    Value,
    blurred,
    is_plain,
    is_readable,
    read,
)
from monarch_hpc.torchrun.worker.preloader import IMPORTS, WROTE_FILES

_MOST_TEXT, _MOST_STATEMENTS = 100_000, 100_000  # The steps must fit in one message.
# These decorators leave a function as it is, for all that matters here. The first is torch's, for `main`.
_TRANSPARENT = (".errors.record", "functools.wraps")
# No fork may follow the import of these, but they change nothing for the libraries that come after them.
_LEFT_TO_RANKS = ("wandb",)
_SETTING = re.compile(r"""environ(?:\[["'](\w+)["']\] *=(?!=)|\.setdefault\(\s*["'](\w+))""")
_PLAIN_BASES = (Imported("object"), Imported("abc.ABC"))
_MAGIC = ("__new__", "__setattr__", "__getattribute__")  # With these, an instance is not what its `__init__` makes.


class PreloadPlan(NamedTuple):
    steps: tuple[str, ...]  # Lines of Python.
    variables: Mapping[str, int]  # Those that the plan depends on, each from this step on.
    end: str  # Why the planner has stopped.
    settable: set[str]  # Other variables that the files plainly set somewhere.

    def cut(self, length: int) -> PreloadPlan:
        """Return the plan up to the last import among so many steps."""
        imports = [index for index, step in enumerate(self.steps[:length]) if step.startswith(IMPORTS)]
        length = max(imports, default=-1) + 1
        variables = {name: min(first, length) for name, first in self.variables.items()}
        return self._replace(steps=self.steps[:length], variables=variables)


class _NotInstalled(Unsure):
    """The import raises ImportError."""


class _Returned(Exception):
    pass


@functools.lru_cache(4096)
def _parse(source: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(source)


@functools.lru_cache(4096)
def _is_generator(node: ast.FunctionDef) -> bool:
    return any(isinstance(part, ast.Yield | ast.YieldFrom) for part in ast.walk(node))


def plan(
    argv: list[str],
    is_module: bool,
    env: Mapping[str, str],
    path: list[str],
    libraries: tuple[str, ...],
    varying: frozenset[str],
) -> PreloadPlan:
    """Return the plan for a rank with these arguments, variables and import path, and these folders of libraries."""
    planner = _Planner(list(argv), env, path, varying, libraries)
    with contextlib.suppress(Exception):  # The steps so far hold, and the rank shows any error in the user's code.
        planner.run_main(argv[0], is_module)
    fitting = sum(size < _MOST_TEXT for size in itertools.accumulate(len(ascii(step)) for step in planner.steps))
    end = planner.place and f"{planner.place} may affect the imports that follow"
    return PreloadPlan(tuple(planner.steps), planner.variables, end, planner.settable - set(planner.variables)).cut(
        fitting
    )


def _leaves(handler: ast.ExceptHandler) -> bool:
    """Say whether a handler ends the program, or passes an exception on."""
    last = handler.body[-1]
    is_exit = isinstance(last, ast.Expr) and isinstance(last.value, ast.Call) and ast.unparse(last.value.func) in EXITS
    return is_exit or isinstance(last, ast.Raise)


def _is_import_or_constant(node: ast.stmt) -> bool:
    is_constant = isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant)
    return is_constant or isinstance(node, ast.Import | ast.ImportFrom)


def _may_reach_imports(node: ast.AST) -> bool:
    words = (getattr(part, "id", None) or getattr(part, "attr", type(part).__name__) for part in ast.walk(node))
    return not {"os", "sys", "environ", "Import", "ImportFrom"}.isdisjoint(words)


class _Planner(Evaluator):
    def __init__(
        self,
        argv: list[str],
        env: Mapping[str, str],
        path: list[str],
        varying: frozenset[str],
        libraries: tuple[str, ...],
    ) -> None:
        super().__init__(argv, env, path, varying)
        self._libraries = libraries
        self._budget = _MOST_STATEMENTS
        self._catching = False  # The program may go on elsewhere if the code raises.
        self.place = ""
        self.settable: set[str] = set()

    # Imports.

    def run_main(self, program: str, is_module: bool) -> None:
        package = ""
        if is_module:
            spec = self._find_main(program)
            if spec.submodule_search_locations is not None:
                spec = self._find_main(program := f"{program}.__main__")
            program, package = spec.origin or "", program.rpartition(".")[0]
        self.argv[0] = program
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
            text = source.read()
        self.settable.update(map("".join, _SETTING.findall(text)))
        self._run(_parse(text).body, scope)

    def _load(self, name: str, names: Sequence[str] = ()) -> Scope | None:
        """Follow an import. Return the module if it is the user's own."""
        if name in self.modules:
            return self.modules[name]
        top, parent = name.partition(".")[0], name.rpartition(".")[0]
        if not (spec := modules.find(top, self.path)):
            raise Unsure if self.is_installed(top) or self.doubt else _NotInstalled
        places = [spec.origin] if spec.origin else [f"{folder}/" for folder in modules.folders_of(spec)]
        if top in sys.stdlib_module_names and (not spec.has_location or places[0].startswith(self._libraries)):
            return None  # Those are quick, and a few act as they load.
        if places and all(place.startswith(self._libraries) for place in places):
            if top in _LEFT_TO_RANKS:
                return None
            step = f"from {name} import {', '.join(names)}" if names else f"import {name}"
            if step not in self.steps:
                self._require_folders()
                self.add_step(step)
            return None
        holder = self._load(parent) if parent else None
        if name in self.modules:  # Its package has imported it.
            return self.modules[name]
        spec = modules.find(name, holder.folders) if holder else spec
        may_be_written = self.names_code and WROTE_FILES in self.steps
        if not spec or self.doubt or may_be_written or not (spec.origin or ".py").endswith(".py"):
            raise Unsure
        folders = modules.folders_of(spec)
        module = self.modules[name] = Scope(package=name if folders else parent, folders=folders)
        try:
            if spec.origin:
                self._run_file(spec.origin, name, module)
        except _NotInstalled:
            del self.modules[name]
            raise
        if holder:
            holder.names[name.rpartition(".")[2]] = module
        return module

    def _require_folders(self) -> None:
        """A library may pass over a folder, such as TMPDIR, that the script has not yet made."""
        paths = [self.env.get(name, "") for name in (*self.variables, "TMPDIR")] if WROTE_FILES in self.steps else []
        if any("/" in path and ":" not in path and not os.path.exists(path) for path in paths):
            raise Unsure

    def _import(self, node: ast.Import, scope: Scope) -> None:
        for alias in node.names:
            self._load(alias.name)
            bound = alias.name if alias.asname else alias.name.partition(".")[0]
            self._bind(alias.asname or bound, self.modules.get(bound) or Imported(bound), scope)

    def _import_from(self, node: ast.ImportFrom, scope: Scope) -> None:
        name = importlib.util.resolve_name("." * node.level + (node.module or ""), scope.module.package)
        module = self._load(name, [alias.name for alias in node.names])
        for alias in node.names:
            if alias.name == "*" and module:
                self._import_all(name, module, scope)
            elif alias.name == "*" and name.partition(".")[0] in ("os", "sys"):
                raise Unsure
            elif module:
                value = module.names.get(alias.name) or self._load(f"{name}.{alias.name}")
                self._bind(alias.asname or alias.name, value or OBJECT, scope)
            else:
                self._bind(alias.asname or alias.name, self.attribute(Imported(name), alias.name), scope)

    def _import_all(self, name: str, module: Scope, scope: Scope) -> None:
        public = [key for key in module.names if not key.startswith("_")]
        listed = read(module.names.get("__all__", Known(public)))
        if not isinstance(listed, Known):
            for key in public:
                self._bind(key, module.names[key] if key not in scope.names else OBJECT, scope)
            return
        for key in listed.value:
            self._bind(key, module.names.get(key) or (module.folders and self._load(f"{name}.{key}")) or OBJECT, scope)

    # Names.

    def _bind(self, name: str, value: Value, scope: Scope) -> None:
        scope = scope.module if name in scope.global_names else scope
        if self.doubt > scope.doubt and (before := scope.member(name)) != value:
            value = blurred(value, before or DATA) if before or not isinstance(value, Imported) else value
        scope.names[name] = value

    def _assign(self, target: ast.expr, value: Value | None, scope: Scope) -> None:
        """With no value, delete."""
        if isinstance(target, ast.Name):
            self._bind(target.id, value or OBJECT, scope)
        elif isinstance(target, ast.Tuple | ast.List):
            value = read(value or OBJECT)
            is_spread = isinstance(value, Known) and isinstance(value.value, tuple | list)
            items = list(map(Known, known(value))) if is_spread else list(value) if isinstance(value, Pair) else []
            for index, part in enumerate(target.elts):
                self._assign(part, items[index] if len(items) == len(target.elts) else blurred(value), scope)
        elif isinstance(target, ast.Subscript | ast.Attribute):
            holder = self.evaluate(target.value, scope)
            key = self.evaluate(target.slice, scope) if isinstance(target, ast.Subscript) else DATA
            if holder == ENVIRON:
                self.set_variable(known(key, str), known(value, str) if value else None)
            elif isinstance(holder, Table):
                holder.store(value or DATA, key)
            elif isinstance(holder, Scope | UserFunction) and isinstance(target, ast.Attribute):
                if isinstance(holder, Scope):
                    self._bind(target.attr, value or OBJECT, holder)
            elif blurred(value or DATA) is OBJECT or holder is not DATA:
                raise Unsure
        else:
            raise Unsure

    # Functions and classes.

    def _define(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef, scope: Scope) -> None:
        value = self._class(node, scope) if isinstance(node, ast.ClassDef) else self._function(node, scope)
        for decorator in reversed(node.decorator_list):
            value = self._decorate(decorator, value, scope)
        self._bind(node.name, value, scope)

    def _function(self, node: ast.FunctionDef | ast.AsyncFunctionDef, scope: Scope) -> Value:
        pairs = [
            *zip(reversed([*node.args.posonlyargs, *node.args.args]), reversed(node.args.defaults), strict=False),
            *zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True),
        ]
        defaults = {one.arg: self.evaluate(default, scope) for one, default in pairs if default}
        outer = scope.outer if scope.kind == "class" and scope.outer else scope
        return UserFunction(node, outer, defaults) if isinstance(node, ast.FunctionDef) else OBJECT

    def _class(self, node: ast.ClassDef, scope: Scope) -> Value:
        """A library's base class may register the new one, but that changes no import."""
        bases = [self.evaluate(base, scope) for base in [*node.bases, *(keyword.value for keyword in node.keywords)]]
        made = Scope("class", outer=scope, doubt=self.doubt)
        self._run(node.body, made)
        is_meta = Imported("type") in bases or Imported("abc.ABCMeta") in bases
        hooks = [
            one for one in node.body if getattr(one, "name", "").startswith("__" if is_meta else "__init_subclass__")
        ]
        if any(map(_may_reach_imports, hooks)):  # They run unseen, for each class that follows.
            raise Unsure
        match [base for base in bases if base not in _PLAIN_BASES]:
            case [Scope() as base]:
                made.base = base
            case [_, *_]:
                return OBJECT
        return OBJECT if any(name in made.names for name in _MAGIC) else made

    def _decorate(self, decorator: ast.expr, value: Value, scope: Scope) -> Value:
        """A library's decorator may register what it is given, but that changes no import."""
        found = self.evaluate(decorator.func if isinstance(decorator, ast.Call) else decorator, scope)
        if isinstance(decorator, ast.Call):
            args, keywords = self.arguments(decorator, scope)
            found = found if isinstance(found, Imported) else self.apply(found, args, keywords)
        if not isinstance(found, Imported):
            is_property = isinstance(decorator, ast.Attribute) and decorator.attr in ("setter", "deleter")
            return OBJECT if is_property else self.apply(found, [value], {})
        if isinstance(value, UserFunction) and found.name in ("classmethod", "staticmethod"):
            return dataclasses.replace(value, binds=found.name.removesuffix("method"))
        if found.name == "dataclasses.dataclass" and isinstance(value, Scope):
            is_plain_data = not any(map(value.member, ("__init__", "__post_init__")))
            return Scope("class", {"__init__": Imported("object")}) if is_plain_data else OBJECT
        return value if found.name.endswith(_TRANSPARENT) else OBJECT

    def call(self, function: UserFunction, args: list[Value], keywords: dict[str, Value]) -> Value:
        node, scope = function.node, Scope("call", outer=function.scope, doubt=self.doubt)
        if _is_generator(node):
            raise Unsure
        names = [one.arg for one in [*node.args.posonlyargs, *node.args.args]]
        scope.names.update({one.arg: OBJECT for one in ast.walk(node.args) if isinstance(one, ast.arg)})
        scope.names.update(function.defaults | dict(zip(names, args, strict=False)))
        scope.names.update({name: value for name, value in keywords.items() if name in scope.names})
        try:
            self._run(node.body, scope)
        except _Returned as returned:
            return returned.args[0]
        return blurred(*scope.results) if scope.results else Known(None)

    # Statements.

    def _run(self, body: Sequence[ast.stmt], scope: Scope) -> None:
        for node in body:
            self._budget -= 1
            self.place = f"line {node.lineno} of {getattr(scope.look_up('__file__'), 'value', 'the script')}"
            if self._budget < 0:
                raise Unsure
            with self.uncertain(scope.results):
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
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(parts)) if len(targets) == len(parts):
                for target, found in zip(targets, [self.evaluate(part, scope) for part in parts], strict=True):
                    self._assign(target, found, scope)
            case ast.Assign(targets, value):
                found = self.evaluate(value, scope)
                for target in targets:
                    self._assign(target, found, scope)
            case ast.AnnAssign(target, _, value) if value:
                self._assign(target, self.evaluate(value, scope), scope)
            case ast.AugAssign(ast.Name(name), _, value):
                self._augment(name, self.evaluate(value, scope), scope)
            case ast.Global(names):
                scope.global_names.update(names)
            case ast.Delete(targets):
                for target in targets:
                    self._assign(target, None, scope)
            case ast.Return(value):
                found = self.evaluate(value, scope) if value else Known(None)
                if self.doubt == scope.doubt:
                    raise _Returned(found)
                scope.results.append(found)
            case ast.If():
                self._branch(node, scope)
            case ast.For() | ast.While():
                self._loop(node, scope)
            case ast.With():
                self._with(node, scope)
            case ast.Try():
                self._try(node, scope)
            case ast.Raise() if self.doubt and not self._catching:
                pass
            case ast.Break() | ast.Continue():
                pass
            case ast.Pass() | ast.AnnAssign():
                pass
            case _:
                raise Unsure

    def _augment(self, name: str, value: Value, scope: Scope) -> None:
        if isinstance(before := scope.look_up(name), Table):
            return before.store(read(value))
        if not is_plain(before) or (before is DATA and blurred(value) is OBJECT):
            raise Unsure
        self._bind(name, blurred(value), scope)

    def _branch(self, node: ast.If, scope: Scope) -> None:
        if isinstance(test := read(self.evaluate(node.test, scope)), Known):
            return self._run(node.body if test.value else node.orelse, scope)
        with self.uncertain():
            self._run([*node.body, *node.orelse], scope)

    def _loop(self, node: ast.For | ast.While, scope: Scope) -> None:
        items = read(self.evaluate(node.iter, scope)) if isinstance(node, ast.For) else DATA
        jumps = any(isinstance(part, ast.Break | ast.Continue) for part in ast.walk(node))
        is_short = isinstance(items, Known) and isinstance(items.value, tuple | list | dict) and len(items.value) < 100
        if isinstance(node, ast.For) and is_short and not jumps:
            for item in known(items):
                self._assign(node.target, Known(item), scope)
                self._run(node.body, scope)
            return self._run(node.orelse, scope)
        with self.uncertain():
            before, rounds = None, 0
            # Names only get vaguer, so this ends. The second round sees what the first did to tables and instances.
            while before != scope.names or rounds < 2:
                before, rounds = dict(scope.names), rounds + 1
                if isinstance(node, ast.For):
                    self._assign(node.target, DATA if is_readable(items) else blurred(items), scope)
                else:
                    self.evaluate(node.test, scope)
                self._run([*node.body, *node.orelse], scope)

    def _with(self, node: ast.With, scope: Scope) -> None:
        match node.items:
            case [ast.withitem(ast.Call(f, kinds))] if self.evaluate(f, scope) == Imported("contextlib.suppress"):
                handler = ast.ExceptHandler(ast.Tuple(kinds, ast.Load()), None, [ast.copy_location(ast.Pass(), node)])
                return self._try(ast.Try(node.body, [handler], [], []), scope)
        for item in node.items:
            if self.evaluate(item.context_expr, scope) is not DATA:
                raise Unsure
            if item.optional_vars:
                self._assign(item.optional_vars, DATA, scope)
        self._run(node.body, scope)

    def _try(self, node: ast.Try, scope: Scope) -> None:
        try:
            if all(map(_leaves, node.handlers)) and not self._catching:
                self._run([*node.body, *node.orelse], scope)
            else:
                self._catch(node, scope)
        except (_Returned, _NotInstalled):
            self._run(node.finalbody, scope)
            raise
        self._run(node.finalbody, scope)

    def _catch(self, node: ast.Try, scope: Scope) -> None:
        """Only for the imports at the start of a block is it known whether, and where, they raise."""
        leading = list(itertools.takewhile(_is_import_or_constant, node.body))
        before, self._catching = self._catching, True
        try:
            self._run(leading, scope)
        except _NotInstalled:
            self._catching = before
            for handler in node.handlers:
                caught = {getattr(part, "id", "") for part in ast.walk(handler.type or ast.Name("Exception"))}
                if caught & {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}:
                    return self._run(handler.body, scope)
            raise
        finally:
            self._catching = before
        if rest := node.body[len(leading) :]:
            rest += [statement for handler in node.handlers for statement in handler.body]
        with self.uncertain(rest):
            self._run([*rest, *node.orelse], scope)
