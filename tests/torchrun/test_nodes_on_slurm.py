"""A run whose nodes die."""

import pytest
from shell import eventually
from torchrun_lab import RANK, Run

pytestmark = pytest.mark.slurm


def start(user, *flags, endless=1):
    """Start a run from the login node, which outlives every node."""
    user.write("rank.py", RANK)
    return user.start("monarch", "torchrun", "-s", "slurm", *flags, "rank.py", "login", endless)


def hosts(user, attempt, count):
    def started():
        rows = "".join(path.read_text() for path in user.folder.glob("login.notes")).splitlines()
        found = sorted(row.split()[1:4:2] for row in rows if row.startswith(f"{attempt} "))
        return len(found) == count and [host for _, host in found]

    return eventually(started)


def test_a_spare_takes_a_dead_nodes_ranks_and_then_the_run_shrinks(lab):
    user = lab.up(5)
    run = start(user, "--nnodes", "2:3", "--spares", 2, endless=9)
    assert hosts(user, 0, 3) == ["node1", "node2", "node3"]
    lab("cut", "node1")
    lab("fail", "node4")  # This spare still seems well when node1 is given up.
    assert hosts(user, 1, 3) == ["node5", "node2", "node3"]
    lab("fail", "node2")
    assert hosts(user, 2, 2) == ["node5", "node3"]
    lab("fail", "node3")
    output = run.finish(1)
    assert "the spare node5 takes the place of node1" in output and "goes on with 2 nodes" in output
    assert "1 of the 2 nodes that the run needs is left" in output and "Traceback" not in output


def test_a_spare_takes_the_place_of_a_node_that_slurm_takes_away(lab):
    user = lab.up(3)
    runs = [Run(user, "batch", 2, "--spares=1", args=()), Run(user, "srun", 3, "--spares=1", args=())]
    for run in runs:
        assert run.hosts(0) == ["node1", "node2"]
    lab("run", "scontrol", "update", "NodeName=node2", "State=DOWN", "Reason=sick")
    for run in runs:
        assert run.hosts(1) == ["node1", "node3"]


def test_the_other_nodes_go_on_inside_a_job(lab):
    user = lab.up(3)
    runs = [
        Run(user, "batch", "2:3", args=()),
        Run(user, "sbatch", 3, "--spares=1", args=()),
        Run(user, "srun", 3, "--nnodes=2", args=()),
    ]
    for run in runs:
        assert run.hosts(0)[:2] == ["node1", "node2"]
    lab("fail", "node2")
    for run in runs:
        assert run.hosts(1) == ["node1", "node3"]
    eventually(lambda: "next line after 0" in runs[1].output and "next line" in runs[2].output)
    eventually(lambda: user.json("info", runs[0].id)["state"] == "SUCCEEDED")


@pytest.mark.parametrize("victim", ["node1", "node2"])
def test_a_batch_job_with_too_few_nodes_requeues_and_keeps_its_counts(lab, victim):
    user = lab.up(3)
    runs = [
        Run(user, place, 2, "--max-restarts=2", sbatch=["--exclude=node3"], endless=9, args=())
        for place in ("batch", "sbatch", "srun")
    ]
    doomed = Run(user, "batch", 2, sbatch=["--exclude=node3"], args=())
    doomed.hosts(0)
    for run in runs:
        run.fail(0, 1)
        run.fail(2, 0)
    for run in runs:
        assert run.hosts(1) == ["node1", "node2"]
    lab("fail", victim)
    for run in runs:
        eventually(lambda run=run: lab.field(run.id, "RestartCnt") == "1")
    eventually(lambda: user.json("info", doomed.id)["state"] == "FAILED")
    lab("heal", victim)
    eventually(lambda: not lab.jobs())
    for run in runs:
        assert run.hosts(2) and not run.notes(3)
        assert "rank 0 on node1 exited with status 3" in run.output
    assert not doomed.notes(1)


def test_a_node_that_dies_before_the_controller_starts_is_replaced(lab):
    user = lab.up(3)
    user.write("late", '#!/bin/sh\ncase "$*" in *" script "*) until [ -e go ]; do sleep 0.1; done; esac; exec "$@"\n')
    run = Run(user, "batch", 2, "--spares=1", "-cfg", "wrapper=./late", endless=0)
    eventually(lambda: user.json("info", run.id)["state"] == "RUNNING")
    lab("fail", "node2")
    user.touch("go")
    assert run.hosts(0) == ["node1", "node3"]


def test_a_node_whose_agent_is_killed_gets_a_new_one(lab):
    user = lab.up(2)
    user.write("train.py", """
        import os, psutil, time
        if (os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["RANK"]) == ("0", "1"):
            open("old", "w").write(str(os.getpid()))
            psutil.Process().parent().kill()
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            time.sleep(1000)
        if os.environ["RANK"] == "1":
            print("the old rank lives:", psutil.pid_exists(int(open("old").read())))
    """)  # fmt: skip
    done = user.run("monarch", "torchrun", "-s", "slurm", "--nnodes=2", "--max-restarts=1", "train.py")
    assert done.stdout == "the old rank lives: False\n"
    assert "node2 has lost its agent" in done.stderr and "restart 1 of 1" in done.stderr
    lab.assert_clean()
