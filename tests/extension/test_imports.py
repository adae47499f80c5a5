"""Commands and the rendezvous gate must start quickly."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.quick


def loaded_by(module):
    code = f"import sys, monarch_hpc.{module}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


@pytest.mark.parametrize("module", ["system", "network", "inspection"])
def test_a_module_for_commands_loads_no_actor_code(module):
    modules = loaded_by(f"extension.{module}")
    assert "monarch_hpc.runtime.base" in modules
    assert not modules & {"cloudpickle", "monarch_hpc.actor", "monarch_hpc.runtime.calls"}


@pytest.mark.parametrize("module", ["extension", "cli", "rendezvous.gate"])
def test_a_module_that_loads_early_loads_none_of_the_runtime(module):
    assert "monarch_hpc.runtime" not in loaded_by(module)
