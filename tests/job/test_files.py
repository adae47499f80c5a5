"""The job files of an earlier release."""

import json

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
