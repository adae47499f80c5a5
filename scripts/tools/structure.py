"""Measures what makes the source hard to read and `lint-imports` cannot see, and fails if a figure passes its limit.

`--list WORD` prints what the figures with that word in their title have counted.
"""

from __future__ import annotations

import argparse
import ast
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

PACKAGE = "monarch_hpc"
IMMUTABLE_CALLS = re.compile(r"frozenset|tuple|TypeVar|ParamSpec|object|compile|Struct|getLogger|[a-z_]*")
CONTAINERS = {"list", "dict", "set", "deque", "defaultdict", "count", "bytearray"}
PER_THREAD = {"local", "ContextVar"}


@dataclass(frozen=True)
class Module:
    name: str
    path: Path
    lines: int
    tree: ast.Module

    def nodes(self, kind: type) -> list:  # type: ignore[type-arg]
        return [node for node in ast.walk(self.tree) if isinstance(node, kind)]

    def place(self, node: ast.stmt | ast.expr) -> str:
        return f"{self.path}:{node.lineno}: {ast.unparse(node).splitlines()[0][:80]}"


def load(root: Path) -> list[Module]:
    modules = []
    for path in sorted((root / PACKAGE).rglob("*.py")):
        text, path = path.read_text(), path.relative_to(root)
        name = ".".join(path.with_suffix("").parts).removesuffix(".__init__")
        modules.append(Module(name, path, text.count("\n"), ast.parse(text)))
    return modules


def largest_file(modules: list[Module]) -> list[str]:
    largest = max(modules, key=lambda module: module.lines)
    return [str(largest.path)] * largest.lines


def fullest_folder(modules: list[Module]) -> list[str]:
    paths = [module.path for module in modules if not module.path.name.startswith("__")]
    ((fullest, _),) = Counter(path.parent for path in paths).most_common(1)
    return [str(path) for path in paths if path.parent == fullest]


def imports_of(module: Module, known: set[str]) -> set[str]:
    """Return what a module imports anywhere, with the modules that it names in full in a string.

    The tables of hooks, lazy names and Monarch's paths are meant to lead upward, and do not count.
    """
    names = [alias.name for node in module.nodes(ast.Import) for alias in node.names]
    for node in module.nodes(ast.ImportFrom):
        for alias in node.names:
            names.append(full if (full := f"{node.module}.{alias.name}") in known else node.module)
    return known.intersection(names + [node.value for node in module.nodes(ast.Constant) if "." in str(node.value)])


def largest_cycle(modules: list[Module]) -> list[str]:
    known = {module.name for module in modules}
    graph = {module.name: imports_of(module, known) for module in modules}
    reach = {}
    for start in graph:
        seen, ahead = {start}, [start]
        while ahead:
            ahead += (new := graph[ahead.pop()] - seen)
            seen |= new
        reach[start] = seen
    return max((sorted(other for other in reach[one] if one in reach[other]) for one in graph), key=len)


def repeated_classes(modules: list[Module]) -> list[str]:
    places = defaultdict(list)
    for module in modules:
        for node in module.nodes(ast.ClassDef):
            places[node.name.lstrip("_")].append(str(module.path))
    return [f"{name}: {' '.join(paths)}" for name, paths in places.items() if len(set(paths)) > 1]


def acts_at_import(modules: list[Module]) -> Iterator[str]:
    """Yield the statements at the top of a file that do more than define a name."""
    for module in modules:
        for node in module.tree.body if module.path.name not in ("__main__.py", "sitecustomize.py") else ():
            is_call = isinstance(node, ast.Expr) and not isinstance(node.value, ast.Constant)
            is_patch = isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Attribute | ast.Subscript)
            is_branch = isinstance(node, ast.If) and not re.search("TYPE_CHECKING|__main__", ast.unparse(node.test))
            if is_call or is_patch or is_branch or isinstance(node, ast.For | ast.With):
                yield module.place(node)


def global_statements(modules: list[Module]) -> list[str]:
    return [module.place(node) for module in modules for node in module.nodes(ast.Global)]


def _is_state(name: str, value: ast.expr | None) -> bool:
    if name == "__all__" or (
        name.isupper() and not re.fullmatch(r"\[\]|\{\}|[\w.]+\(\)", ast.unparse(value or ast.Pass()))
    ):
        return False  # A table or a constant.
    if isinstance(value, ast.Call):
        called = ast.unparse(value.func).rpartition(".")[2]
        return called in CONTAINERS or not (called in PER_THREAD or IMMUTABLE_CALLS.fullmatch(called))
    return isinstance(value, ast.List | ast.Dict | ast.Set)


def mutable_globals(modules: list[Module]) -> Iterator[str]:
    """Yield the objects at the top of a file that hold state, and the classes whose attributes do."""
    for module in modules:
        per_thread = {
            node.name for node in module.nodes(ast.ClassDef) if "threading.local" in map(ast.unparse, node.bases)
        }
        assigned = {ast.unparse(node.value) for node in module.nodes(ast.Attribute) if isinstance(node.ctx, ast.Store)}
        for node in module.tree.body:
            if isinstance(node, ast.ClassDef) and node.name in assigned:
                yield module.place(node)
            elif isinstance(node, ast.Assign | ast.AnnAssign):
                name = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
                is_per_thread = isinstance(node.value, ast.Call) and ast.unparse(node.value.func) in per_thread
                if not is_per_thread and _is_state(name, node.value):
                    yield module.place(node)


def _private_uses(modules: list[Module]) -> Iterator[tuple[Module, ast.expr | ast.stmt, list[Module]]]:
    """Yield each use of a `_name` that its file does not define, with the files that do."""
    definers = defaultdict(list)
    for module in modules:
        names = {node.name for node in module.nodes(ast.FunctionDef) + module.nodes(ast.ClassDef)}
        names |= {node.id for node in module.nodes(ast.Name) if isinstance(node.ctx, ast.Store)}
        for node in module.nodes(ast.Attribute):
            names |= {node.attr} if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self" else set()
        for name in names:
            if name.startswith("_") and not name.endswith("__"):
                definers[name].append(module)
    for module in modules:
        uses = [(node, node.attr) for node in module.nodes(ast.Attribute) if ast.unparse(node.value) != "self"]
        for node in module.nodes(ast.ImportFrom):
            uses += [(node, alias.name) for alias in node.names if node.module.startswith(PACKAGE)]
        for node, name in uses:
            is_foreign = name == "_replace" or ast.unparse(node).startswith(("torch.", "os.", "sys.", "super()."))
            if name in definers and module not in definers[name] and not is_foreign:
                yield module, node, definers[name]


def private_uses(modules: list[Module]) -> list[str]:
    return [module.place(node) for module, node, _ in _private_uses(modules)]


def private_uses_across_packages(modules: list[Module]) -> list[str]:
    return [
        module.place(node)
        for module, node, definers in _private_uses(modules)
        if module.path.parts[1] not in {definer.path.parts[1] for definer in definers}
    ]


def _files_with(modules: list[Module], pattern: str, kinds: tuple[type, ...]) -> list[str]:
    found = [(module, node) for module in modules for kind in kinds for node in module.nodes(kind)]
    matches = {module.name: module.place(node) for module, node in found if re.search(pattern, ast.unparse(node))}
    return list(matches.values())


def matches_on_names(modules: list[Module]) -> list[str]:
    """Return the files that test the name of a frame's file, function or module, or of one of our modules."""
    subject = r"""co_filename|co_name\b|\.filename|f_globals(\.get\(|\[)'__name__'|'monarch_hpc[./]"""
    compared = _files_with(modules, subject, (ast.Compare,))
    called = _files_with(
        modules,
        rf"^.*({subject}).*\.(starts|ends)with\(|(\.(starts|ends)with|modules\.get)\(.*({subject})",
        (ast.Call,),
    )
    return list({line.partition(":")[0]: line for line in compared + called}.values())


def private_torch(modules: list[Module]) -> list[str]:
    """The runtime gets torch's modules from import hooks, under their last names."""
    pattern = r"^(?!torch\.ops\.)(from |import )?(torch|cuda|rendezvous)(\.\w+)*(\.| import (.*, )?)_[a-zA-Z]"
    return _files_with(modules, pattern, (ast.Attribute, ast.Import, ast.ImportFrom))


LIMITS: list[tuple[str, Callable[[list[Module]], Iterator[str] | list[str]], int]] = [
    ("Lines in the largest file", largest_file, 520),
    ("Modules in the fullest folder", fullest_folder, 14),
    ("Modules in the largest import cycle, lazy imports included", largest_cycle, 2),
    ("Class names that two files define", repeated_classes, 5),
    ("Statements that act at import", acts_at_import, 12),
    ("`global` statements", global_statements, 2),
    ("Mutable objects at the top of a file", mutable_globals, 37),
    ("Uses of another file's private name", private_uses, 110),
    ("Uses of another package's private name", private_uses_across_packages, 15),
    ("Files that match on names", matches_on_names, 1),
    # `torch_internals.py` refuses an old torch. Actors work with any, so three files keep one or two names each.
    ("Files that use torch's private names", private_torch, 4),
]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", nargs="?", type=Path, default=Path(__file__).parents[2], help="a checkout")
    parser.add_argument("--list", metavar="WORD", help="print what these figures have counted")
    arguments = parser.parse_args()
    modules, over = load(arguments.root), 0
    print(f"{sum(module.lines for module in modules):6} Lines of source")
    for title, measure, limit in LIMITS:
        if arguments.list and arguments.list.lower() not in title.lower():
            continue
        found = list(measure(modules))
        over += len(found) > limit
        print(f"{len(found):6} {title}: {'OVER its limit of' if len(found) > limit else 'at most'} {limit}")
        for line in dict.fromkeys(found) if arguments.list else ():
            print(f"         {line}")
    return 1 if over else 0


if __name__ == "__main__":
    sys.exit(main())
