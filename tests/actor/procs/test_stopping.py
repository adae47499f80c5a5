import asyncio
import atexit
import gc
import os
import pickle
import signal
import subprocess
import sys
import threading

import pytest
from kit import AsyncProbe, Probe, await_file, note, notes, probes, procs, wait_for
from shell import alive, eventually

from monarch_hpc import config
from monarch_hpc.actor import Actor, SupervisionError, concurrent_endpoint, context, endpoint, shutdown_context

pytestmark = pytest.mark.leak_check


class Tidy(Probe):
    def __init__(self, path, then=None):
        self.path, self.then = path, then

    def __cleanup__(self, exc):
        note(self.path, f"cleanup {exc!r}")
        if self.then:
            self.then()


def test_stop_finishes_the_running_call_and_drops_the_queue(tmp_path):
    log, place = tmp_path / "log", procs()
    mesh = place.spawn("tidy", Tidy, log)
    running = mesh.run.call_one(lambda: note(log, "began") or wait_for(tmp_path / "go") or "finished")
    wait_for(log)
    queued, stop = mesh.run.call_one(note, log, "queued"), mesh.stop("enough")
    with pytest.raises(SupervisionError, match="stopped: enough"):
        queued.get()
    assert not stop.done()
    (tmp_path / "go").touch()
    assert (running.get(), stop.get(), mesh.stop().get()) == ("finished", None, None)
    assert notes(log) == ["began", "cleanup None"]
    with pytest.raises(SupervisionError, match="stopped"):
        mesh.run.call_one(int).get()


def test_stop_cancels_async_endpoints_and_waits_for_them(tmp_path):
    log = tmp_path / "log"

    class Sleeper(Actor):
        async def sleep(self):
            try:
                note(log, "began")
                await asyncio.Event().wait()
            finally:
                await asyncio.sleep(0.05)
                note(log, "cancelled")

        @concurrent_endpoint
        async def beside(self):
            await self.sleep()

        @endpoint
        async def alone(self):
            await self.sleep()

        async def __cleanup__(self, exc):
            note(log, "cleanup")

    mesh = procs().spawn("sleeper", Sleeper)
    futures = [mesh.beside.call_one(), mesh.alone.call_one()]
    eventually(lambda: len(notes(log)) == 2)
    mesh.stop().get()
    assert notes(log)[2:] == ["cancelled", "cancelled", "cleanup"]
    assert all(isinstance(future.exception(), SupervisionError) for future in futures)


def test_stop_resolves_for_a_stuck_actor_and_a_failing_cleanup(tmp_path):
    class Stuck(Actor):
        def __init__(self):
            threading.Event().wait()

    place = procs()
    assert place.spawn("tidy", Tidy, tmp_path / "log", lambda: 1 / 0).get().stop().get() is None
    config.configure(stop_actor_timeout="200ms")
    assert place.spawn("stuck", Stuck).get().stop().get() is None


def test_cleanup_may_call_other_actors(tmp_path):
    other = probes()
    mesh = procs().spawn("tidy", Tidy, tmp_path / "log", lambda: other.run.call(note, tmp_path / "log", "told").get())
    mesh.run.call(int).get()
    mesh.stop().get()
    assert notes(tmp_path / "log") == ["cleanup None", "told"]


def test_an_actor_stops_itself_with_no_fault(tmp_path):
    mesh = procs().spawn("tidy", Tidy, tmp_path / "log")
    assert mesh.run.call_one(lambda: context().actor_instance.stop("done") or "last").get() == "last"
    with pytest.raises(SupervisionError, match="done"):
        mesh.run.call_one(int).get()
    assert eventually(lambda: notes(tmp_path / "log")) == ["cleanup None"]


def test_only_the_original_handle_stops_a_mesh(workers):
    hosts = workers.attach(1)
    place = hosts.spawn_procs()
    probe = place.spawn("probe", Probe)
    for mesh, error in ((hosts, RuntimeError), (place, ValueError), (probe, RuntimeError)):
        for other in (mesh.slice(hosts=0), pickle.loads(pickle.dumps(mesh))):
            future = other.stop()
            assert type(future.exception()) is error
    assert probe.run.call_one(int).get() == 0


def test_stopped_procs_exit_as_python_does(tmp_path):
    log = tmp_path / "log"
    (tmp_path / "held.py").write_text(
        f"import os\nclass Held:\n    def __del__(self, fd=os.open({str(log)!r}, os.O_WRONLY | os.O_APPEND), "
        "write=os.write):\n        write(fd, b'finalizer')\nheld = Held()\n"
    )
    log.touch()

    def prepare():
        atexit.register(note, log, "atexit")
        sys.path.append(str(tmp_path))
        __import__("held")
        return os.getpid()

    place = procs()
    pid = place.spawn("tidy", Tidy, log).run.call_one(prepare).get()
    assert (place.stop().get(), place.stop().get()) == (None, None)
    assert not alive(pid)
    assert notes(log) == ["cleanup None", "atexit", "finalizer"]
    with pytest.raises(RuntimeError, match="`ProcMesh` has already been stopped"):
        place.spawn("late", Probe).initialized.get()


def test_a_proc_that_will_not_exit_is_killed():
    config.configure(mesh_terminate_timeout="300ms")
    place = procs()
    pid = place.spawn("probe", Probe).run.call_one(lambda: atexit.register(signal.pause) and os.getpid()).get()
    place.stop().get()
    assert not alive(pid)


def test_the_children_of_a_proc_end_with_it():
    def start_children():
        stubborn = ["sh", "-c", "trap '' TERM; exec sleep 600"]
        return [subprocess.Popen(stubborn, start_new_session=apart).pid for apart in (False, True)]

    place, other = procs(), probes()
    theirs = other.run.call_one(start_children).get()
    pids = place.spawn("probe", Probe).run.call_one(start_children).get()
    place.stop().get()
    eventually(lambda: not any(map(alive, pids)))
    assert all(map(alive, theirs))


@pytest.mark.parametrize("end", ["stop", "abort", "kill"])
def test_what_an_owner_owns_ends_with_it(faults, end):
    borrowed = procs()
    neighbour = borrowed.spawn("neighbour", Probe)

    def grandchild():
        return probes().run.call_one(os.getpid).get()

    def build():
        child = probes()
        guest = borrowed.spawn("guest", Probe)
        return guest.get(), [child.run.call_one(os.getpid).get(), child.run.call_one(grandchild).get()], os.getpid()

    owner = probes()
    guest, pids, pid = owner.run.call_one(build).get()
    if end == "stop":
        owner.stop()
    elif end == "abort":
        owner.run.broadcast(lambda: context().actor_instance.abort())
    else:
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: not any(map(alive, pids)))
    assert "stopped" in str(eventually(lambda: guest.run.call_one(int).exception()))
    assert neighbour.run.call_one(int).get() == 0
    assert len(faults) == (end != "stop")


def test_dropping_a_reference_stops_nothing():
    parcel = pickle.dumps(probes())
    gc.collect()
    assert pickle.loads(parcel).run.call_one(int).get() == 0


def test_a_host_mesh_stops_only_its_own_procs_and_shutdown_ends_the_workers(workers):
    hosts = workers.attach(1)
    mine, other = (place.spawn_procs().spawn("probe", Probe) for place in (hosts, pickle.loads(pickle.dumps(hosts))))
    pid = mine.run.call_one(os.getpid).get()
    hosts.stop().get()
    assert not alive(pid)
    assert other.run.call_one(int).get() == 0
    assert hosts.spawn_procs().initialized.get()
    hosts.shutdown().get()
    assert workers.processes[0].wait(30) == 0
    for late in (hosts.spawn_procs, hosts.shutdown):
        with pytest.raises(RuntimeError, match="HostMesh has already been shut down"):
            late()


def test_async_with(workers):
    async def use():
        async with hosts:
            async with hosts.spawn_procs() as place:
                pid = await place.spawn("probe", AsyncProbe).run.call_one(os.getpid)
            assert not alive(pid)

    hosts = workers.attach(1)
    asyncio.run(use())
    assert workers.processes[0].wait(30) == 0


def test_shutdown_context_stops_all(tmp_path):
    mesh = probes(AsyncProbe, gpus=2)
    pids = mesh.run.call(os.getpid).get().values()
    mesh.run.call(await_file, tmp_path / "never")
    shutdown_context().get()
    assert not any(map(alive, pids))
