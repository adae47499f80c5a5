"""Monarch's other import paths behave as modules with files do."""

import ast
import importlib
import sys

import pytest
from shell import REPO

from monarch_hpc.compat.paths import PATHS

FILELESS = [path for path in PATHS if path != "config"]


@pytest.mark.parametrize("path", FILELESS)
def test_each_entry_loads_and_gives_its_names_to_a_star(path):
    starred = {}
    exec(f"from monarch_hpc.{path} import *", starred)
    del starred["__builtins__"]
    expected = {}
    for source, names in (target.split(":") for target in PATHS[path]):
        module = importlib.import_module(source)
        expected |= {name: getattr(module, name) for name in (module.__all__ if names == "*" else names.split(","))}
    assert starred == {name: value for name, value in expected.items() if name != "_context"}
    assert sys.modules[f"monarch_hpc.{path}"].__spec__.origin is None, "a file hides this entry"


@pytest.mark.quick
@pytest.mark.parametrize("path", ["missing", "tools.missing", "tools.commands.create", "missing.tools"])
def test_other_paths_are_not_found(path):
    with pytest.raises(ModuleNotFoundError, match=r"No module named 'monarch_hpc\."):
        importlib.import_module(f"monarch_hpc.{path}")


@pytest.mark.quick
def test_the_paths_work_in_procs_and_by_pickle_and_load_no_torch(sh):
    script = sh.script("""
        import cloudpickle
        import monarch_hpc.tools.network
        from monarch_hpc import actor_mesh
        from monarch_hpc.tools.config import workspace

        def in_a_proc():
            from monarch_hpc.proc_mesh import current_rank
            loaded = cloudpickle.loads(pickled)
            return current_rank().rank, monarch_hpc.tools.network.AddrType.__name__, loaded is workspace, workspace

        pickled = cloudpickle.dumps(workspace)
        assert ask(actor_mesh.this_host(), in_a_proc) == [(0, "AddrType", True, workspace)]
        print("torch" in sys.modules)
    """)
    assert sh.run(sys.executable, script).stdout == "False\n"


def test_python_local_mesh_stays_callable_once_its_module_is_imported(sh):
    script = sh.script("""
        import monarch_hpc
        from monarch_hpc import python_local_mesh as function
        from monarch_hpc.python_local_mesh import python_local_mesh

        assert python_local_mesh is function is not monarch_hpc.python_local_mesh
        print(len(monarch_hpc.python_local_mesh(gpus=2)))
    """)
    assert sh.run(sys.executable, script).stdout == "2\n"


@pytest.mark.quick
def test_our_own_code_uses_none_of_the_paths():
    """`lint-imports` cannot see these imports, since their modules have no files."""
    paths, uses = {"monarch", *(f"monarch_hpc.{path}" for path in FILELESS)}, []
    for file in (REPO / "monarch_hpc").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                uses += [(file, alias.name) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                uses += [(file, node.module), *((file, f"{node.module}.{alias.name}") for alias in node.names)]
    assert [(file, name) for file, name in uses if name in paths or name.startswith("monarch.")] == []
