"""Looking into jobs from the login node, and syncing code to nodes that cannot see it."""

import re
import shlex
import sys

import pytest
from shell import eventually

pytestmark = pytest.mark.slurm

PAUSING = """
    from monarch_hpc.actor import current_rank

    class Trainer(Actor):
        @endpoint
        def step(self):
            loss = current_rank().rank
            breakpoint()
            return loss

    print("result", job.connect().m.spawn_procs().spawn("trainer", Trainer).step.call().get().values())
"""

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


def batch(user, *words):
    return user.start("monarch", "run", "-s", "slurm", "--batch", "--wait", *words)


def piped(user, lines, command, **options):
    done = user.run("sh", "-c", f"printf '%s\\n' {shlex.join(lines)} | {command}", **options)
    return done.stdout + done.stderr


def test_batch_jobs_that_share_a_node_are_debugged_from_the_login_node(lab):
    user, other = lab.up(2), lab.shell("user2")
    script = user.script(PAUSING)
    first = batch(user, "--mesh", "m:2:cpu=1+mem=1G", script)
    first.expect("To attach: monarch debug slurm:///1 --port 27000 ")
    eventually(lambda: piped(user, ["quit"], "monarch debug --host node1").count("__main__.step") == 2)
    lines = ["list", "attach trainer 1", "list", "loss = 40", "detach", "cast trainer ranks(0:2) loss += 2", "quit"]
    said = piped(user, lines, "monarch debug --host node1")
    assert re.search(r"trainer +0 +hosts=0 +node1 .*\ntrainer +1 +hosts=1 +node2 ", said)
    assert "Attached to debug session for trainer 1 (node2)" in said
    assert f"->\t        {'breakpoint()' if sys.version_info >= (3, 13) else 'return loss'}" in said

    second = batch(user, "--mesh", "m:2:cpu=1+mem=1G", script)
    second.expect("To attach: monarch debug slurm:///2 ")
    assert "You have 2 debuggers there" in piped(user, [], "monarch debug --host node1", status=1)
    for command, status in (("monarch debug --host node1", 1), ("ncat node1 27000", None)):
        said = piped(other, ["guess", "list", "continue"], command, status=status)
        assert "Wrong token" in said
        assert "trainer" not in said
    assert "no token" in other.refused("debug", "--token", "--host", "node1")
    token = user.monarch("debug", "--token", 1)
    assert token not in first.output + lab("on", "node1", "ps", "-e", "-o", "args=")
    said = piped(user, [token, "cast trainer ranks(hosts=1) p loss", "quit"], "nc node1 27000")
    assert said.startswith("token: ")
    assert "[trainer rank 1] 42\n" in said

    piped(user, ["continue"], "monarch debug --host node1 --port 27000")
    assert "result [2, 42]" in first.finish()
    eventually(lambda: piped(user, ["quit"], "monarch debug").count("__main__.step") == 2)
    piped(user, ["cast trainer ranks(0) loss = 7", "continue"], "monarch debug 2")
    assert "result [7, 1]" in second.finish()
    lab.assert_clean()


def test_stacks_show_the_rank_that_an_all_reduce_waits_for_also_after_the_time_limit(lab):
    user = lab.up(2)
    script = user.script(STUCK)
    run = batch(user, "--mesh", "m:2", script)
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


def test_synced_code_changes_a_live_actor_on_nodes_that_cannot_see_it(lab):
    user = lab.up(2)
    script = user.script('''
        import tempfile
        from monarch_hpc.tools.config.workspace import Workspace
        MODEL = """
        from monarch_hpc.actor import Actor, endpoint
        class Model(Actor):
            calls = 0
            @endpoint
            def predict(self):
                self.calls += 1
                return {}, self.calls
        """
        hosts = job.connect().m
        with tempfile.TemporaryDirectory(dir="/tmp") as source:
            assert not any(ask(hosts, lambda: os.path.exists(source)))
            sys.path.insert(0, source)
            for version in (1, 2):
                Path(source, "model.py").write_text(MODEL.format(version))
                hosts.sync_workspace(Workspace([source]), auto_reload=True).get()
                if version == 1:
                    from model import Model
                    models = hosts.spawn_procs({"gpus": 2}).spawn("model", Model)
                print(*set(models.predict.call().get().values()))
    ''')
    assert user.monarch("run", "-s", "slurm", "--mesh", "m:2", script) == "(1, 1)\n(2, 2)"
    lab.assert_clean()


def test_a_notebook_mesh_comes_back_on_its_server_after_a_restart(lab):
    user = lab.up(2)
    handle = user.run("python", "-c", "from monarch_hpc import notebook; print(notebook.reserve(2, time=10))").stdout
    script = user.script("""
        import torch
        from monarch_hpc import fetch_shard, notebook
        for gpus in sys.argv[2:]:
            mesh = notebook.mesh(sys.argv[1], gpus_per_host=int(gpus))
            with mesh.activate():
                total = fetch_shard(torch.ones(1).reduce(("host", "gpu")))
            print(mesh.sizes, total.result().tolist())
    """)
    one, two = "{'host': 2, 'gpu': 1} [2.0]\n", "{'host': 2, 'gpu': 2} [4.0]\n"
    assert user.run("python", script, handle.strip(), 2, 1).stdout == two + one
    assert user.run("python", script, handle.strip(), 1).stdout == one
