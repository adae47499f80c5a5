"""Training scripts that know nothing of this project, and what an undisturbed run of each arrives at."""

import functools
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from shell import eventually

SCRIPTS = Path(__file__).with_name("torchrun_scripts")
TWO_BY_TWO = ["--nnodes", "2", "--nproc-per-node", "2"]


def _loss(output):
    (text,) = re.findall(r"final loss (\S+)", output)
    return float(text)


@functools.cache
def undisturbed_loss(script):
    """Return what four ranks reach under real torchrun."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "4", SCRIPTS / script]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return _loss(done.stdout)


def lay_out(user, script, faults=()):
    """Give the user the script, with no checkpoint. Each fault is a step and what happens before it."""
    shutil.rmtree(user.folder / "checkpoints", ignore_errors=True)
    (user.folder / "checkpoint.pt").unlink(missing_ok=True)
    for name in (script, "mishaps.py"):
        shutil.copy(SCRIPTS / name, user.folder)
    user.write(".monarchignore", "faults\n")
    for step, fault in dict(faults).items():
        user.write(f"faults/{step}", fault).parent.chmod(0o777)


def assert_trained(output, script, *beginnings):
    """The attempts have begun at these steps."""
    assert re.findall(r"attempt (\d+) begins at step (\d+)", output) == [
        (str(attempt), str(step)) for attempt, step in enumerate(beginnings)
    ], output
    assert _loss(output) == pytest.approx(undisturbed_loss(script), rel=1e-5)


def outlive_rank_and_node(lab, user, script):
    """On three new nodes, of which one is a spare, lose a rank and then a node."""
    lay_out(user, script, {6: "kill", 14: "wait"})
    run = user.start("monarch", "torchrun", "-s", "slurm", *TWO_BY_TWO, "--spares", 1, "--max-restarts", 1, script)
    run.expect("wait at step 14 on node2")
    lab("fail", "node2")
    assert_trained(run.finish(), script, 0, 4, 12)
    assert "rank 3 on node2 was killed by SIGKILL" in run.output
    assert "node3 takes the place of node2" in run.output


def in_sbatch(user, line):
    """Run one line in a batch script on two nodes, and return its output."""
    user.write("job.sbatch", f"#!/bin/bash\n#SBATCH --nodes=2 --ntasks-per-node=1 --exclusive\n{line}\n")
    done = user.run("sbatch", "--wait", "--output=job.out", "job.sbatch", status=None)
    output = eventually((user.folder / "job.out").read_text)
    assert done.returncode == 0, output
    return output
