import threading

import psutil
import pytest
from kit import Probe, probes, procs, wait_for
from shell import eventually

from monarch_hpc import config
from monarch_hpc.actor import Actor, ActorError, SupervisionError, endpoint

pytestmark = pytest.mark.leak_check


class Counter(Probe):
    count = 0

    @endpoint
    def take(self, number, payload):
        assert number == self.count
        self.count += 1
        return self.count


def flood(mesh, size, count):
    """Send on a thread. Return it, and a list of the messages sent so far."""
    sent = []
    thread = threading.Thread(target=lambda: [sent.append(mesh.take.broadcast(i, bytes(size))) for i in range(count)])
    thread.start()
    return thread, sent


def stalled(sent):
    before = -1
    while before != (before := len(sent)):
        threading.Event().wait(1)
    return before


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize(("size", "count"), [(0, 20_000), (100_000, 400), (1 << 20, 60)])
def test_a_sender_waits_for_a_slow_actor_and_loses_nothing(tmp_path, workers, remote, size, count):
    config.configure(mailbox_bytes=4 << 20)
    mesh = (workers.attach(1).spawn_procs({"gpus": 2}) if remote else procs(gpus=2)).spawn("counter", Counter)
    mesh.run.call(int).get()
    mesh.slice(gpus=1).run.broadcast(wait_for, tmp_path / "go")
    thread, sent = flood(mesh, size, count)
    assert stalled(sent) * (size + 1024) < 12 << 20
    (tmp_path / "go").touch()
    thread.join()
    assert mesh.take.call(count, b"").get().values() == [count + 1] * 2


def test_a_waiting_sender_is_freed_when_the_actor_dies(tmp_path, faults):
    config.configure(mailbox_bytes=1 << 20)
    mesh = procs().spawn("counter", Counter)
    process = psutil.Process(mesh.run.call_one(lambda: psutil.Process().pid).get())
    mesh.run.broadcast(wait_for, tmp_path / "never")
    thread, sent = flood(mesh, 100_000, 100)
    assert stalled(sent) < 100
    process.kill()
    eventually(lambda: not thread.is_alive())
    with pytest.raises(SupervisionError):
        mesh.run.call_one(int).get()


def test_an_empty_mailbox_admits_any_one_message():
    config.configure(mailbox_bytes=1000)
    mesh = probes()
    assert [mesh.run.call_one(len, bytes(1 << 22)).get() for _ in range(3)] == [1 << 22] * 3


def test_an_actor_that_floods_itself_gets_an_error():
    class Looper(Actor):
        @endpoint
        def loop(self, me):
            while me is not None:
                me.sink.broadcast(bytes(100_000))

        @endpoint
        def sink(self, payload): ...

    config.configure(mailbox_bytes=1 << 20)
    mesh = procs().spawn("looper", Looper)
    with pytest.raises(ActorError, match="mailbox_bytes"):
        mesh.loop.call_one(mesh).get()


def test_a_message_over_the_limit_fails_at_once():
    mesh = probes()
    config.configure(codec_max_frame_length=1 << 20)
    with pytest.raises(ValueError, match="codec_max_frame_length"):
        mesh.run.call_one(len, bytes(2 << 20))
    assert mesh.run.call_one(int).get() == 0
