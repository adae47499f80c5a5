"""Torch's state on CUDA: generators, flags, float16 and attention. Each program also runs in an actor, on plain torch.

The script that runs them on the mesh sees the GPU once, and once it does not.
"""

import os
import sys
from pathlib import Path

import pytest
import torch

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.mark.parametrize("sees_gpu", [True, False])
@pytest.mark.parametrize("program", ["seeds", "flags", "float16", "attention"])
def test_the_mesh_gives_what_local_cuda_does(sh, program, sees_gpu):
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    script = Path(__file__).with_name("cuda_programs.py")
    output = sh.run(sys.executable, script, program, "cuda", gpus, CUDA_VISIBLE_DEVICES=gpus * sees_gpu).stdout
    assert output == f"same, and the script sees a GPU: {sees_gpu}\n"
