"""Actors that fail, and who hears of it."""

import asyncio
import os
import signal

import pytest
from kit import AsyncProbe, Probe, await_file, fail, note, notes, probes, procs, wait_for
from shell import eventually

from monarch_hpc.actor import Actor, ProcEvent, SupervisionError, context, endpoint, this_proc

pytestmark = [pytest.mark.leak_check, pytest.mark.quick]

PATH = f"<root>.<{__name__}.Fragile fragile{{'gpus': 1/2}}>"


def abort(*reason):
    context().actor_instance.abort(*reason)


class Fragile(Probe):
    def __init__(self, path, then=int):
        self.path = path
        then()

    @endpoint(explicit_response_port=True)
    def ported(self, port):
        raise KeyError("ported")

    def __cleanup__(self, exc):
        note(self.path, repr(exc))


@pytest.mark.parametrize(
    ("hurt", "cause"),
    [
        (lambda one: one.run.broadcast(fail, KeyError("cast")), "KeyError: 'cast'"),
        (lambda one: one.ported.call_one(), "KeyError: 'ported'"),
        (lambda one: one.run.call_one(fail, SystemExit("leaving")), "leaving"),
        (lambda one: one.run.call_one(abort, "bad state"), "bad state"),
        (lambda one: one.run.call_one(abort), "no reason provided"),
    ],
)
def test_an_actor_fails_alone(tmp_path, faults, hurt, cause):
    place, log = procs(gpus=2), tmp_path / "log"
    mesh, neighbour = place.spawn("fragile", Fragile, log), place.spawn("neighbour", Probe)
    victim = mesh.slice(gpus=1)
    victim.run.broadcast(wait_for, tmp_path / "go")
    first, queued = hurt(victim), victim.run.call_one(note, log, "queued")
    (tmp_path / "go").touch()
    report = f"The actor {PATH} and all its descendants have failed:"
    queued.exception()
    stranger = neighbour.slice(gpus=0).run.call_one(lambda: victim.run.call_one(int).exception())
    for error in (queued.exception(), (first or queued).exception(), mesh.run.call(int).exception(), stranger.get()):
        assert isinstance(error, SupervisionError)
        assert isinstance(error, RuntimeError)
        assert str(error).startswith("Endpoint call fragile.")
        assert f"() failed, {report}" in str(error)
        assert cause in str(error)
    assert mesh.slice(gpus=0).run.call_one(int).get() == 0
    assert neighbour.run.call(int).get().values() == place.spawn("new", Probe).run.call(int).get().values() == [0, 0]
    (failure,) = eventually(lambda: faults)
    assert (failure.mesh_name, failure.report().startswith(report)) == ("fragile", True)
    assert str(failure).startswith("MeshFailure(mesh_name=fragile, crashed_ranks=[1], event=")
    assert cause in str(failure)
    (cleaned,) = eventually(lambda: notes(log))
    assert cleaned not in ("None", "queued")


def test_an_error_in_init_fails_each_rank_with_no_cleanup(tmp_path, faults):
    place = procs(gpus=2)
    mesh = place.spawn("fragile", Fragile, tmp_path / "log", lambda: 1 / 0)
    eventually(lambda: len(faults) == 2)
    assert sorted(failure.crashed_ranks for failure in faults) == [[0], [1]]
    with pytest.raises(SupervisionError, match="ZeroDivisionError"):
        mesh.run.call(int).get()
    place.stop().get()
    assert not notes(tmp_path / "log")


class Parent(Actor):
    def __init__(self, verdict):
        self.verdict, self.log = verdict, []

    @endpoint
    def run(self, function):
        return function(self)

    def __supervise__(self, failure):
        self.log.append(failure.mesh_name)
        return self.verdict()


class AsyncParent(Actor):
    __init__ = Parent.__init__

    @endpoint
    async def run(self, function):
        return await result if asyncio.iscoroutine(result := function(self)) else result

    async def __supervise__(self, failure):
        self.log.append(failure.mesh_name)
        return await result if asyncio.iscoroutine(result := self.verdict()) else result


def lose_child(parent):
    this_proc().spawn("child", Probe).run.broadcast(abort, "first cause")


@pytest.mark.parametrize("kind", [Parent, AsyncParent])
def test_a_handled_failure_stops_at_the_owner(kind):
    parent = procs().spawn("parent", kind, lambda: True)
    parent.run.call_one(lose_child).get()
    assert eventually(lambda: parent.run.call_one(lambda self: self.log).get()) == ["child"]


@pytest.mark.parametrize("kind", [Parent, AsyncParent])
@pytest.mark.parametrize(
    ("verdict", "added"),
    [
        (bool, ""),
        (lambda: fail(KeyError("hook")), "KeyError: 'hook'"),
        (lambda: fail(asyncio.CancelledError()), "Cancel"),
    ],
)
def test_an_unhandled_failure_climbs(faults, kind, verdict, added):
    parent = procs().spawn("parent", kind, verdict)
    parent.run.broadcast(lose_child)
    (failure,) = eventually(lambda: faults)
    first = failure.report().partition("\n")[0]
    assert failure.mesh_name == "parent"
    assert first.endswith("parent>.<kit.Probe child> and all its descendants have failed:")
    assert "first cause" in failure.report()
    assert added in failure.report()
    with pytest.raises(SupervisionError, match="first cause"):
        parent.run.call_one(id).get()


def test_an_owner_with_no_hook_fails(faults):
    probes().run.broadcast(lambda: probes().run.broadcast(lose_child, None))
    (failure,) = eventually(lambda: faults)
    assert failure.report().partition("\n")[0].count("kit.Probe") == 3


def test_a_failure_is_queued_before_the_owners_call_raises_and_goes_first():
    def call_failing_child(self):
        self.log.append(type(probes().run.call_one(abort).exception()).__name__)

    parent = procs().spawn("parent", Parent, lambda: True)
    parent.run.broadcast(call_failing_child)
    assert parent.run.call_one(lambda self: self.log).get() == ["SupervisionError", "probe"]


def test_an_async_owner_supervises_while_it_awaits_and_serves_while_it_supervises(tmp_path):
    async def lose_and_wait(self):
        lose_child(self)
        while not self.log:
            await asyncio.sleep(0.01)

    async def hook():
        try:
            await await_file(tmp_path / "never")
        finally:
            note(tmp_path / "log", "cancelled")

    parent = procs().spawn("parent", AsyncParent, hook)
    parent.run.call_one(lose_and_wait).get()
    assert parent.run.call_one(lambda self: self.log).get() == ["child"]
    parent.stop().get()
    assert notes(tmp_path / "log") == ["cancelled"]


def test_a_stop_drops_pending_failures(tmp_path):
    def hold(self):
        probes().run.call_one(abort).exception()
        note(tmp_path / "log", "pending")
        wait_for(tmp_path / "go")

    parent = procs().spawn("parent", Parent, lambda: note(tmp_path / "log", "supervised"))
    parent.run.broadcast(hold)
    wait_for(tmp_path / "log")
    queued, stop = parent.run.call_one(id), parent.stop()
    queued.exception()
    (tmp_path / "go").touch()
    stop.get()
    assert notes(tmp_path / "log") == ["pending"]


def test_a_message_to_a_dead_actor_is_dropped(faults):
    class Sender(AsyncProbe):
        async def _handle_undeliverable_message(self, message):
            os.environ["RETURNED"] = f"{message.sender()}|{message.dest()}|{message.error_msg()}"

    class SyncSender(Probe):
        def _handle_undeliverable_message(self, message):
            os.environ["RETURNED"] = f"{message.sender()}|{message.dest()}|{message.error_msg()}"

    dead = procs().spawn("dead", Probe)
    dead.run.call_one(abort, "gone").exception()
    for kind in (Sender, SyncSender):
        sender = procs().spawn("sender", kind)
        sender.run.call_one(lambda: dead.run.broadcast(int)).get()
        origin, dest, error = eventually(lambda s=sender: s.run.call_one(os.getenv, "RETURNED").get()).split("|")
        assert ("sender" in origin, "dead" in dest, "gone" in error) == (True, True, True)
    assert len(faults) == 1


def test_a_monitor_turns_failures_into_events():
    async def watch():
        place = procs(gpus=2)
        events = await place.monitor()
        with pytest.raises(RuntimeError, match="user already registered a monitor for this proc mesh"):
            await place.monitor()
        mesh = place.spawn("probe", Probe)
        mesh.slice(gpus=1).run.broadcast(fail, KeyError("text"))
        crashed = await anext(events)
        os.kill(await mesh.slice(gpus=0).run.call_one(os.getpid), signal.SIGKILL)
        killed = await anext(events)
        await place.stop()
        return [crashed, killed, *[event async for event in events]]

    events = asyncio.run(watch())
    kinds = [(ProcEvent.Crashed, 1), (ProcEvent.Stopped, 0), (ProcEvent.Stopped, 1)]
    assert [(type(event), event[0]) for event in events] == kinds
    assert "KeyError: 'text'" in events[0].reason
    assert "SIGKILL" in events[1][1]
