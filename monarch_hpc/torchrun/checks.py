"""Finding a missing script or a syntax error now, and not after the wait in the queue."""

from __future__ import annotations

import ast
import importlib.util
import os
import shutil
import sys
import tokenize
import warnings
import zipfile

from monarch_hpc.components import options
from monarch_hpc.components.jobspec import JobSpec
from monarch_hpc.errors import UsageError
from monarch_hpc.extension import modules
from monarch_hpc.launch.run import check_script
from monarch_hpc.torchrun.options import RankProgram


def _check_with_imports(file: str, package: str, path: list[str], seen: set[str]) -> None:
    """Check a file, and the user's own modules that it always imports."""
    seen.add(file)
    with tokenize.open(check_script(file)) as source:
        body = ast.parse(source.read()).body
    libraries, names = modules.library_folders(()), []
    for node in body:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level <= len(package and package.split(".")):
            holder = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{holder}.{alias.name}" for alias in node.names]
    for name in names:
        for count, found in enumerate(modules.files_of(name, path), 1):
            if found and found.startswith(libraries):
                break
            if found and found.endswith(".py") and found not in seen:
                depth = count if found.endswith("/__init__.py") else count - 1
                _check_with_imports(found, ".".join(name.split(".")[:depth]), path, seen)


def check_program(program: RankProgram, spec: JobSpec) -> str:
    """Return a path in the user's project: the program's own file, if that is there."""
    name, here = program.script, os.path.join(os.getcwd(), os.path.basename(program.script))
    # Then the nodes may have other programs and modules.
    is_foreign = "PYTHON_EXEC" in os.environ or any(
        map(options.resolve(spec.options).get, ("python", "setup", "wrapper"))
    )
    if not program.is_python:
        if not shutil.which(name) and not is_foreign:
            hint = f"Write ./{name}, and make it executable." if os.path.isfile(name) else "Check its path."
            raise UsageError(f"Cannot run the program {name}. {hint}")
        return here
    file, package, folder = name, "", os.path.dirname(os.path.realpath(name))
    if program.is_module:
        folder, package = os.getcwd(), name.rpartition(".")[0]
        *_, found = modules.files_of(name, [folder, *sys.path[1:]])
        if found is not None and (not found or found.endswith("/__init__.py")):
            package, (*_, found) = name, modules.files_of(f"{name}.__main__", [folder, *sys.path[1:]])
        if found is None and not is_foreign:
            hint = "Drop -m, or drop the .py." if name.endswith(".py") else "Run this in its project, or install it."
            raise UsageError(f"There is no module {name} to run. {hint}")
        if not found or not found.endswith(".py"):
            return here
        file = found
    elif name.endswith(".sh") and os.path.isfile(name):
        raise UsageError(f"{name} is a shell script. Add --no-python, and write ./{os.path.basename(name)}.")
    elif os.path.isfile(f"{name}/__main__.py"):
        file, folder = f"{name}/__main__.py", os.path.abspath(name)
    elif os.path.isfile(name) and (name.endswith(".pyc") or zipfile.is_zipfile(name)):
        return here
    if "PYTHON_EXEC" not in os.environ or not os.path.isfile(file):  # Another Python may know a newer syntax.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The ranks show them.
            _check_with_imports(file, package, [folder, *sys.path[1:]], set())
    return here if program.is_module and not file.startswith(f"{folder}/") else file
