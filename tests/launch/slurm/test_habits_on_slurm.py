"""What users bring from their sbatch scripts and shells, and what SLURM records of their jobs."""

import json

import pytest
from shell import Shell, eventually

pytestmark = pytest.mark.slurm


def text(path):
    return path.read_text() if path.exists() else ""


def test_each_task_of_an_array_has_its_own_gpus_requeue_and_end(lab):
    user = lab.up(1)
    script = user.script("""
        task = os.environ["SLURM_ARRAY_TASK_ID"]
        hosts = job.connect().m
        job.on_ending(lambda notice: None, requeue=True)
        ask(hosts, lambda: Path(f"up-{task}-{job.restart_count()}").write_text(os.environ["CUDA_VISIBLE_DEVICES"]))
        wait_for("never")
    """)
    user.run("sbatch", "--array=1-2", "--gpus=2", "--mem=1G", "--wrap", f"exec python {script}")
    eventually(lambda: {text(user.folder / f"up-{task}-0") for task in (1, 2)} == {"0,1", "2,3"})
    assert "1 1_2" in lab("run", "squeue", "-h", "-o", "%A %i")  # The last task has the id of the whole array.
    user.run("scancel", "--signal=USR2", "1_2")
    eventually(lambda: lab("run", "squeue", "-h", "-j", "1_2", "-O", "RestartCnt") == "1")
    assert lab("run", "squeue", "-h", "-j", "1_1", "-O", "State:|,RestartCnt:") == "RUNNING|0"
    user.run("scancel", 1)

    user.write("server.sbatch", user.monarch("create", "--mesh", "m:1:cpu=1", "--dryrun"))
    array = user.run("sbatch", "--parsable", "--array=0-1", "server.sbatch").stdout.strip()
    eventually(lambda: [row["state"] for row in user.json("list", "--json")] == ["RUNNING"] * 2)
    assert user.json("info", f"{array}_1")["server_handle"] == f"slurm:///{array}"
    user.monarch("kill", array)
    eventually(lambda: lab.jobs() == [f"{array}_0 RUNNING"])


@pytest.mark.parametrize("how", ["srun", "batch"])
def test_a_warning_signal_reaches_the_script_and_spares_its_actors(lab, how):
    user = lab.up(3)
    names = ["USR1", "TERM", "INT", "HUP"] if how == "srun" else ["USR1"]
    script = user.script("""
        import queue, signal
        warnings = queue.SimpleQueue()
        for name in sys.argv[1:]:
            signal.signal(signal.Signals[f"SIG{name}"], lambda number, frame: warnings.put(number))
        probes = job.connect().m.spawn_procs().spawn("probe", Probe)
        pids = probes.run.call(os.getpid).get().values()
        for name in sys.argv[1:]:
            Path(name).touch()
            while warnings.empty():
                time.sleep(0.05)
            assert warnings.get() == signal.Signals[f"SIG{name}"]
            wait_for(f"after-{name}")
            assert probes.run.call(os.getpid).get().values() == pids and warnings.empty()
    """)
    if how == "srun":
        user.run("sbatch", "-N3", "-o", "out", "--wrap", f"srun -N1 -n1 python {script} {' '.join(names)}")
    else:
        user.monarch("run", "-s", "slurm", "--batch", "--mesh", "m:3", "--sbatch=--output=out", script, *names)
    for name in names:
        eventually((user.folder / name).exists)
        user.run("scancel", f"--signal={name}", 1)
        if name == "TERM":
            logs = lab.state / "home/user1/.monarch/slurm/lab"
            eventually(lambda logs=logs: sum("a warning" in text(log) for log in logs.glob("*/logs/daemon-*")) == 2)
        user.write(f"after-{name}", "")
    lab.assert_clean()
    assert lab.field("1", "State") == "COMPLETED", text(user.folder / "out")


def test_each_kind_of_warning_runs_on_ending(lab):
    user = lab.up(1)
    script = user.script("""
        probe = job.connect().m.spawn_procs().spawn("probe", Probe)
        job.on_ending(lambda notice: probe.run.call_one(Path(f"saved-{sys.argv[1]}").touch).get())
        probe.run.call_one(Path(f"up-{sys.argv[1]}").touch).get()
        wait_for("never")
    """)
    for job_id, start in enumerate(["srun", "exec"], 1):
        user.run("sbatch", "--time=10", "--mem=1G", "--wrap", f"{start} python {script} {job_id}")
    run = user.start("monarch", "run", "-s", "slurm", "--mesh", "m:1:cpu=1", script, 3)
    for job_id, flags in enumerate(["--signal=USR2", "--batch --signal=TERM", "--batch --signal=USR2"], 1):
        eventually((user.folder / f"up-{job_id}").exists)
        user.run("scancel", *flags.split(), job_id)
        eventually((user.folder / f"saved-{job_id}").exists)
    assert run.process.poll() is None


def test_srun_with_many_tasks_drives_the_nodes_once(lab):
    user = lab.up(2)
    script = user.script("hosts = job.connect().m; print(*ask(hosts, socket.gethostname), hosts.gpus_per_host)")
    flags = ["-N2", "--ntasks-per-node=2", "--gpus-per-task=1", "--mem-per-cpu=2G"]
    for command in (["python", script], ["monarch", "run", script]):
        done = user.run("srun", *flags, *command)
        assert done.stdout == "node1 node2 2\n"
        assert done.stderr.count("srun has started this script 4 times") == 1
    done = user.run("srun", *flags, "python", script, SLURM_WAIT=30, status=1)
    assert (done.stdout, done.stderr.count("Remove srun")) == ("", 1)
    lab.assert_clean()


def test_a_login_by_ssh_uses_its_job_and_a_login_node_says_that_it_has_none(lab):
    user = lab.up(2)
    script = user.script("hosts = job.connect().m; print(*ask(hosts, socket.gethostname), hosts.gpus_per_host)")
    on_node = Shell(user.folder, [user.prefix[0], "on", "node2", "-u", "user1"], user.env)
    for job_id, flag in enumerate(["--gpus-per-node=2", "--gres=gpu:2"], 1):
        user.run("sbatch", "-N2", flag, "--mem=1G", "--wrap", "sleep 300")
        eventually(lambda job_id=job_id: f"{job_id} RUNNING" in lab.jobs())
        assert on_node.run("python", script, SLURM_JOB_ID=job_id).stdout == "node1 node2 2\n"
    unshared = on_node.run("python", script, SLURM_JOB_ID=1, MONARCH_HOME="/tmp/store", status=1)
    assert "Set MONARCH_HOME to a folder that all the nodes share" in unshared.stderr

    assert "all its hosts are this machine, login" in user.run("python", script).stderr
    assert "all its hosts are this machine" in user.run("monarch", "run", "--mesh", "m:2", script).stderr
    assert user.run("monarch", "run", "-s", "local", "--mesh", "m:2", script).stderr == ""
    assert "names job 99, but it is not a running job" in user.run("python", script, SLURM_JOB_ID=99).stderr


def test_a_job_gets_what_it_asks_for_whatever_the_site_and_the_shell_prefer(lab):
    user = lab.up(1, conf="TaskPluginParam=Cores")
    script = user.script("""
        hosts = job.connect().m
        facts = lambda: [len(os.sched_getaffinity(0)) == os.cpu_count(), os.environ["SLURM_OOM_KILL_STEP"]]
        print(json.dumps([hosts.gpus_per_host, *ask(hosts, facts)[0]]))
    """)
    habits = {
        "SBATCH_ARRAY_INX": "0-3",
        "SBATCH_EXPORT": "NONE",
        "SBATCH_PARTITION": "urgent",
        "SLURM_HINT": "nomultithread",
        "SLURM_EXACT": 1,
        "SLURM_TRES_BIND": "gres/gpu:per_task:1",
    }
    assert user.json("run", "-s", "slurm", script, **habits) == [8, True, "0"]
    assert "mem=256G" in lab.field("1", "tres-alloc")
    assert lab.field("1", "Partition") == "urgent"

    rivals = {"SBATCH_GRES": "gpu:1", "SBATCH_GPUS_PER_TASK": 1, "SBATCH_MEM_PER_CPU": "1G"}
    assert user.json("run", "-s", "slurm", "-cfg", "gpus_per_node=2,mem=3G", script, **rivals)[0] == 2
    assert lab.field("2", "MinMemory") == "3G"
    assert "SBATCH_CLUSTERS" in user.refused("create", SBATCH_CLUSTERS="elsewhere")

    user.write("bin/sbatch", '#!/bin/sh\ngrep -e --mem= "$1" >&2 && exit 1\nexec /usr/bin/sbatch "$@"\n')
    assert user.json("run", "-s", "slurm", script, PATH=f"{user.folder}/bin:{user.env['PATH']}")[0] == 8


def test_slurm_records_the_status_of_a_script_outside_the_job(lab):
    user = lab.up(3, conf="SlurmdTimeout=600")
    user.monarch("run", "-s", "slurm", user.script("print('It is over before the daemons are up.')"))
    user.monarch("run", "-s", "slurm", user.script("job.connect(); sys.exit(3)"), status=3)
    assert [lab.field(job_id, "State") for job_id in "12"] == ["COMPLETED", "FAILED"]
    assert "ExitCode=3:0" in lab("run", "scontrol", "show", "job", 2)

    handle = user.monarch("create", "-cfg", "setup=exit 7")  # Only SLURM knows its status.
    assert "exit status 7" in user.run("monarch", "info", "--wait", handle, status=1).stderr

    script = user.script("""
        from monarch_hpc.config import configure
        configure(host_timeout="3s")
        hosts = job.connect().m
        print("up", flush=True)
        while len(hosts.alive()) == 3:
            time.sleep(0.1)
    """)
    run = user.start("monarch", "run", "-s", "slurm", "--mesh", "m:3", script)
    run.expect("up")
    lab("fail", "node3")
    run.finish()
    lab("heal", "node3")
    eventually(lambda: lab.field("4", "State") == "COMPLETED")


def test_a_requeue_is_no_crash_and_few_daemons_ask_slurm_about_it(lab):
    user = lab.up(5)
    user.write("bin/squeue", '#!/bin/sh\necho "${SLURM_STEP_ID:+$SLURM_PROCID}" >>askers\nexec /usr/bin/squeue "$@"\n')
    script = user.script("""
        probes = job.connect().m.spawn_procs().spawn("probe", Probe)
        job.on_ending(lambda notice: print("saved", notice.reason), requeue=True)
        probes.run.call(Path("up").touch).get()
        while not job.restart_count():
            probes.run.call(lambda: time.sleep(0.2)).get()
    """)
    words = ["monarch", "run", "-s", "slurm", "--batch", "--wait", "--mesh", "m:5", script]
    run = user.start(*words, PATH=f"{user.folder}/bin:{user.env['PATH']}")
    eventually((user.folder / "up").exists)
    user.run("scancel", "--signal=USR2", 1)
    output = run.finish()
    assert "saved time_limit" in output
    assert "Traceback" not in output and "exited with" not in output
    assert set(text(user.folder / "askers").split()) <= {"0", "4"}
    assert json.loads(user.monarch("info", 1))["state"] == "SUCCEEDED"


def test_the_doctor_finds_the_settings_that_need_the_user(lab):
    user = lab.up(
        1,
        conf="WaitTime=30\nJobRequeue=0\nProctrackType=proctrack/linuxproc\nJobAcctGatherType=jobacct_gather/linux\nJobAcctGatherParams=OverMemoryKill",
    )
    lab("run", "scontrol", "update", "PartitionName=batch", "GraceTime=0", "DefaultTime=15")
    lab("on", "node1", "sh", "-ec", "ip link add ib0 up type bridge; ip addr add 10.78.0.1/24 dev ib0")
    command = "ulimit -t 3600; exec monarch doctor -s slurm --json --mesh m:1 -cfg 'cpus_per_task=64,wrapper=taskset 1'"
    notes = {one["check"]: one for one in json.loads(user.run("sh", "-c", command).stdout) if one["verdict"] == "note"}
    assert set(notes) == {
        "accounting",
        "memory",
        "time",
        "preemption",
        "sbatch",
        "srun",
        "signal",
        "interface",
        "limits",
        "cores",
    }
    assert "interface=ib0" in notes["interface"]["fix"]
    assert "DefMemPerCPU=1000" in notes["memory"]["detail"]
