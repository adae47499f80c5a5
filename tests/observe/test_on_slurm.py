"""Looking into a stuck job from the login node."""

import re

import pytest
from shell import eventually

pytestmark = pytest.mark.slurm

STUCK = """
    import torch, torch.distributed as dist
    from monarch_hpc.actor import current_rank
    from monarch_hpc.spmd import setup_torch_elastic_env

    class Trainer(Actor):
        @endpoint
        def join(self):
            dist.init_process_group("gloo")

        @endpoint
        def step(self):
            if current_rank().rank == 5:
                time.sleep(600)
            dist.all_reduce(torch.ones(1))

    procs = job.connect().m.spawn_procs({"gpus": 4})
    setup_torch_elastic_env(procs)
    trainers = procs.spawn("trainer", Trainer)
    trainers.join.call().get()
    trainers.step.call().get()
"""


def test_stacks_show_the_rank_that_an_all_reduce_waits_for_also_after_the_time_limit(lab):
    user = lab.up(2)
    script = user.script(STUCK)
    run = user.start("monarch", "run", "-s", "slurm", "--batch", "--wait", "--mesh", "m:2", script)
    run.expect("slurm:///1")
    user.monarch("info", "--wait")
    line = (user.folder / script).read_text().splitlines().index("            time.sleep(600)") + 1

    def is_stuck():
        groups = [(one["ranks"], *one["frames"][-1:]) for one in user.json("stacks", "--json")["groups"]]
        found = [(ranks, frame["function"]) for ranks, *last in groups for frame in last]
        return len(groups) == 2 and found == [([5], "step"), ([0, 1, 2, 3, 4, 6, 7], "all_reduce")]

    eventually(is_stuck, 200)
    odd = rf'procs rank 5 \(1 of 8\) on node2, in trainer:\n  File ".*/{script}", line {line}, in step\n    time.sleep'
    text = user.monarch("stacks")
    assert re.match(odd, text)
    assert "controller on node1:" in text
    assert [row["running"] for row in user.json("top", "--json")["rows"]] == ["step"] * 8 + [""]
    lab("run", "scontrol", "update", "JobId=1", "TimeLimit=00:00:01")
    run.finish(1)
    assert "time limit" in user.json("list", "--all", "--json")[0]["reason"]
    assert is_stuck()
    assert re.match(odd, user.monarch("stacks", 1))
