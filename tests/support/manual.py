"""Runs the `python` blocks of a page as one script, in which `await` works as in a notebook: manual.py PAGE"""

import ast
import asyncio
import re
import sys
from pathlib import Path

ON_SLURM = ("slurm.md", "notebooks.md")

# What a page leaves to the reader's own program.
GIVEN = {
    "slurm.md": """
from monarch_hpc import job
from monarch_hpc.actor import Actor, SupervisionError, endpoint
class Trainer(Actor):
    @endpoint
    def step(self): ...
trainers = job.connect().trainers.spawn_procs().spawn("trainers", Trainer)
""",
    "notebooks.md": """
from monarch_hpc import job
from monarch_hpc.actor import Actor
class Trainer(Actor): ...
hosts = job.connect("lab").trainers
""",
    "tensors.md": """
import monarch_hpc, torch
with monarch_hpc.python_local_mesh(gpus=2).flatten("dp").activate():
    grad = torch.ones(3)
""",
    "simulator.md": """
import monarch_hpc as monarch
def train_step():
    with sim.mesh.activate():
        torch.ones(8, 8).reduce("gpu")
""",
}


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))


if __name__ == "__main__":
    page = Path(sys.argv[1])
    code = compile(GIVEN.get(page.name, "") + code_of(page), page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if coroutine := eval(code, {"__name__": "__main__", "__file__": page.name}):
        asyncio.run(coroutine)
    print("the page has run")
