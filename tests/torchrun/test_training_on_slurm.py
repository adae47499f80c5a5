"""A plain DDP script outlives what a cluster does to it, and reaches the loss that it reaches under torchrun."""

import pytest
from shell import eventually
from torchrun_training import TWO_BY_TWO, assert_trained, lay_out, outlive_rank_and_node

pytestmark = pytest.mark.slurm

BATCH = ["monarch", "torchrun", "-s", "slurm", "--batch", "--wait", *TWO_BY_TWO, "--requeue"]


def test_it_outlives_a_rank_and_a_node(lab):
    outlive_rank_and_node(lab, lab.up(3), "ddp.py")


def test_it_saves_and_goes_on_after_a_preemption(lab):
    user = lab.up(2)
    lab("run", "scontrol", "update", "PartitionName=batch", "GraceTime=60")
    lay_out(user, "ddp.py", {6: "wait"})
    run = user.start(*BATCH, "ddp.py")
    run.expect("wait at step 6")
    lab.shell("user2").run("sbatch", "-p", "urgent", "--exclusive", "--wrap", "true")
    assert_trained(run.finish(), "ddp.py", 0, 7)


def test_it_saves_and_goes_on_after_its_time_limit(lab):
    user = lab.up(2)
    lay_out(user, "ddp.py", {6: "wait"})
    run = user.start(*BATCH, "-cfg", "time=1h,notice=10m", "ddp.py")
    run.expect("wait at step 6")
    lab("run", "scontrol", "update", "job", 1, "TimeLimit=10")
    run.expect("goes back into the queue")
    eventually(lambda: lab.field("1", "RestartCnt") == "1")
    lab("run", "scontrol", "update", "job", 1, "TimeLimit=60")
    assert_trained(run.finish(), "ddp.py", 0, 7)
