"""Scripts for torchrun resume from their own checkpoints, and reach the loss that they reach under it."""

from torchrun_training import assert_trained, lay_out


def test_ddp_resumes_after_a_killed_a_frozen_and_a_stuck_rank(user):
    lay_out(user, "ddp.py", {6: "kill", 10: "freeze"})
    done = user.run("monarch", "torchrun", "--nproc-per-node", 4, "--max-restarts", 2, "ddp.py")
    assert_trained(done.stdout, "ddp.py", 0, 4, 8)
    assert "monarch: rank 3 on" in done.stderr
    assert "SIGSTOP" in done.stderr

    lay_out(user, "ddp.py", {14: "stuck"})
    done = user.run("monarch", "torchrun", "--nproc-per-node", 4, "--max-restarts", 1, "--hang-timeout", 10, "ddp.py")
    assert "waiting for rank 3" in done.stderr
    assert "in before_step" in done.stderr
    # The stuck rank wakes at SIGTERM. If its peers are still there, they all save one more step.
    assert_trained(done.stdout, "ddp.py", 0, 15 if "step 15" in done.stdout else 12)


def test_fsdp_resumes_from_a_distributed_checkpoint(user):
    lay_out(user, "fsdp.py", {6: "kill"})
    done = user.run("monarch", "torchrun", "--nproc-per-node", 4, "--max-restarts", 1, "fsdp.py")
    assert_trained(done.stdout, "fsdp.py", 0, 4)
