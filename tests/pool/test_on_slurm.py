"""Pools that grow and shrink on a real SLURM cluster."""

import pytest
from pools import notes, script, table
from shell import eventually

pytestmark = pytest.mark.slurm

LIFE = """
def work(n):
    note("begun", n, socket.gethostname(), os.environ["SLURM_JOB_ID"])
    wait_for("go")
    return n

with Pool(scheduler="slurm", cfg={"time": "10"}, max_hosts=4, idle_timeout=2) as pool:
    assert pool.status().hosts == 0
    futures = [pool.options(gpus=8).submit(work, n) for n in range(1000)]
    assert [future.result() for future in futures] == list(range(1000))
    print("lost", sum(len(future.attempts) for future in futures), flush=True)
    wait_for("again")
    [pool.submit(time.sleep, 1000) for _ in range(9)]
    until(lambda: pool.status().running)
    print("pid", os.getpid(), "is busy", flush=True)
    time.sleep(1000)
"""


def counting(user):
    """Return the variable with which SLURM's commands note their names, on every host."""
    for name in ("sbatch", "squeue", "scancel", "scontrol", "sinfo", "srun", "sacct"):
        real = user.run("which", name).stdout.strip()
        user.write(f"bin/{name}", f'#!/bin/sh\necho {name} >>{user.folder}/commands\nexec {real} "$@"\n')
    return {"PATH": f"{user.folder}/bin:{user.run('printenv', 'PATH').stdout.strip()}"}


def test_a_pool_grows_outlives_a_death_a_preemption_and_a_time_limit_and_shrinks(lab):
    user, begun = lab.up(4), lambda: notes(user.folder / "begun")
    run = user.start("python", script(user, LIFE), **counting(user))
    eventually(lambda: len(begun()) == 4)
    (_, dead, _), (_, preempted, _), (_, _, expiring), _ = begun()
    lab("fail", dead)
    lab("run", "sbatch", "-p", "urgent", "-w", preempted, "--exclusive", "-o", "/dev/null", "--wrap", "true")
    lab("run", "scontrol", "update", f"JobId={expiring}", "EndTime=now+1")
    run.expect(f"goes on without {dead}")
    lab("heal", dead)
    eventually(lambda: len(begun()) == 7, 150)
    assert sorted(n for n, *_ in begun()[4:]) == sorted(n for n, *_ in begun()[:3])
    user.touch("go")
    run.expect("lost 3")
    assert len(notes(user.folder / "commands")) < 60  # With two on the node of each of the seven jobs.
    eventually(lambda: not lab.jobs())
    user.touch("again")
    run.expect("is busy")
    user.run("kill", "-9", run.output.split()[-3])
    lab.nodes.remove(dead)  # SLURM 22.05 leaves the cgroups of the job that it had when it died.
    lab.assert_clean()


def test_a_thousand_commands_take_few_of_slurms_and_a_batch_run_grows_from_its_own_job(lab):
    user = lab.up(2)
    words = "map", "-s", "slurm", "--max-hosts", 2, "-cfg", "cpus_per_task=2,gpus_per_node=2", "--gpus", 1
    line = "echo {} $CUDA_VISIBLE_DEVICES; sleep 0.01"
    printed = user.monarch(*words, "--range", "1-1000", "--", "sh", "-c", line, **counting(user))
    assert sorted(int(line.split()[0]) for line in printed.splitlines()) == list(range(1, 1001))
    assert {line.split()[1] for line in printed.splitlines()} <= {"0", "1", "2", "3"}
    assert len(notes(user.folder / "commands")) < 24
    line = "touch {}.here; until [ $(ls *.here | wc -l) = 4 ]; do sleep 0.1; done"
    user.monarch(*words, "--batch", "--wait", "--results", "out", "--range", "1-4", "--", "sh", "-c", line)
    assert [row["status"] for row in table(user.folder / "out/tasks.csv")] == ["ok"] * 4
    lab.assert_clean()


def test_ranks_span_the_nodes_of_two_jobs_or_of_one_allocation(lab):
    user = lab.up(2)
    body = """
    def with_mpi():
        from mpi4py import MPI
        return MPI.COMM_WORLD.allreduce(1), socket.gethostname()

    def with_torch():
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.ones(1))
        return int(total), socket.gethostname()

    own = {"scheduler": "slurm", "max_hosts": 2}
    with Pool(**{} if "SLURM_JOB_ID" in os.environ else own) as pool:
        for function in [with_mpi, with_torch][: int(sys.argv[1])]:
            print(sorted(pool.options(ranks=4, gpus=4).submit(function).result()))
    """
    expected = str([(4, "node1")] * 2 + [(4, "node2")] * 2)
    assert user.run("python", script(user, body), 2).stdout.splitlines() == [expected] * 2
    assert user.run("salloc", "-N2", "--exclusive", "python", "script.py", 1).stdout.splitlines() == [expected]
    lab.assert_clean()


def test_what_cannot_work_is_said_and_a_broken_node_is_avoided(lab):
    user = lab.up(2)
    body = """
    def attempt(cfg, **options):
        try:
            with Pool(scheduler="slurm", cfg=cfg) as pool:
                print(pool.options(**options).submit(socket.gethostname).result())
        except Exception as error:
            print(type(error).__name__, " ".join(str(error).split()))

    attempt({}, gpus=9)
    attempt({"cpus_per_task": 2}, gpus=1)
    attempt({"time": "30"}, time="1h")
    print(len(notes("commands")) and ["sbatch"] in notes("commands"))
    attempt({"partition": "none"})
    attempt({"setup": "echo no module named cuda >&2; false"})
    attempt({"setup": "[ $(hostname) != node1 ]"})
    with Pool() as pool:
        print(pool.width())
    """
    done = user.run("python", script(user, body), **counting(user))
    gpus, none, late, has_submitted, refused, failing, host, width = done.stdout.splitlines()
    assert "9 GPUs, but no host has more than 8" in gpus
    assert "1 GPUs, but no host has more than 0" in none
    assert "01:00:00 of time" in late
    assert has_submitted == "False"
    assert "BrokenExecutor SLURM refused the job: invalid partition" in refused
    assert "jobs keep failing" in failing
    assert "no module named cuda" in failing
    assert host == "node2"
    assert "this is a login node" in done.stderr
    assert int(width) <= 4
    lab.assert_clean()


def test_queued_jobs_are_cancelled_when_unneeded_or_exit_at_once_without_their_pool(lab):
    user = lab.up(1)
    blocker = user.run("sbatch", "--parsable", "--exclusive", "-o", "/dev/null", "--wrap", "sleep 1000").stdout.strip()
    limit = '[ -e refused ] || { touch refused; echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2; exit 1; }'
    variables = counting(user)
    user.write("bin/sbatch", f'#!/bin/sh\n{limit}\nexec {user.run("which", "sbatch").stdout.strip()} "$@"\n')
    body = """
    import psutil
    with Pool(scheduler="slurm", cfg={"cpus_per_task": 1}, max_hosts=3) as pool:
        futures = [pool.submit(note, "ran") for _ in range(5)]
        until(lambda: "wait in the queue" in pool.status().reason)
        wait_for("cancel")
        [future.cancel() for future in futures[1:]]
        wait_for("die")
        [child.kill() for child in psutil.Process().children()]
        os.kill(os.getpid(), signal.SIGKILL)
    """
    run = user.start("python", script(user, body), **variables)
    run.expect("the pool tries again later. SLURM refused the job: QOSMaxSubmitJobPerUserLimit")
    eventually(lambda: len(lab.jobs()) == 4)
    run.expect("wait in the queue")
    user.touch("cancel")
    eventually(lambda: len(lab.jobs()) == 2)
    user.touch("die")
    run.process.wait()
    (orphan,) = [line.split()[0] for line in lab.jobs() if "PENDING" in line]
    user.run("sh", "-c", "touch -d '1 minute ago' ~/.monarch/slurm/*/.leases/*")  # As after a wait in the queue.
    user.run("scancel", blocker)
    eventually(lambda: not lab.jobs())
    assert user.json("info", "--json", orphan)["reason"] == "its pool is gone"
    assert not (user.folder / "ran").exists()


def test_a_host_that_is_cut_off_kills_its_tasks_and_a_warned_task_saves_and_goes_on(lab):
    user = lab.up(2)
    body = """
    def work():
        def save(*_):
            note("checkpoint", "saved")
            sys.exit()

        signal.signal(signal.SIGUSR1, save)
        note("begun", socket.gethostname(), os.getpid())
        while not notes("checkpoint"):
            time.sleep(0.05)
        return len(notes("begun"))

    with Pool(scheduler="slurm", cfg={"cpus_per_task": 1}) as pool:
        print("runs:", pool.options(signal="USR1").submit(work).result())
    """
    run, begun = user.start("python", script(user, body)), lambda: notes(user.folder / "begun")
    ((cut, pid),) = eventually(begun)
    lab("cut", cut)
    eventually(lambda: len(begun()) == 2, 150)
    eventually(lambda: pid not in lab("on", cut, "ls", "/proc").split())
    lab("mend", cut)
    lab("run", "sbatch", "-p", "urgent", "-w", begun()[1][0], "--exclusive", "-o", "/dev/null", "--wrap", "true")
    assert "runs: 3" in run.finish()


def test_a_batch_run_that_keeps_results_goes_on_after_a_preemption_or_with_more_time(lab):
    user = lab.up(2)
    batch = "map", "-s", "slurm", "--batch", "-cfg", "cpus_per_task=1,time=1"
    assert "9 GPUs" in user.refused(*batch, "--gpus", 9, "--range", 1, "--", "true")
    user.write("long.sh", "#!/bin/sh\n[ ! -e saved ] || exit 0\ntrap 'sleep 1; touch saved; exit' USR1\ntouch begun\n")
    user.write("long.sh", (user.folder / "long.sh").read_text() + "while :; do sleep 0.1; done\n")
    user.monarch(
        *batch, "--sbatch=--nodelist=node1", "--signal", "USR1", "--results", "a", "--range", 1, "--", "./long.sh"
    )
    line = "echo {} $SLURM_RESTART_COUNT >>runs; sleep 16"
    user.monarch(
        *batch, "--sbatch=--nodelist=node2", "--time", "45s", "--results", "b", "--range", "1-2", "--", "sh", "-c", line
    )
    eventually((user.folder / "begun").exists)
    lab("run", "sbatch", "-p", "urgent", "-w", "node1", "--exclusive", "-o", "/dev/null", "--wrap", "true")
    eventually(lambda: not lab.jobs(), 200)
    assert [[row["status"] for row in table(user.folder / name / "tasks.csv")] for name in "ab"] == [["ok"], ["ok"] * 2]
    assert notes(user.folder / "runs") == [["1"], ["2", "1"]]
