"""The job files of an earlier release."""

import json
import shutil

import pytest
from stored import STORED

from monarch_hpc import job

pytestmark = pytest.mark.quick

SLURM = {"job_name": "sweep", "time_limit": "10", "slurm_args": ["--nice=1"], "python_exe": "/srv/venv/bin/python"}


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("slurm_job", lambda: job.SlurmJob({"trainers": 1, "graders": 1}, **SLURM)),
        ("process_job", lambda: job.ProcessJob({"trainers": 2}, env={"COLOUR": "red"})),
        ("local_job", lambda: job.LocalJob(["trainers"])),
    ],
)
def test_a_stored_job_equals_the_same_job_of_today(name, make):
    """Or a rerun after an upgrade would replace its live job, and wait in the queue again."""
    path = STORED / "jobs" / f"{name}.json"
    stored, loaded, fresh = json.loads(path.read_text()), job.job_load(path), make()
    content = json.loads(loaded.dumps())
    assert type(loaded) is type(fresh)
    assert content == json.loads(fresh.dumps()) | {"handle": stored["handle"]}
    assert content | {"spec": {key: content["spec"][key] for key in stored["spec"]}} == stored  # It may gain arguments.
    assert job.job_loads(path.read_bytes()).dumps() == loaded.dumps()


def test_a_stored_directory_keeps_its_context_and_its_jobs(user):
    shutil.copytree(STORED / "directory", user.folder / ".monarch")
    (user.folder / ".monarch/contexts/other/applied.json").chmod(0o644)
    user.write("home/.monarch/key", "0" * 64).chmod(0o600)
    shutil.copy(STORED / "jobs/own_jobs.txt", user.folder / "own_jobs.py")
    script = user.script("""
        own, served = (job.job_load(f"{sys.argv[1]}/{name}_job.json") for name in ("own", "spmd"))
        print(type(own).__name__, own.queue, own.active, type(job.load_current_job()).__name__)
        served.run_spmd()
        served.kill()
    """)
    user.write("train.py", "import sys; print(*sys.argv)")
    assert user.run("python", script, STORED / "jobs").stdout == "Own short False Own\n[workers 0] train.py --lr 3\n"
    assert user.run("monarch", "context", "ls").stdout == "  default\n* other\n"
