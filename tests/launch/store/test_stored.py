"""The store and the sbatch scripts of an earlier release."""

import json
import socket

import pytest
from shell import eventually
from stored import copy_store, text_of


def assert_shown_as_it_was(user, store, names):
    listed, expected = user.json("list", "--all", "--json"), json.loads(text_of("printed/list.json", store))
    assert [row | {"age": 0} for row in listed] == [row | {"age": 0} for row in expected if row["name"] in names]
    for name in {"nightly", "weekly"} & names:
        info = text_of(f"printed/info_{name}.json", store)
        assert user.json("info", name) == json.loads(info)
        assert user.run("monarch", "logs", name).stdout == text_of(f"printed/logs_{name}.txt", store)


@pytest.mark.quick
def test_a_local_server_is_listed_described_and_read(user):
    store = user.folder / "home/.monarch"
    copy_store(store, store)
    (store / "local_cwd" / "login").rename(machine := store / "local_cwd" / socket.gethostname())
    if not (store / "local_cwd" / "login").exists():
        (store / "local_cwd" / "login").symlink_to(machine)  # The record names its log by that path.
    assert_shown_as_it_was(user, store, {"nightly"})


def with_the_store(lab, user):
    store = lab.state / "home/user1/.monarch"
    copy_store(user.folder / "store", store)
    user.run("cp", "-r", "store", store)
    return store


@pytest.mark.slurm
def test_slurm_servers_are_listed_described_and_read(lab):
    user = lab.up(1)
    assert_shown_as_it_was(user, with_the_store(lab, user), {"nightly", "weekly", "sweep"})


@pytest.mark.slurm
def test_saved_sbatch_scripts_run_a_batch_job_and_a_server(lab):
    user = lab.up(2, conf="FirstJobId=3")
    store = with_the_store(lab, user)
    user.run("sbatch", user.write("batch.sbatch", text_of("sbatch/batch.sbatch", store)))
    assert "[job] trained on node1 node2" in user.monarch("logs", "-f", 3).splitlines()
    eventually(lambda: not lab.jobs())
    assert user.json("info", 3)["state"] == "SUCCEEDED"

    user.run("sbatch", user.write("server.sbatch", text_of("sbatch/server.sbatch", store)))
    info = user.json("info", "--wait", 4)
    assert (info["job_name"], info["meshes"]["trainers"]["hostnames"]) == ("saved", lab.nodes)
    (script,) = store.glob("code/*/work/train.py")
    assert "trained on node1 node2" in user.monarch("run", "--server", 4, script)
    user.monarch("kill", 4)
    lab.assert_clean()
