"""What users ask for in SLURM's and TorchX's own words, and several jobs from one folder."""

import signal

import pytest
from shell import eventually

pytestmark = pytest.mark.slurm

EXPERIMENT = """
    described = job.SlurmJob({"a": 1}, job_name=sys.argv[1], exclusive=False, slurm_args=["#SBATCH -H  # For now."])
    hosts = described.state().a
    print("running", flush=True)
    wait_for(sys.argv[2])
    print("job", *ask(hosts, lambda: os.environ["SLURM_JOB_ID"]))
    if sys.argv[3:]:
        described.kill()
"""


def test_torchxs_section_and_slurms_spellings_reach_the_job_and_its_procs(lab):
    user = lab.up(2)
    user.write(".torchxconfig", "[slurm]\npartition = urgent\ncomment = project|7\n[monarch_slurm]\ngpus_per_node = 8")
    handle = user.monarch("create", "--mesh", "m:2", "-cfg", "gpus=6,hold=true")
    assert [lab.field(handle, name) for name in ("Partition", "Comment")] == ["urgent", "project|7"]
    assert [row["state"] for row in user.json("list", "--json")] == ["PENDING"]
    lab("run", "scontrol", "release", "1")
    script = user.script("""
        counts = [job.connect("1").m.gpus_per_host]
        for spelling in ({"gres": "gpu:2"}, {"slurm_args": ["--gres=gpu"]}):
            described = job.SlurmJob({"m": 2}, exclusive=False, **spelling)
            counts.append(job.job_loads(described.dumps()).state().m.gpus_per_host)
        print(*counts)
    """)
    assert user.run("python", script).stdout == "3 2 1\n"


def test_scripts_in_one_folder_spare_each_others_jobs_and_find_their_own(lab):
    user = lab.up(1)
    script = user.script(EXPERIMENT)
    first = user.start("python", script, "first", "go")
    first.expect("JobHeldUser")
    user.prefix[1:2] = ["on", "ctl"]  # A second login node, which cannot see the first one's processes.
    second = user.start("python", script, "second", "go")
    second.expect("JobHeldUser")
    user.prefix[1:3] = ["run"]
    killed = user.start("python", script, "third", "go")
    killed.expect("JobHeldUser")
    lab("run", "scontrol", "release", "1,2")
    user.write("go", "")
    assert first.finish().endswith("job 1\n") and second.finish().endswith("job 2\n")
    assert [user.run("python", script, name, ".").stdout for name in ("first", "second")] == [
        "running\njob 1\n",
        "running\njob 2\n",
    ]

    killed.process.kill()
    killed.finish(-signal.SIGKILL)
    user.start("python", script, "fourth", "go").expect("JobHeldUser")
    eventually(lambda: lab.jobs() == ["4 PENDING"])


def test_a_job_that_equal_scripts_share_ends_with_the_last_of_them(lab):
    user = lab.up(1)
    script = user.script(EXPERIMENT)
    runs = []
    for gate in ("never", "early", "late"):
        runs.append(user.start("python", script, "same", gate, "kill"))
        runs[-1].expect("JobHeldUser")
    starter, early, late = runs
    starter.process.send_signal(signal.SIGINT)
    starter.finish(-signal.SIGINT)
    lab("run", "scontrol", "release", "1")
    user.write("early", "")
    assert "another script uses slurm:///1" in early.finish()
    user.write("late", "")
    assert late.finish().endswith("job 1\n")
    lab.assert_clean()
