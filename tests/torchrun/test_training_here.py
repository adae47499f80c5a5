"""Scripts for torchrun resume from their own checkpoints, and reach the loss that they reach under it."""

import re

from torchrun_training import assert_trained, lay_out


def test_ddp_resumes_after_a_killed_and_a_frozen_rank(user):
    lay_out(user, "ddp.py", {6: "kill", 10: "freeze"})
    done = user.run("monarch", "torchrun", "--nproc-per-node", 4, "--max-restarts", 2, "ddp.py")
    assert_trained(done.stdout, "ddp.py", 0, 4, 8)
    assert re.findall(r"monarch: rank (\d) on \S+ was \w+ by (\w+)", done.stderr) == [
        ("3", "SIGKILL"),
        ("3", "SIGSTOP"),
    ]


def test_ddp_resumes_after_a_rank_is_stuck_outside_a_collective(user):
    lay_out(user, "ddp.py", {14: "stuck"})
    limits = ["--max-restarts", 1, "--hang-timeout", 8, "--shutdown-timeout", 1]
    done = user.run("monarch", "torchrun", "--nproc-per-node", 4, *limits, "ddp.py")
    assert "waiting for rank 3" in done.stderr
    assert "in before_step" in done.stderr
    assert_trained(done.stdout, "ddp.py", 0, 12)


def test_fsdp_resumes_from_a_distributed_checkpoint(user):
    lay_out(user, "fsdp.py", {6: "kill"})
    done = user.run("monarch", "torchrun", "--nproc-per-node", 4, "--max-restarts", 1, "fsdp.py")
    assert_trained(done.stdout, "fsdp.py", 0, 4)
