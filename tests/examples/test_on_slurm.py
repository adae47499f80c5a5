"""The examples, unchanged, on a real cluster."""

import contextlib
import re
import time

import psutil
import pytest
from shell import EXAMPLES, eventually
from training import assert_trained

from monarch_hpc.launch.store.status import LONGEST_PAUSE

pytestmark = pytest.mark.slurm
MESH = "trainers:2:cpu=2"


def test_the_example_trains_in_three_ways_to_the_weights_of_one_process(lab):
    user = lab.up(2)

    def train(*how, to):
        output = user.monarch("run", *how, EXAMPLES / "train_ddp.py", "--steps", 20, "--save", to)
        assert "2 hosts x 2 procs" in output
        first, *_, last = map(float, re.findall(r"loss ([0-9.]+)", output))
        assert last < first
        return user.folder / to

    weights = [train("-s", "slurm", "--mesh", "trainers:2", to="run.pt")]
    lab.assert_clean()

    handle = user.monarch("create", "--scheduler", "slurm", "-arg", f"meshes={MESH}")
    weights.append(train("--server", handle, to="create.pt"))

    user.write("job.sbatch", user.monarch("create", "-s", "slurm", "-arg", f"meshes={MESH}", "--dryrun"))
    job_id = user.run("sbatch", "--parsable", "job.sbatch").stdout.strip()
    weights.append(train("--server", job_id, to="sbatch.pt"))

    assert_trained(20, *weights)
    user.monarch("kill", handle)
    user.monarch("kill", job_id)
    assert (lab.jobs(), lab.leftovers()) == ([], {})


def resume(user, *how, steps):
    script = [EXAMPLES / "resume.py", "--steps", steps, "--save-every", 10, "--procs", 1, "--save", "final.pt"]
    return user.start("monarch", "run", "-s", "slurm", *how, *script)


@pytest.mark.parametrize(
    ("blow", "node", "how"),
    [("fail", "node1", []), ("cut", "node2", ["--batch", "--wait"])],
    ids=["batch-host-fails", "silent-in-batch"],
)
def test_training_moves_to_a_spare_when_a_node_dies(lab, blow, node, how):
    user = lab.up(4)
    run = resume(user, *how, "--mesh", "trainers:3:cpu=1", "--spares", 1, steps=60)
    run.expect("step    10")
    assert lab.field("1", "BatchHost") == "node1"
    lab(blow, node)
    run.expect("recovering")
    if blow == "cut":
        lab("fail", node)
    output = run.finish()
    assert re.findall(r"recovering from a failure on (\S+)", output) == [node]
    assert len(re.findall(r"starting at step [1-9]\d* \(restart 0\)", output)) == 1
    assert lab("run", "squeue", "-h", "-t", "all", "-o", "%i") == "1"  # No second job was needed.
    assert lab.field("1", "State") != "RUNNING"
    assert_trained(60, user.folder / "final.pt")


def assert_resumed(run, user, reason, steps):
    output = run.finish()
    saved = re.search(rf"{reason} with \d+ s left: saved step (\d+)", output)
    assert saved and 0 < int(saved[1]) < steps, output
    assert f"starting at step {saved[1]} (restart 1)" in output
    assert "Traceback" not in output
    assert_trained(steps, user.folder / "final.pt")


@contextlib.contextmanager
def paused_midway(run, user):
    """Hold the batch job's controller, so that it cannot finish before the end comes, however fast this machine is."""
    run.expect("step    10")
    [controller] = [
        process
        for process in psutil.process_iter(["cmdline", "cwd"])
        if process.info["cwd"] == str(user.folder) and "".join(process.info["cmdline"][1:2]).endswith("resume.py")
    ]
    controller.suspend()
    yield
    controller.resume()


def test_a_preempted_batch_job_saves_and_finishes_after_its_requeue(lab):
    user = lab.up(2)
    run = resume(user, "--batch", "--wait", "--mesh", MESH, steps=100)
    with paused_midway(run, user):
        lab("run", "scontrol", "update", "PartitionName=batch", "GraceTime=60")
        lab.shell("user2").run("sbatch", "-p", "urgent", "-N2", "-c64", "--exclusive", "--wrap", "true")
        eventually(lambda: lab.field("1", "PreemptTime")[:1].isdigit())
    assert_resumed(run, user, "preempted", 100)


def test_a_batch_job_near_its_time_limit_saves_and_finishes_after_its_requeue(lab):
    user = lab.up(2)
    run = resume(user, "--batch", "--wait", "--mesh", MESH, "-cfg", "time=1h,notice=10m", steps=100)
    with paused_midway(run, user):
        lab("run", "scontrol", "update", "JobId=1", "TimeLimit=10")
        time.sleep(LONGEST_PAUSE)  # Its next look at the limit is now due.
    run.expect("saved step")
    eventually(lambda: lab.field("1", "RestartCnt") == "1")
    lab("run", "scontrol", "update", "JobId=1", "TimeLimit=60")
    assert_resumed(run, user, "time_limit", 100)
