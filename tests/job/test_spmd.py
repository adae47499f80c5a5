"""`job.spmd`: hosts that are held for a torchrun command, and a job on the nodes of one that is running."""

import json
import shlex

import psutil
import pytest
from shell import alive, eventually

from monarch_hpc.job.spmd import serve

ALL_REDUCE = """
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(total := torch.ones(1))
if dist.get_rank() == dist.get_world_size() - 1:
    print("total", int(total), os.environ["LOCAL_RANK"], os.environ["COLOUR"], os.environ["HOSTNAME"])
"""
ON_TWO_NODES = """
from monarch.job.spmd import serve
from torchx.components.dist import ddp
held = serve(ddp(script="train.py", j="2x2", env={"COLOUR": "red"}, cpu=1, memMB=100), scheduler=sys.argv[1])
held.run_spmd()
held.kill()
"""
FROM_STORE = """
import torch.distributed as dist
from monarch.job.spmd import StoreJob
store, rank, _ = next(dist.rendezvous("env://"))
for round in "ab":
    found = StoreJob.from_store(store, name="nodes")
    assert (found is None) == bool(rank)
    if found:
        places = ask(found.state().nodes, lambda: (os.environ.get("HOSTNAME"), os.getppid(), os.environ.get("RANK")))
        Path(round).write_text(json.dumps(places))
        if round == "a":
            found.state().nodes.shutdown().get()
            found.kill()
        store.set(round, "done")
    store.get(round)
"""


@pytest.mark.quick
def test_each_run_has_fresh_procs_on_the_same_hosts(user):
    user.write("pkg/train.py", "import os, sys; print(os.environ['RANK'], os.environ['WORLD_SIZE'], *sys.argv[1:])")
    script = user.script("""
        from monarch.actor import ActorError
        from monarch.job.spmd import serve
        held = serve("torchrun --nproc_per_node 2 --standalone -m pkg.train".split() + sys.argv[1:], "local_cwd")
        held.run_spmd()
        held.state()
        for text in sys.argv[3:]:
            Path("pkg/train.py").write_text(f"import os, time; os.environ['RANK'] == '1' or time.sleep(200); {text}")
            try:
                job.job_load().run_spmd()
            except ActorError as error:
                print(type(error.exception).__name__)
    """)
    user.run("python", user.script("job.ProcessJob({'replaced': 1}).state()", "before.py"))
    done = user.run("python", script, "--nnodes", "3")
    assert sorted(done.stdout.splitlines()) == ["[workers 0] 0 2 --nnodes 3", "[workers 1] 1 2 --nnodes 3"]
    done = user.run("python", script, "-", "-", "1 / 0", "os._exit(3)")
    assert done.stdout.splitlines()[2:] == ["ZeroDivisionError", "SupervisionError"]
    assert [row["state"] for row in user.json("list", "--all", "--json")] == ["CANCELLED", "RUNNING"]
    user.monarch("kill")
    assert user.json("list", "--json") == []


@pytest.mark.quick
@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("torchrun --nnodes=2 train.py", "give an AppDef"),
        ("python train.py", "such as"),
        ("torchrun --nproc-per-node=2", "Give the script"),
        ("torchrun --nprocs 2 train.py", "no flag --nprocs"),
        ("torchrun --nproc-per-node --standalone train.py", "expected one argument"),
        ("torchrun --no-python ./train.sh", "monarch torchrun"),
    ],
)
def test_a_command_that_cannot_be_served(command, cause):
    with pytest.raises(ValueError, match=cause):
        serve(command.split(), scheduler="local_cwd")


def test_the_worker_of_a_store_job_ends_with_its_rank(user):
    user.run("python", "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", user.script(FROM_STORE))
    ((_, first, rank),), ((_, second, _),) = (json.loads((user.folder / name).read_text()) for name in "ab")
    assert (first != second, rank) == (True, None)
    eventually(lambda: not alive(first) and not alive(second))
    home = user.env["HOME"]
    eventually(
        lambda: not any((one.info["environ"] or {}).get("HOME") == home for one in psutil.process_iter(["environ"]))
    )


@pytest.mark.slurm
def test_both_on_two_nodes(lab):
    user = lab.up(2)
    user.write("train.py", ALL_REDUCE)
    assert "total 4 1 red node2" in user.run("python", user.script(ON_TWO_NODES), "slurm").stdout
    torchrun = "torchrun --nnodes=2 --master-addr=node1 --node-rank=$SLURM_NODEID " + user.script(FROM_STORE)
    user.run("sbatch", "--wait", "-N2", "--wrap", shlex.join(["srun", "sh", "-c", torchrun]))
    assert [host for host, *_ in json.loads((user.folder / "b").read_text())] == lab.nodes
    lab.assert_clean()
