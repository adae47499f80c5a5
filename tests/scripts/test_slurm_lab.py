"""The lab itself, on which the other tests rely."""

import os

import pytest

pytestmark = pytest.mark.slurm


def test_the_lab_binds_tasks_and_can_lose_its_controller_alone(lab):
    user = lab.up(1)
    asked = os.environ.get("SLURM_LAB_VERSION", "24.11")
    assert asked in ("{}.{:02}".format(*lab.version), "newest")
    assert user.run("srun", "env", "-u", "OMP_NUM_THREADS", "nproc").stdout == "1\n"

    def reaches(host, port):
        return user.run("ncat", "-z", "-w", 2, host, port, status=None).returncode == 0

    lab("cut", "ctl")
    assert lab("status").splitlines()[:3] == ["ctl cut", "login up", "node1 up"]
    assert (reaches("ctl", 6817), reaches("node1", 6818)) == (False, True)
    lab("mend", "ctl")
    assert user.run("srun", "hostname").stdout == "node1\n"
