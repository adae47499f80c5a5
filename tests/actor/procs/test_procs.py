import os
import pickle
import sys

import pytest
from kit import Probe, ask, fail, note, notes, probes, procs, wait_for

from monarch_hpc import actor_mesh, config
from monarch_hpc import proc_mesh as old_proc_mesh
from monarch_hpc.actor import (
    Actor,
    ActorError,
    ActorMesh,
    BootstrapCommand,
    SupervisionError,
    default_bootstrap_cmd,
    local_proc_mesh,
    proc_mesh,
    this_host,
    this_proc,
)

pytestmark = [pytest.mark.leak_check, pytest.mark.quick]


def test_procs_are_new_processes_with_the_host_dimensions_first(workers):
    hosts = workers.attach(2)
    place = hosts.spawn_procs({"a": 1, "b": 2})
    assert list(place.sizes.items()) == [("hosts", 2), ("a", 1), ("b", 2)]
    assert len({os.getpid(), *ask(place, os.getpid), *ask(hosts.spawn_procs(), os.getpid)}) == 7
    assert hosts.is_fake_in_process is False
    with pytest.raises(ValueError, match="hosts"):
        hosts.spawn_procs({"hosts": 2})


@pytest.mark.parametrize("per_host", [{"gpus": 0}, {"gpus": "2"}, {"gpus": 10**9}, 4])
def test_a_senseless_size_is_refused(per_host):
    with pytest.raises((ValueError, TypeError), match=r"size|limit"):
        this_host().spawn_procs(per_host)


def test_a_proc_inherits_the_environment_and_settings_as_of_the_call(monkeypatch):
    monkeypatch.setenv("COLOUR", "red")
    with config.configured(tail_log_lines=3):
        place = procs()
    monkeypatch.setenv("COLOUR", "blue")
    assert ask(place, lambda: (os.environ["COLOUR"], config.get_runtime_config()["tail_log_lines"])) == [("red", 3)]
    assert ask(procs(), os.getenv, "COLOUR") == ["blue"]


def test_bootstrap_runs_before_any_actor_and_may_call_actors():
    helper = probes()

    def prepare():
        os.environ["FOUND"] = helper.run.call_one(str, 1).get() + ask(this_proc(), str, 2)[0]

    async def prepare_async():
        os.environ["FOUND"] = await helper.run.call_one(str, 3)

    assert ask(this_host().spawn_procs({"gpus": 2}, prepare), os.getenv, "FOUND") == ["12", "12"]
    assert ask(this_host().spawn_procs(bootstrap=prepare_async), os.getenv, "FOUND") == ["3"]


def test_an_error_in_bootstrap_is_no_fault():
    place = this_host().spawn_procs(bootstrap=lambda: fail(KeyError("no data")))
    with pytest.raises(ActorError, match="no data"):
        place.initialized.get()
    with pytest.raises(SupervisionError, match="no data"):
        ask(place, int)


def test_a_proc_that_dies_at_its_start(faults):
    with pytest.raises(SupervisionError, match="exited with status 7"):
        this_host().spawn_procs(bootstrap=lambda: os._exit(7)).initialized.get()
    with pytest.raises(SupervisionError, match="/no/python"):
        this_host().with_python_executable("/no/python").spawn_procs().initialized.get()


def test_a_mesh_is_usable_and_picklable_before_it_is_ready(tmp_path):
    place = this_host().spawn_procs(bootstrap=lambda: wait_for(tmp_path / "go"))
    future = pickle.loads(pickle.dumps(place.spawn("probe", Probe))).run.call_one(int, "1")
    assert not place.initialized.done()
    (tmp_path / "go").touch()
    assert future.get() == 1


def test_actors_are_initialized_before_their_init_ends(tmp_path):
    class Slow(Actor):
        def __init__(self):
            wait_for(tmp_path / "go")

    assert procs().spawn("slow", Slow).initialized.get() is None
    (tmp_path / "go").touch()


def test_proc_bind():
    cores = sorted(os.sched_getaffinity(0))
    bind = [{"cpus": str(cores[0])}, {"cpus": f"{cores[-1]}-{cores[-1]}"}, {"cpunodebind": "0"}]
    first, last, node = ask(this_host().spawn_procs({"gpus": 3}, proc_bind=bind), os.sched_getaffinity, 0)
    assert (first, last) == ({cores[0]}, {cores[-1]})
    assert node <= set(cores)
    place = this_host().spawn_procs(proc_bind=bind[:1])
    assert [ask(place, os.sched_getaffinity, 0) for _ in range(2)] == [[{cores[0]}]] * 2  # On two threads.
    with pytest.raises(ValueError, match=r"proc_bind length \(1\) must equal procs_per_host \(4\)"):
        this_host().spawn_procs({"gpus": 4}, proc_bind=bind[:1])


def test_bootstrap_commands(monkeypatch):
    monkeypatch.setenv("GONE", "here")
    usual = default_bootstrap_cmd()
    changed = usual.with_env({"GONE": None, "NEW": "1"})
    assert (usual.env, changed.env) == ({}, {"GONE": None, "NEW": "1"})

    def read():
        return [os.getenv(name) for name in ("GONE", "NEW")]

    def wrapped(point):
        return BootstrapCommand("env", None, [f"NEW={point.rank}", usual.program, *usual.args], {})

    bare = BootstrapCommand(usual.program, usual.arg0, usual.args, {"NEW": "2"}, inherit_env=False)
    assert ask(this_host().spawn_procs(bootstrap_command=changed), read) == [[None, "1"]]
    assert ask(this_host().spawn_procs({"gpus": 2}, bootstrap_command=wrapped), read) == [["here", "0"], ["here", "1"]]
    assert ask(this_host().spawn_procs(bootstrap_command=bare), read) == [[None, "2"]]


def test_another_python_starts_procs_and_their_procs(sh, tmp_path):
    python = sh.write("python", f'#!/bin/sh\necho ran >> {tmp_path}/runs\nexec {sys.executable} "$@"\n')
    place = this_host().with_python_executable(python).spawn_procs({"gpus": 2}).get()
    assert len(notes(tmp_path / "runs")) == 2
    ask(place.slice(gpus=0), lambda: procs().initialized.get())
    assert len(notes(tmp_path / "runs")) == 3


def test_the_host_of_a_proc(workers):
    place = workers.attach(2).spawn_procs()
    neighbour = place.slice(hosts=1).host_mesh.spawn_procs()
    assert ask(neighbour, os.getppid) == ask(place, os.getppid)[1:]


def test_actors_spawn_procs_on_hosts_that_they_are_sent(workers):
    hosts = workers.attach(2)
    assert len(set(ask(procs(), lambda: ask(hosts.spawn_procs({"gpus": 2}), os.getpid))[0])) == 4


def test_the_older_names(tmp_path):
    assert actor_mesh.ActorMeshRef is ActorMesh
    assert old_proc_mesh.proc_mesh is proc_mesh
    place = proc_mesh(gpus=1, hosts=2, env={"COLOUR": "red"}, setup=lambda: note(tmp_path / "setup", 1))
    assert (place.sizes, ask(place, os.getenv, "COLOUR")) == ({"hosts": 2, "gpus": 1}, ["red", "red"])
    assert len(notes(tmp_path / "setup")) == 2
    assert ask(local_proc_mesh(gpus=2), os.getpid) == [os.getpid()] * 2


@pytest.mark.parametrize(("visible", "count"), [("", 1), ("3,5", 2)])
def test_by_default_there_is_a_proc_per_visible_gpu(monkeypatch, visible, count):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert proc_mesh().sizes == local_proc_mesh().sizes == {"hosts": 1, "gpus": count}


def test_meshes_describe_themselves():
    place = procs(gpus=2)
    probe = place.spawn("probe", Probe)
    for mesh in (place, probe, probe.run, probe.run.call(int).get()):
        assert "gpus" in repr(mesh)
