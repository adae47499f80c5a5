"""Small scripts under `monarch torchrun`, on this machine."""

import textwrap

# The start of each script. It imports nothing of this project, and no torch.
_HEAD = """
import json, os, signal, subprocess, sys, threading, time
from pathlib import Path
rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])

def wait_for(*names):
    while not all(map(os.path.exists, names)):
        time.sleep(0.02)

def meet():
    Path(f"met-{attempt}-{rank}").touch()
    wait_for(*(f"met-{attempt}-{other}" for other in range(int(os.environ["WORLD_SIZE"]))))
"""

GLOO = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
"""


def script(shell, *parts):
    shell.write("train.py", _HEAD + "".join(map(textwrap.dedent, parts)))
    return "train.py"


def command(flags, *words):
    return ["monarch", "torchrun", *flags.split(), *words]


def run(shell, flags, *parts, **options):
    return shell.run(*command(flags, script(shell, *parts)), **{"OMP_NUM_THREADS": "1", **options})


def start(shell, flags, *parts, **env):
    return shell.start(*command(flags, script(shell, *parts)), OMP_NUM_THREADS="1", **env)


def messages(output):
    """Return what the launcher has said. Each message includes any output of ranks up to the next."""
    return f"\n{output}".split("\nmonarch: ")[1:]
