"""A new version of torch should need changes in one file."""

import ast
import re
from pathlib import Path

import monarch_hpc

PACKAGE = Path(monarch_hpc.__file__).parent


def private_uses(file):
    nodes = list(ast.walk(ast.parse(file.read_text())))
    names = [ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute | ast.Import)]
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [f"{node.module}.{alias.name}" for node in imports for alias in node.names]
    return [name for name in names if re.match(r"(import )?(torch|_aten)(\.\w+)*\._(?!_)", name)]


def test_the_private_parts_of_torch_are_used_in_one_file():
    files = [*PACKAGE.glob("*.py"), *PACKAGE.glob("tensor/**/*.py"), *PACKAGE.glob("simulator/**/*.py")]
    assert [file.name for file in files if private_uses(file)] == ["torch_internals.py"]
