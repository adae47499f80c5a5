"""Shortages, cleaners and churn: nothing wedges, and nothing piles up."""

import asyncio
import contextlib
import functools
import os
import pickle
import resource
import signal
import sys
import time

import psutil
import pytest
from kit import Probe, note, notes, probes, procs, wait_for
from shell import alive, eventually

from monarch_hpc import config
from monarch_hpc.actor import (
    Actor,
    ActorError,
    CallCancelled,
    Channel,
    SupervisionError,
    concurrent_endpoint,
    endpoint,
)

pytestmark = pytest.mark.leak_check

LEAKED = []


def large(size=1 << 20):
    """Return a value that travels in shared memory."""
    return pickle.PickleBuffer(bytearray(size))


def leak():
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
    with contextlib.suppress(OSError):
        while True:
            LEAKED.append(os.open("/", os.O_PATH))


@pytest.mark.quick
def test_a_proc_with_no_descriptors_still_talks(faults):
    place, stranger = procs(), probes()
    probe = place.spawn("probe", Probe)
    probe.run.call_one(lambda: stranger and None).get()
    probe.run.call_one(leak).get()
    for _ in range(20):
        assert probe.run.call_one(len, large()).get() == 1 << 20
    assert probe.run.call_one(lambda: stranger.run.broadcast(note, os.devnull, 1)).get() is None
    with pytest.raises(ActorError, match="Too many open files"):
        probe.run.call_one(large).get()
    with pytest.raises(SupervisionError, match="Too many open files"):
        place.spawn("late", Probe).run.call_one(int).get()
    probe.run.call_one(lambda: [os.close(fd) for fd in LEAKED]).get()
    assert probe.run.call_one(lambda: len(stranger.run.call_one(large).get())).get() == 1 << 20


def test_all_goes_on_after_the_temp_folder_is_emptied(sh):
    script = sh.script("""
        import pickle, shutil, tempfile
        from monarch_hpc.actor import this_host

        def start():
            return this_host().spawn_procs().spawn("probe", Probe).get()

        first, second, data = start(), start(), bytearray(1 << 20)
        (folder,) = Path(tempfile.gettempdir()).iterdir()
        shutil.rmtree(folder)
        echo = lambda: len(second.run.call_one(lambda data=data: pickle.PickleBuffer(data)).get())
        print(first.run.call_one(echo).get(), start().run.call_one(echo).get(), oct(folder.stat().st_mode)[-3:])
    """)
    os.mkdir(temp := f"/tmp/monarch-test-{os.urandom(6).hex()}")
    assert sh.run(sys.executable, script, TMPDIR=temp).stdout == "1048576 1048576 700\n"
    os.rmdir(temp)


def test_actors_import_parts_of_a_package_at_once(tmp_path, monkeypatch):
    (package := tmp_path / "slow").mkdir()
    began = tmp_path / "began"
    (package / "__init__.py").write_text(
        f"import time\nopen({str(began)!r}, 'w')\ntime.sleep(0.5)\nfrom slow.part import X"
    )
    (package / "part.py").write_text("import slow\nX = 1")
    (package / "other.py").write_text("from slow import X")
    monkeypatch.syspath_prepend(tmp_path)
    place = procs()

    def load(name):
        if name != "slow":
            wait_for(began)
        return __import__(name, fromlist=["X"]).X

    calls = [place.spawn("probe", Probe).run.call_one(load, name) for name in ("slow", "slow.part", "slow.other")]
    assert [call.get() for call in calls] == [1, 1, 1]


@pytest.mark.quick
def test_a_dead_actor_takes_any_number_of_broadcasts():
    config.configure(mailbox_bytes=10_000)
    dead = probes()
    dead.stop().get()
    assert probes().run.call_one(lambda: len([dead.run.broadcast(int) for _ in range(2000)])).get() == 2000


def test_a_call_to_an_actor_that_ended_long_ago_is_refused():
    place = procs()
    old = place.spawn("old", Probe)
    old.stop().get()
    for _ in range(140):
        place.spawn("later", Probe).stop().get()
    assert "ended long ago" in probes().run.call_one(lambda: str(old.run.call_one(int).exception())).get()


def test_ended_actors_leave_little_behind(sh):
    script = sh.script("""
        import gc, tracemalloc
        from monarch_hpc.actor import get_or_spawn_controller, this_host

        def traced():
            tracemalloc.start()
            gc.collect()
            return tracemalloc.get_traced_memory()[0]

        def after(count):
            for _ in range(count):
                get_or_spawn_controller("registry", Probe).get()
                actor = place.spawn("episode", Probe)
                caller.run.call_one(lambda actor=actor: actor.run.call_one(int).get()).get()
                actor.stop().get()
            time.sleep(1.2)  # For the last timers.
            return [traced(), meter.run.call_one(traced).get(), caller.run.call_one(traced).get()]

        place = this_host().spawn_procs()
        meter, caller = place.spawn("meter", Probe), this_host().spawn_procs().spawn("caller", Probe)
        after(0)
        print(max(new - old for old, new in zip(after(140), after(150))) // 150)
    """)
    assert int(sh.run(sys.executable, script).stdout) < 800


@pytest.mark.quick
def test_a_full_channel_pauses_its_sender(tmp_path):
    config.configure(mailbox_bytes=100_000)
    (port, receiver), (other, beside) = Channel.open(), Channel.open()

    def stream():
        for number in range(300):
            port.send((number, bytes(10_000)))
            note(tmp_path / "sent", number)

    place = procs()
    streaming = place.spawn("loader", Probe).run.call_one(stream)
    eventually(lambda: len(notes(tmp_path / "sent")) >= 9)
    place.spawn("other", Probe).run.call_one(other.send, "not held up").get()
    assert beside.recv().get() == "not held up"
    time.sleep(0.3)
    assert len(notes(tmp_path / "sent")) < 30
    assert [receiver.recv().get()[0] for _ in range(300)] == list(range(300))
    streaming.get()


def test_a_reader_that_waits_for_the_sender_or_is_gone_holds_it_up_no_longer():
    config.configure(mailbox_bytes=100_000)
    probe, (port, receiver) = probes(), Channel.open()

    def stream():
        return len([port.send(bytes(10_000)) for _ in range(100)])

    assert probe.run.call_one(stream).get() == 100
    assert len([receiver.recv().get() for _ in range(100)]) == 100
    streaming = probe.run.call_one(stream)
    receiver.recv().get()
    del receiver
    eventually(streaming.done)


def test_messages_from_a_signal_handler_arrive():
    (port, receiver), sink = Channel.open(), probes()

    def stream():
        beats, count = [], 0

        def beat(*_):
            beats.append(port.send("beat") or sink.run.broadcast(int))
            signal.setitimer(signal.ITIMER_REAL, 0.0003 * (len(beats) < 300))

        signal.signal(signal.SIGALRM, beat)
        beat()
        while len(beats) < 300:
            count += not port.send("item")
        sink.run.call_one(int).get()
        return count

    count = probes().run.call_one(stream).get()
    assert [receiver.recv().get(60) for _ in range(count + 300)].count("beat") == 300


@pytest.mark.parametrize("is_in_band", [False, True])
def test_a_stopped_procs_large_reply_arrives(workers, tmp_path, is_in_band):
    place, size = workers.attach(1).spawn_procs(), 200 << 20

    def state():
        note(tmp_path / "began", 1)
        time.sleep(0.2)
        return bytes(size) if is_in_band else large(size)

    reply = place.spawn("probe", Probe).run.call_one(state)
    wait_for(tmp_path / "began")
    place.stop().get()
    assert len(reply.get()) == size


def test_an_actor_may_cancel_all_its_tasks_or_stop_its_loop():
    class Prefetcher(Actor):
        @concurrent_endpoint
        async def fetch(self):
            await asyncio.Event().wait()

        @concurrent_endpoint
        async def reset(self):
            await asyncio.sleep(0.05)
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
            asyncio.get_running_loop().stop()
            return "reset"

    mesh = procs().spawn("prefetcher", Prefetcher)
    fetching = mesh.fetch.call_one()
    assert [mesh.reset.call_one().get() for _ in range(2)] == ["reset"] * 2
    assert type(fetching.exception()) is CallCancelled


@pytest.mark.quick
def test_decorated_async_methods():
    def wrapping(method):
        return functools.wraps(method)(lambda *args: method(*args))

    def hiding(method):
        return lambda *args: method(*args)

    def running(method):
        return functools.wraps(method)(lambda *args: asyncio.run(method(*args)))

    for decorator, marker in (wrapping, concurrent_endpoint), (hiding, endpoint), (running, endpoint):

        class Judge(Actor):
            @marker
            @decorator
            async def score(self):
                return await asyncio.sleep(0, "scored")

        assert procs().spawn("judge", Judge).score.call_one().get() == "scored"
    with pytest.raises(ActorError, match="returned a coroutine"):
        probes().run.call_one(asyncio.sleep, 0).get()


def test_a_large_cast_may_overtake_the_table_of_its_group(workers):
    place = workers.attach(2).spawn_procs().get()
    children = [child for child in psutil.Process().children() if child.name() == "monarch-daemon" and alive(child.pid)]
    (daemon,) = [child for child in children if "runtime.daemon_main" in " ".join(child.cmdline())]
    daemon.suspend()  # It then finds both at once, and reads its fd socket first.
    try:
        call = place.spawn("probe", Probe).run.call(len, large())
    finally:
        daemon.resume()
    assert call.get(60).values() == [1 << 20] * 2
