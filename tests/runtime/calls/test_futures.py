import asyncio
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from kit import AsyncProbe, Probe, await_file, fail, note, notes, probes, procs, wait_for
from shell import eventually

from monarch_hpc.actor import (
    Actor,
    ActorError,
    CallCancelled,
    DeadlockError,
    Future,
    concurrent_endpoint,
    endpoint,
    returns_future,
    this_host,
)

pytestmark = [pytest.mark.leak_check, pytest.mark.quick]


def test_an_outcome_can_be_read_again_in_any_style():
    probe = probes()
    good, bad = probe.run.call_one(lambda: [1]), probe.run.call_one(fail, KeyError("k"))

    async def read():
        return [await good, await good.as_asyncio(), *await asyncio.gather(good, asyncio.ensure_future(good))]

    assert isinstance(good, Future)
    assert [good.get(), good.result(60), *asyncio.run(read()), *asyncio.run(read())] == [[1]] * 10
    assert good.exception() is None
    for _ in range(2):
        assert isinstance(bad.exception(), ActorError)
        with pytest.raises(ActorError):
            bad.get()


def test_many_threads_wait_on_one_future(tmp_path):
    future = probes().run.call_one(lambda: wait_for(tmp_path / "go") or 7)
    with ThreadPoolExecutor(4) as pool:
        waits = [pool.submit(future.get) for _ in range(4)]
        (tmp_path / "go").touch()
        assert [wait.result() for wait in waits] == [7] * 4


def test_a_timeout_or_a_cancelled_waiter_spoils_nothing(tmp_path):
    future = probes().run.call_one(lambda: wait_for(tmp_path / "go") or 7)
    for wait in (future.get, future.result, future.exception):
        with pytest.raises(TimeoutError):
            wait(0.01)
    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(asyncio.wait_for(future, 0.01))
    (tmp_path / "go").touch()
    assert future.get() == 7


def test_a_timeout_names_the_late_ranks_and_what_they_run(tmp_path):
    mesh = probes(AsyncProbe, gpus=3)
    mesh.slice(gpus=slice(1, 3)).run.broadcast(lambda: note(tmp_path / "began", 1) or await_file(tmp_path / "go"))
    eventually(lambda: len(notes(tmp_path / "began")) == 2)
    future = mesh.run.call(int)
    mesh.slice(gpus=0).run.call_one(int).get()
    with pytest.raises(TimeoutError) as caught:
        future.get(0.2)
    for part in ("probe.run", "ranks 1-2", "running run", "@concurrent_endpoint"):
        assert part in str(caught.value).replace("Ranks", "ranks")


def test_get_in_a_running_loop_warns_but_not_in_a_sync_actor():
    probe = probes()

    async def block():
        return probe.run.call_one(int, "3").get()

    with pytest.warns(UserWarning, match="active event loop"):
        assert asyncio.run(block()) == 3

    def quietly():
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            return probe.run.call_one(int, "4").get()

    assert probes().run.call_one(quietly).get() == 4


def test_work_starts_though_the_future_is_dropped(tmp_path):
    probes().run.call_one((tmp_path / "ran").touch)
    assert eventually((tmp_path / "ran").exists)


def test_returns_future_runs_its_body_once_when_first_waited_for():
    runs = []

    @returns_future
    async def double(x):
        runs.append(x)
        return 2 * x

    async def read(future):
        return await future

    future = double(4)
    assert not runs
    assert (future.get(), asyncio.run(read(future)), runs) == (8, 8, [4])


def test_meshes_can_be_awaited():
    class Store(Actor):
        @endpoint
        def get(self):
            return "mine"

    async def spawn():
        hosts = await this_host()
        mesh = await hosts.spawn_procs()
        return mesh, await mesh.spawn("probe", Probe)

    mesh, probe = asyncio.run(spawn())
    assert mesh.get() is mesh
    assert probe.get() is probe
    assert (this_host().initialized.get(), mesh.initialized.get(), probe.initialized.get()) == (True, True, None)
    assert mesh.spawn("store", Store).get.call_one().get() == "mine"


def test_cancel_drops_a_queued_call(tmp_path):
    probe = probes()
    running = probe.run.call_one(wait_for, tmp_path / "go")
    queued = probe.run.call_one(note, tmp_path / "log", "ran")
    queued.cancel()
    with pytest.raises(CallCancelled):
        queued.get()
    (tmp_path / "go").touch()
    running.get()
    assert probe.run.call_one(notes, tmp_path / "log").get() == []


@pytest.mark.parametrize(("kind", "wait"), [(Probe, wait_for), (AsyncProbe, await_file)])
def test_cancel_ends_a_running_call_and_the_actor_lives(tmp_path, kind, wait):
    probe = probes(kind)
    future = probe.run.call_one(lambda: note(tmp_path / "began", 1) or wait(tmp_path / "never"))
    wait_for(tmp_path / "began")
    future.cancel(interrupt=kind is Probe)
    with pytest.raises(CallCancelled):
        future.get()
    assert probe.run.call_one(int, "5").get() == 5


class Caller(Actor):
    @endpoint
    async def ask(self, first, *others):
        return await first.ask.call_one(*others) if first is not None else "end"

    @concurrent_endpoint
    async def ask_freely(self, me):
        return await me.ask.call_one(None)


def test_a_call_that_can_only_deadlock_raises():
    mesh = procs(gpus=2).spawn("caller", Caller)
    a, b = mesh.slice(gpus=0), mesh.slice(gpus=1)
    for chain in ([a, None], [b, a, None]):
        with pytest.raises(ActorError, match=r"(?i)deadlock") as caught:
            a.ask.call_one(*chain).get()
        assert isinstance(caught.value.exception, DeadlockError | ActorError)
    assert a.ask_freely.call_one(a).get() == "end"
