"""Where the ranks run: on new nodes, in a batch job, on held nodes, on a server, and under srun."""

import json
import sys
from pathlib import Path

import pytest
from shell import eventually

pytestmark = pytest.mark.slurm

SHOW = """
    import json, os, socket, sys
    place = f"{os.environ['RANK']}/{os.environ['WORLD_SIZE']} {socket.gethostname()}"
    print(json.dumps([place, *sys.argv[1:], *filter(None, [os.environ.get("MINE")])]))
    sys.exit(7 if "fail" in sys.argv and os.environ["RANK"] == "1" else 0)
"""
TWO = [["0/2 node1"], ["1/2 node2"]]


def rows(text):
    return sorted(json.loads(line) for line in text.splitlines() if line.startswith('["'))


def shown(user, line, status=0):
    return rows(user.run("bash", "-c", line, status=status).stdout)


def test_new_nodes_and_a_server(lab):
    user = lab.up(2)
    user.write("show.py", SHOW)
    user.write("bad.py", "def (")
    for words, cause in [
        (["missing.py"], "Cannot read"),
        (["--batch", "bad.py"], "not valid Python"),
        (["--requeue", "show.py"], "Add --batch"),
        (["--nnodes=2", "--node-rank=1", "show.py"], "Drop --node-rank"),
    ]:
        done = user.run("monarch", "torchrun", "-s", "slurm", *words, status=1)
        assert cause in done.stderr
    assert not lab("run", "squeue", "-h", "-t", "all")

    gpus = "-cfg gpus_per_node=2 --nproc-per-node gpu"
    expected = [[f"{rank}/4 node{1 + rank // 2}"] for rank in range(4)]
    assert shown(user, f"monarch torchrun -s slurm --nnodes 1:5 {gpus} show.py") == expected
    eventually(lambda: lab.field("1", "State") == "COMPLETED")
    assert '["3/4 node2"]' in user.monarch("logs", 1)

    user.monarch("create", "--name", "mine", "--mesh", "m:2")
    assert shown(user, "monarch torchrun --server mine show.py") == TWO
    assert "status 7" in user.run("monarch", "torchrun", "--server", "mine", "show.py", "fail", status=7).stderr
    assert "needs 3 nodes" in user.refused("torchrun", "--server", "mine", "--nnodes=3", "show.py")
    user.monarch("kill", "mine")
    lab.assert_clean()


def test_a_batch_job_runs_the_project_as_it_was_submitted(lab):
    user = lab.up(2)
    user.write("show.py", SHOW)
    user.write("tool/main.py", "import show")
    args = ["it's", "two\nlines", "--wait", "--", "", "*"]
    batch = ["torchrun", "-s", "slurm", "--nnodes=2", "--batch"]
    run = user.start("monarch", *batch, "--wait", "--sbatch=--hold", "-m", "tool.main", *args)
    run.expect("JobHeldUser")
    user.write("job.sbatch", user.monarch(*batch, "--dryrun", "show.py", "fail"))
    user.write("show.py", "raise SystemExit(9)")
    user.write("tool/main.py", "def (")
    user.run("scontrol", "release", 1)
    assert rows(run.finish()) == [row + args for row in TWO]

    user.run("sbatch", "--wait", "job.sbatch", status=7)
    assert "rank 1 on node2 exited with status 7" in user.monarch("logs", 2)
    assert [user.json("info", job)["state"] for job in (1, 2)] == ["SUCCEEDED", "FAILED"]
    lab.assert_clean()


def test_held_nodes(lab):
    user = lab.up(2)
    user.write("show.py", SHOW)
    user.write("read.py", "import os; print(input(), os.environ['CUDA_VISIBLE_DEVICES'])")
    user.write("job.sh", """
        #!/bin/bash
        MINE=x monarch torchrun show.py > all
        monarch torchrun show.py fail; echo $? > status
        echo typed | CUDA_VISIBLE_DEVICES=1 monarch torchrun --standalone read.py > one
        monarch torchrun --nnodes 3 show.py 2> refused
        monarch torchrun --nnodes 1 --nproc-per-node xpu show.py 2>> refused
        true
    """)  # fmt: skip
    user.run("sbatch", "--wait", "-N2", "--gpus-per-node=2", "job.sh")
    written = {name: (user.folder / name).read_text() for name in ("all", "status", "one", "refused")}
    assert rows(written["all"]) == [[*row, "x"] for row in TWO]
    assert (written["status"], written["one"]) == ("7\n", "typed 1\n")
    assert "holds 2" in written["refused"] and "finds no XPU" in written["refused"]
    assert written["refused"].count("\n") == 2
    assert shown(user, "salloc -N2 monarch torchrun show.py") == TWO
    assert shown(user, "salloc -N2 monarch torchrun --nnodes 1 show.py") == [["0/1 node1"]]
    lab.assert_clean()


def test_the_tasks_of_an_srun_form_one_run(lab):
    user = lab.up(3)
    user.write("show.py", SHOW)
    old = "monarch torchrun --nnodes 2 --node-rank $SLURM_PROCID --rdzv-backend c10d --rdzv-endpoint node1:29500"
    user.write("task.sh", f"""
        #!/bin/bash
        PATH={Path(sys.executable).parent}  # As in a container, there is no command of SLURM's.
        MINE=env$SLURM_PROCID {old} show.py arg$SLURM_PROCID && {old} show.py again
    """)  # fmt: skip
    assert shown(user, "salloc -N3 srun -N2 -w node2,node3 ./task.sh") == [
        ["0/2 node2", "again"], ["0/2 node2", "arg0", "env0"], ["1/2 node3", "again"], ["1/2 node3", "arg1", "env1"],
    ]  # fmt: skip
    for flag, statuses in ("", [7]), ("--kill-on-bad-exit", [7, 137]):  # SLURM kills whichever task exits last.
        done = user.run("bash", "-c", f"srun -N2 {flag} monarch torchrun show.py fail", status=None)
        assert done.returncode in statuses
        assert "rank 1 on node2 exited with status 7" in done.stderr
    alone = [["0/1 node1"], ["0/1 node2"]]
    assert shown(user, "srun -N2 monarch torchrun --standalone -cfg notice=1m show.py") == alone
    assert shown(user, "srun -N2 --ntasks-per-node=2 monarch torchrun --nnodes 1 show.py") == sorted(alone * 2)
    assert shown(user, "srun -N2 --ntasks-per-node=2 monarch torchrun show.py") == TWO

    for good in 0, 1:
        user.write(f"only{good}/{good}.py", SHOW)
        line = f"exec monarch torchrun only{good}/$SLURM_PROCID.py"
        done = user.run("srun", "-N2", "bash", "-c", line, status=1)
        assert f"Cannot read the script only{good}/{1 - good}.py" in done.stderr and "Traceback" not in done.stderr
    done = user.run("salloc", "-N2", "srun", "-N1", *old.replace("$SLURM_PROCID", "0").split(), "show.py", status=1)
    assert "all the tasks of one srun" in done.stderr

    user.run("sbatch", "--wait", "-N2", "--array=0-1", "-o", "%a.out", "--wrap", "srun monarch torchrun show.py")
    for task in 0, 1:
        assert [row[0][:3] for row in rows((user.folder / f"{task}.out").read_text())] == ["0/2", "1/2"]
    lab.assert_clean()
    assert user.json("list", "--json") == []


def test_nothing_outlives_a_killed_launcher_or_a_killed_job(lab):
    user = lab.up(2)
    user.write(
        "train.py", "import os, sys, time; open(sys.argv[1] + os.environ['RANK'] + '.up', 'w'); time.sleep(1000)"
    )
    flags = ["--nnodes=2", "-cfg", "cpus_per_task=1"]
    run = user.start("monarch", "torchrun", "-s", "slurm", *flags, "train.py", "login")
    handle = user.monarch("torchrun", "-s", "slurm", "--batch", "--requeue", *flags, "train.py", "batch")
    script = "monarch torchrun train.py own & until [ -e now ]; do sleep 0.1; done; kill -9 $!; sleep 1000"
    own = user.run("sbatch", "--parsable", "-N2", "--wrap", script).stdout.strip()
    eventually(lambda: len(list(user.folder.glob("*.up"))) == 6)
    assert len(user.json("list", "--json")) == 3
    run.process.kill()
    user.monarch("kill", handle)
    user.touch("now")
    eventually(lambda: len(lab.jobs()) == 1 and "python" not in str(lab.leftovers()))
    user.run("scancel", own)
    lab.assert_clean()


def test_each_attempts_store_is_empty_and_closed_to_other_users(lab):
    user, stranger = lab.up(2), lab.shell("user2")
    user.write("train.py", """
        import os, sys, time
        from pathlib import Path
        from torch.distributed import TCPStore

        address, rank = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])), os.environ["RANK"]
        store, attempt = TCPStore(*address), os.environ["TORCHELASTIC_RESTART_COUNT"]
        if attempt == "0":
            store.set(f"old{rank}", "x")
            store.wait(["old0", "old1"])
            sys.exit(1)
        print("ready", rank)
        while not Path("go").exists():
            time.sleep(0.05)
        print("found", [store.check([key]) for key in ("old0", "old1", "visitor")])
    """)  # fmt: skip
    stranger.write("visit.py", """
        import datetime
        from torch.distributed import DistError, TCPStore
        try:
            TCPStore("node1", 29400, timeout=datetime.timedelta(seconds=1)).set("visitor", "here")
        except DistError:
            print("refused")
    """)  # fmt: skip
    run = user.start("srun", "-N2", "monarch", "torchrun", "--max-restarts=1", "--master-port=29400", "train.py")
    run.expect("ready 0")
    stranger.prefix[1:] = ["on", "node2", "-u", "user2"]
    assert stranger.run("python", "visit.py").stdout == "refused\n"
    user.touch("go")
    assert run.finish().count("found [False, False, False]") == 2
