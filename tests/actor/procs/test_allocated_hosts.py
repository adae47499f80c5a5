"""A host mesh on an allocator takes all that any other does."""

import os
import pickle
import sys

import psutil
import pytest
from kit import Probe, ask

from monarch_hpc.actor import BootstrapCommand, HostMesh, Shape, Slice, default_bootstrap_cmd, this_host
from monarch_hpc.allocator import LocalAllocator, ProcessAllocator, RemoteAllocator, StaticRemoteAllocInitializer

pytestmark = [pytest.mark.leak_check, pytest.mark.quick]


def hosts_on(allocator, count=1):
    return HostMesh(Shape(["hosts"], Slice.new_row_major([count])), allocator)


def variables(place, *names):
    return ask(place, lambda: " ".join(os.environ.get(name, "-") for name in names))


def marked_python(sh, mark):
    return str(sh.write(mark, f'#!/bin/sh\nMARK={mark} exec {sys.executable} "$@"\n'))


@pytest.mark.parametrize("remote", [False, True])
def test_every_argument_of_spawn_procs_applies(workers, sh, remote):
    allocator = ProcessAllocator("monarch_bootstrap")
    if remote:
        allocator = RemoteAllocator("world", StaticRemoteAllocInitializer(workers.start()))
    core = max(os.sched_getaffinity(0))
    hosts = pickle.loads(pickle.dumps(hosts_on(allocator).with_python_executable(marked_python(sh, "chosen"))))
    place = hosts.spawn_procs(
        {"gpus": 2},
        bootstrap=lambda: os.environ.update(SET_UP="yes"),
        name="named",
        proc_bind=[{"cpus": str(core)}] * 2,
        bootstrap_command=lambda point: default_bootstrap_cmd().with_env({"GPU": str(point["gpus"])}),
    )
    assert variables(place, "MARK", "SET_UP", "GPU") == ["chosen yes 0", "chosen yes 1"]
    assert ask(place, lambda: os.sched_getaffinity(os.getpid())) == [{core}] * 2
    assert ask(place, lambda: psutil.Process().name()) == ["named/0", "named/1"]


def test_a_spawns_command_is_laid_over_the_allocators(sh):
    hosts = hosts_on(ProcessAllocator(marked_python(sh, "own"), envs={"A": "own", "B": "own"}))
    place = hosts.spawn_procs(bootstrap_command=default_bootstrap_cmd().with_env({"B": "given"}))
    assert variables(place, "MARK", "A", "B") == ["own own given"]
    other = hosts.with_python_executable(marked_python(sh, "other"))
    assert variables(other.spawn_procs(), "MARK", "A") == ["other own"]


def test_what_cannot_apply_is_refused_by_name():
    wrapped = hosts_on(ProcessAllocator("env", [sys.executable, "-m", "monarch_hpc.bootstrap_main"]))
    for hosts in (wrapped, hosts_on(LocalAllocator())):
        with pytest.raises(ValueError, match="with_python_executable"):
            hosts.with_python_executable(sys.executable).spawn_procs()
        with pytest.raises(ValueError, match="bootstrap_command"):
            hosts.spawn_procs(bootstrap_command=BootstrapCommand("nice"))
    with pytest.raises(ValueError, match="proc_bind"):
        hosts_on(LocalAllocator()).spawn_procs(proc_bind=[{"cpus": "0"}])


def test_stopping_the_hosts_stops_procs_in_this_process():
    hosts = hosts_on(LocalAllocator())
    probe = hosts.spawn_procs(name="named").spawn("probe", Probe)
    assert probe.run.call_one(os.getpid).get() == os.getpid()
    hosts.stop().get(60)
    with pytest.raises(RuntimeError, match="stopped"):
        probe.run.call_one(os.getpid).get()


def test_a_slice_keeps_its_hosts(workers):
    urls = [workers.start(WORKER=name) for name in "ab"]
    hosts = hosts_on(RemoteAllocator("world", StaticRemoteAllocInitializer(*urls)), 2)
    assert variables(hosts.slice(hosts=1).spawn_procs(), "WORKER") == ["b"]
    assert hosts.cpus_per_host == this_host().cpus_per_host
