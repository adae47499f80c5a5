"""Modules only list their changes to torch, and the first engine installs them."""

import importlib
import pkgutil
import subprocess
import sys

import monarch_hpc.tensor
from monarch_hpc.tensor import wiring


def test_each_module_with_changes_is_wired():
    found = pkgutil.walk_packages(monarch_hpc.tensor.__path__, "monarch_hpc.tensor.")
    modules = [importlib.import_module(one.name) for one in found]
    unwired = [module.__name__ for module in modules if hasattr(module, "CHANGES") and module not in wiring.MODULES]
    assert [name for name in unwired if wiring.CUDA.type == "meta" or ".without_gpu." not in name] == []


BEFORE_AN_ENGINE = """
import torch
import monarch_hpc as monarch
from monarch_hpc._testing import mock_mesh

assert "__torch_dispatch__" not in vars(monarch.Tensor)
main, side, weight = monarch.get_active_stream(), monarch.Stream("side"), torch.ones(2, requires_grad=True)
assert next(monarch.grad_generator(weight.sum(), [weight])).tolist() == [1, 1]
with side.activate():
    mesh = mock_mesh(1, 2)
with mesh.activate():
    assert torch.ones(2).stream is main is monarch.get_active_stream()
"""


def test_streams_that_are_used_before_the_first_engine_return_to_the_main_one():
    subprocess.run([sys.executable, "-c", BEFORE_AN_ENGINE], check=True)
