"""Batch jobs, and what dead nodes, cuts and SLURM's own signals do to a job."""

import json
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
from shell import eventually

pytestmark = pytest.mark.slurm

WAITER = """
    hosts = job.connect().m
    job.on_ending(lambda notice: print("notice", notice.reason, flush=True), requeue="requeue" in sys.argv)
    print("start", job.restart_count(), *ask(hosts, socket.gethostname), flush=True)
    if not job.restart_count():
        wait_for("never")
"""


def batch(user, *words):
    return user.start("monarch", "run", "-s", "slurm", "--batch", "--wait", *words)


def test_a_batch_job_runs_the_code_as_submitted_and_ends_with_its_status(lab):
    user = lab.up(2)
    user.write("lib/version.py", "VERSION = 'old'")
    user.write("data.txt", "before")
    script = user.script("""
        def version():
            from lib.version import VERSION
            return VERSION
        data = Path(__file__).with_name("data.txt").read_text()
        print(json.dumps([sys.argv[1:], ask(job.connect().m, version), data, os.getcwd()]))
        sys.exit(3)
    """)
    arguments = ["it's", '"$(touch pwned)"', "two\r\nlines", "--wait", "", "*"]
    run = batch(user, "--mesh", "m:2", "--sbatch=--hold", script, *arguments)
    run.expect("JobHeldUser")
    user.write("lib/version.py", "VERSION = 'new'")
    user.write(script, "raise SystemExit(9)")
    user.write("data.txt", "after")
    user.run("scontrol", "release", 1)
    lines = [line for line in run.finish(3).splitlines() if "monarch:" not in line]
    assert lines == ["slurm:///1", json.dumps([arguments, ["old", "old"], "before", str(user.folder)])]
    lab.assert_clean()
    assert lab.field("1", "State") == "FAILED"
    assert "ExitCode=3:0" in lab("run", "scontrol", "show", "job", 1)

    script = user.script("print('by hand', len(job.connect().m))", "second.py")
    user.write("job.sbatch", user.monarch("run", "-s", "slurm", "--batch", "--dryrun", "--mesh", "m:2", script))
    user.run("sbatch", "job.sbatch")
    assert "[job] by hand 2" in user.monarch("logs", "-f", 2)
    assert user.json("info", 2)["state"] == "SUCCEEDED"

    run = batch(user, "--sbatch=--hold", script)
    run.expect("JobHeldUser")
    run.process.send_signal(signal.SIGINT)
    run.finish(130)
    lab.assert_clean()


def test_kill_never_requeues_and_no_job_runs_twice_unasked(lab):
    user = lab.up(1, conf="ProctrackType=proctrack/linuxproc")
    script = user.script(WAITER)
    run = batch(user, "--mesh", "m:1", script, "requeue")
    run.expect("start 0")
    user.monarch("kill")
    assert "notice" not in run.finish(1)
    assert (lab.field("1", "State"), lab.field("1", "RestartCnt")) == ("CANCELLED", "0")
    lab("run", "scontrol", "requeue", 1)  # As a requeue that lost the race with scancel would.

    run = batch(user, "--mesh", "m:1:cpu=1", script)
    run.expect("start 0")
    lab("run", "scontrol", "requeue", 2)
    run.process.wait(90)
    eventually(lambda: not lab.jobs())
    for job_id in (1, 2):
        assert user.monarch("logs", job_id).count("] start") == 1


def test_a_requeue_that_overtakes_slurms_answer_does_not_end_the_job(lab):
    user = lab.up(1)
    batch(user, "--mesh", "m:1", user.script(WAITER), "requeue").expect("start 0")
    slow = """\
        #!/bin/sh
        /usr/bin/squeue "$@"
        mkdir once 2>/dev/null && scontrol requeue 1 || exit 0
        until [ -e ~/.monarch/slurm/lab/1/run-0/end.json ]; do sleep 0.1; done
    """
    user.write("bin/squeue", slow)
    assert user.json("info", "slurm:///1", PATH=f"{user.folder}/bin:{user.env['PATH']}")["state"] == "PENDING"
    assert (user.folder / "once").exists()


def test_a_job_that_slurm_is_still_signalling_runs(lab):
    user = lab.up(2)
    handle = user.monarch("create", "-s", "slurm", "--mesh", "m:2")
    eventually(lambda: user.json("info", handle)["state"] == "RUNNING")
    lab("cut", "node2")  # So the signal, which also opens a preemption's grace time, stays on its way.
    user.run("scancel", "--full", "--signal=CONT", 1)
    assert (user.json("info", handle)["state"], lab.field("1", "State")) == ("RUNNING", "SIGNALING")


def test_a_job_saves_before_its_real_time_limit(lab):
    user = lab.up(1)
    script = user.script("""
        probe = job.connect().m.spawn_procs().spawn("probe", Probe)
        if not job.restart_count():
            assert 0 < job.time_left() <= 60
            save = lambda notice: print(notice.reason, notice.seconds_left <= 30, probe.run.call_one(int).get())
            job.on_ending(save, requeue=True)
            wait_for("never")
        print("finished", job.restart_count())
    """)
    output = batch(user, "--mesh", "m:1", "-cfg", "time=1,notice=30s", script).finish()
    assert "time_limit True 0\n" in output
    assert "finished 1\n" in output


def test_a_wrapper_that_hides_slurm_still_saves_before_the_time_limit(lab):
    user = lab.up(1)
    user.write("box", f'#!/bin/sh\nPATH={Path(sys.executable).parent} exec "$@"\n')
    script = user.script("""
        import threading
        probe, saved = job.connect().m.spawn_procs().spawn("probe", Probe), threading.Event()
        assert 0 < job.time_left() <= 600

        def save(notice):
            print(notice.reason, notice.seconds_left <= 595, probe.run.call_one(int).get())
            saved.set()

        job.on_ending(save, requeue=True)
        saved.wait()
    """)
    output = batch(user, "-cfg", "time=10,notice=9:55,wrapper=./box", script).finish()
    assert output.index("will not be requeued") < output.index("time_limit True 0\n")
    assert "is not requeued, because SLURM's commands" in output
    found = user.json("doctor", "-s", "slurm", "--mesh", "m:1", "-cfg", "wrapper=./box", "--json")
    assert [one["verdict"] for one in found if one["check"] == "requeue"] == ["note"]


def test_a_wrapper_that_hides_slurm_still_releases_the_job_of_a_lost_login_node(lab):
    user = lab.up(1)
    user.write("box", f'#!/bin/sh\nPATH={Path(sys.executable).parent} exec "$@"\n')
    run = user.start("monarch", "run", "-s", "slurm", "-cfg", "wrapper=./box", user.script(WAITER))
    run.expect("start 0")
    run.process.send_signal(signal.SIGSTOP)
    for child in psutil.Process(run.process.pid).children():  # The script, and the process that would clean up.
        child.kill()
    run.process.kill()
    lab.assert_clean()
    assert "machine was lost" in user.json("info", 1)["reason"]


def test_a_suspended_job_is_not_dead(lab):
    user = lab.up(2)
    script = user.script("""
        from monarch_hpc.config import configure
        configure(host_timeout="5s")
        probes = job.connect().m.spawn_procs().spawn("probe", Probe)
        probes.run.call(int).get()
        print("up", flush=True)
        wait_for("resumed")
        print(*probes.run.call(socket.gethostname).get().values())
    """)
    run = user.start("monarch", "run", "-s", "slurm", "--mesh", "m:2", script)
    run.expect("up")
    lab("run", "scontrol", "suspend", 1)
    time.sleep(10)
    assert user.json("info")["reason"] == "suspended"
    lab("run", "scontrol", "resume", 1)
    user.write("resumed", "")
    assert run.finish().endswith("up\nnode1 node2\n")


def test_a_users_own_batch_job_ends_when_its_first_node_dies(lab):
    user = lab.up(2)
    user.run("sbatch", "-N2", "--no-kill", "-o", "out", "--wrap", f"python {user.script(WAITER)}")
    eventually(lambda: "start 0 node1 node2" in "".join(path.read_text() for path in user.folder.glob("out")))
    lab("fail", "node1")
    eventually(lambda: lab.field("1", "State") in ("COMPLETING", "CANCELLED"))


@pytest.mark.parametrize(("blow", "wish"), [("fail", "requeue"), ("cut", "end")])
def test_a_job_whose_controller_dies_with_its_node_never_idles(lab, blow, wish):
    user = lab.up(3)
    run = batch(user, "--mesh", "m:2", user.script(WAITER), wish)
    run.expect("start 0 node1 node2")
    lab(blow, "node1")
    if blow == "cut":
        lab("fail", "node1")
    if wish == "requeue":
        assert "start 1 node2 node3" in run.finish()
    else:
        assert "controller's machine was lost" in run.finish(1)
    eventually(lambda: not lab.jobs())


def test_a_short_cut_loses_nothing_and_a_dead_node_is_named(lab):
    user = lab.up(3, conf="KillOnBadExit=1\nWaitTime=1")
    handle = user.monarch("create", "--mesh", "m:3")
    script = user.script("""
        class Counter(Actor):
            seen = ()

            @endpoint
            def add(self, number):
                self.seen += (number,)

            @endpoint
            def numbers(self):
                return self.seen

        hosts = job.connect().m
        counters = hosts.spawn_procs().spawn("counters", Counter)
        counters.numbers.call().get()
        busy = hosts.slice(hosts=1).spawn_procs().spawn("busy", Counter)  # It is called over a shortcut.
        for future in [busy.numbers.call_one() for _ in range(500)]:
            future.get()
        print("up", flush=True)
        sent = 0
        while not os.path.exists("mended"):
            counters.add.broadcast(sent)
            busy.add.broadcast(sent)
            sent += 1
            time.sleep(0.01)
        assert counters.numbers.call().get().values() == [tuple(range(sent))] * 3
        assert busy.numbers.call_one().get() == tuple(range(sent))
        print("nothing lost", flush=True)
        try:
            while True:
                counters.numbers.call().get()
        except SupervisionError as error:
            print("lost", error.hostname, "node1" in str(error), *ask(hosts.alive(), socket.gethostname), flush=True)
    """)
    run = user.start("monarch", "run", "--server", handle, script)
    run.expect("up")
    lab("cut", "node2")
    time.sleep(5)
    lab("mend", "node2")
    user.write("mended", "")
    run.expect("nothing lost")
    assert run.output.endswith("up\nnothing lost\n")
    lab("cut", "node1")
    assert "lost node1 True node2 node3" in run.finish()
    lab("fail", "node1")

    # node1 ran the batch script and srun, so only the last daemon to stop can end the job.
    script = user.script("hosts = job.connect().m; print(*ask(hosts, socket.gethostname)); hosts.shutdown().get()")
    assert user.monarch("run", "--server", handle, script) == "node2 node3"
    eventually(lambda: not lab.jobs())


@pytest.mark.parametrize("how", ["batch", "own-sbatch"])
def test_a_preemption_with_no_grace_still_leaves_time_to_save(lab, how):
    user = lab.up(1, conf="ProctrackType=proctrack/linuxproc\nKillWait=30")  # This site signals every process.
    lab("run", "scontrol", "update", "PartitionName=batch", "GraceTime=0")
    script = user.script("""
        probe = job.connect().m.spawn_procs().spawn("probe", Probe)
        if job.restart_count():
            sys.exit(Path("finished").touch())

        def save(notice):
            time.sleep(1)
            Path("saved").write_text(f"{notice.reason} {probe.run.call_one(int).get()}")

        job.on_ending(save, requeue=True)
        probe.run.call_one(Path("up").touch).get()
        wait_for("never")
    """)
    if how == "batch":
        user.monarch("run", "-s", "slurm", "--batch", script)
    else:
        user.run("sbatch", "--exclusive", "--wrap", f"exec monarch run {script}")
    eventually((user.folder / "up").exists)
    lab.shell("user2").run("sbatch", "-p", "urgent", "--exclusive", "--wrap", "true")
    eventually((user.folder / "finished").exists)
    assert (user.folder / "saved").read_text() == "preempted 0"
