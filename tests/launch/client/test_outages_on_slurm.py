"""Slow is not dead: cuts in the network, a silent SLURM and a full store."""

import re
import signal

import pytest
from shell import eventually

pytestmark = pytest.mark.slurm

COUNTING = """
    from monarch_hpc.config import configure

    class Counter(Actor):
        count = 0

        @endpoint
        def add(self, data):
            self.count += 1
            return self.count

    configure(host_timeout="4s", mesh_orphan_timeout="4s", outage_timeout=sys.argv[1])
    counters = job.connect().m.spawn_procs().spawn("counters", Counter)
    counters.add.call(b"").get()
    print("up", flush=True)
    for step in sys.argv[2:]:
        wait_for(step)
        print(step, *counters.add.call(bytes(4 << 20)).get().values(), flush=True)
"""
WALL = "add table inet wall; add chain inet wall in { type filter hook input priority 0; }; "


def start(user, hosts, *words):
    run = user.start("monarch", "run", "-s", "slurm", "--mesh", f"m:{hosts}", user.script(COUNTING), *words)
    run.expect("up")
    return run


def test_actors_outlast_a_cut_of_the_login_node_until_slurm_says_that_the_job_is_over(lab):
    user = lab.up(2)
    run = start(user, 2, "10m", "cut", "walled", "cancelled")
    lab("cut", "login")
    user.write("cut", "")
    run.expect("Waiting while its job runs")
    lab("mend", "login")
    run.expect("cut 2 2")

    # Now SLURM answers, and the nodes hear the login node, but it does not hear them.
    lab("run", "nft", WALL + "add rule inet wall in ip saddr 10.77.0.8/29 drop")
    user.write("walled", "")
    eventually(lambda: run.output.count("Waiting while") == 2)
    lab("run", "nft", "flush chain inet wall in")
    run.expect("walled 3 3")

    lab("run", "nft", "add rule inet wall in ip saddr 10.77.0.8/29 drop")
    user.write("cancelled", "")
    eventually(lambda: run.output.count("Waiting while") == 3)
    lab("run", "scancel", 1)
    assert "SLURM says that job 1 is" in run.finish(1)
    lab.assert_clean()


def test_both_sides_give_up_on_a_long_cut(lab):
    user = lab.up(2)
    run = start(user, 2, "8s", "cut")
    lab("cut", "login")
    user.write("cut", "")
    run.expect("SupervisionError")
    assert "for 8 s" in run.output
    eventually(lambda: not lab("on", "ctl", "squeue", "-h"))
    assert lab.leftovers() == {}


def test_a_job_whose_owner_is_killed_during_a_cut_is_cancelled_after_it(lab):
    user = lab.up(1, conf="MessageTimeout=2")
    run = start(user, 1, "10m", "never")
    lab("cut", "login")
    run.process.kill()
    eventually((lab.state / "home/user1/.monarch/slurm/lab/1/killed.json").exists)
    lab("mend", "login")
    lab.assert_clean()
    assert lab.field("1", "State") == "CANCELLED"


def test_the_death_of_a_jobs_only_node_is_no_outage(lab):
    user = lab.up(1, conf="SlurmdTimeout=600")
    run = start(user, 1, "10m", "dead")
    lab("fail", "node1")
    user.write("dead", "")
    run.expect("SupervisionError")
    assert "Waiting" not in run.output


def test_a_script_finishes_and_frees_its_nodes_while_slurm_is_cut_off(lab):
    user = lab.up(2, conf="SlurmdTimeout=600\nMessageTimeout=2")
    run = start(user, 2, "10m", "cut")
    lab("cut", "ctl")
    user.write("cut", "")
    assert "cut 2 2" in run.finish()
    eventually(lambda: not any("launch" in found for found in lab.leftovers().values()))
    lab("mend", "ctl")
    lab.assert_clean()
    assert lab.field("1", "State") == "COMPLETED"


def test_a_job_that_has_lost_its_first_node_ends_though_its_owner_cannot_reach_slurm(lab):
    user = lab.up(2)
    user.write("bin/scancel", '#!/bin/sh\n[ "$(hostname)" != login ] && exec /usr/bin/scancel "$@"\n')
    script = user.script('job.connect(); print("up", flush=True); wait_for("dead")')
    words = ["monarch", "run", "-s", "slurm", "--mesh", "m:2", script]
    run = user.start(*words, PATH=f"{user.folder}/bin:{user.env['PATH']}")
    run.expect("up")
    lab("fail", "node1")
    user.write("dead", "")
    run.finish()
    eventually(lambda: lab.field("1", "State") in ("COMPLETING", "CANCELLED"))


def test_a_full_store_keeps_no_node(lab):
    store = lab.root / "store"
    store.mkdir()
    user = lab.up(2)
    user.env["MONARCH_HOME"] = str(store / "home")
    store.chmod(0o777)

    def fill(full):
        """To its user, a folder without write permission is as good as full."""
        for folder in (path for path in store.rglob("*") if path.is_dir()):
            folder.chmod(0o500 if full else 0o700)

    for ending in ("finish", "kill -9"):
        run = start(user, 2, "10m", ending)
        fill(True)
        user.write(ending, "") if ending == "finish" else run.process.send_signal(signal.SIGKILL)
        assert "Traceback" not in run.finish(0 if ending == "finish" else -9)
        lab.assert_clean()
        fill(False)

    fill(True)
    assert "set MONARCH_HOME" in user.refused("create")
    assert "output is not kept" in user.run("python", user.script("ask(job.connect().m, int)", "here.py")).stderr
    fill(False)

    session = user.start("salloc", "-N2", "sh", "-c", f"python {user.script(COUNTING)} 10m held; squeue -h -s -o %i")
    session.expect("up")
    fill(True)
    user.write("held", "")
    assert not re.search(r"(?m)^[0-9]+\.0$", session.finish())
    lab.assert_clean()
