import asyncio
import logging
import operator
import os
import signal
import sys
import threading

import pytest
from kit import AsyncProbe, Probe, await_file, fail, note, notes, probes, procs, wait_for
from shell import eventually

from monarch_hpc.actor import (
    Accumulator,
    Actor,
    ActorError,
    Channel,
    ValueMesh,
    as_endpoint,
    concurrent_endpoint,
    current_rank,
    endpoint,
    send,
    this_proc,
)

pytestmark = [pytest.mark.leak_check, pytest.mark.quick]


def rank():
    return current_rank().rank


class Log(Actor):
    def __init__(self, *first):
        self.seen = list(first)

    @endpoint
    def add(self, value):
        self.seen.append(value)
        return len(self.seen)

    @endpoint(instrument=False)
    def read(self):
        return self.seen

    def plain(self, x):
        return x + 1

    def plain_with_port(self, port, x):
        port.send(x + 2)

    async def plain_async(self):
        return 1


def test_the_five_adverbs():
    mesh = procs(hosts=2, gpus=2).spawn("log", Log, "first")
    assert mesh.add.broadcast("all") is None
    result = mesh.slice(gpus=1).add.call("odd").get()
    assert (type(result), result.sizes, result.values()) == (ValueMesh, {"hosts": 2}, [3, 3])
    assert mesh.slice(hosts=0, gpus=0).add.call_one(value="one").get() == 3
    assert mesh.slice(hosts=1, gpus=slice(0, 1)).add.choose("chosen").get() == 3
    assert sorted(future.get()[-1] for future in mesh.read.stream()) == ["chosen", "odd", "odd", "one"]
    with pytest.raises(ValueError, match="one actor"):
        mesh.add.call_one(1)


def test_stream_gives_answers_in_order_of_arrival(tmp_path):
    mesh = probes(gpus=2)
    answers = mesh.run.stream(lambda: (rank() == 0 and wait_for(tmp_path / "go")) or rank())
    assert next(answers).get() == 1
    (tmp_path / "go").touch()
    assert [answer.get() for answer in answers] == [0]

    async def collect():
        return sorted([value async for value in mesh.run.stream(rank)])

    assert asyncio.run(collect()) == [0, 1]


def test_choose_picks_the_least_busy(tmp_path):
    mesh = probes(gpus=3)
    for busy in (0, 2):
        mesh.slice(gpus=busy).run.call_one(wait_for, tmp_path / "go")
    assert [mesh.run.choose(rank).get() for _ in range(5)] == [1] * 5
    (tmp_path / "go").touch()


def test_call_fails_on_the_first_error(tmp_path):
    future = probes(gpus=2).run.call(lambda: 1 / 0 if rank() else wait_for(tmp_path / "go"))
    with pytest.raises(ActorError, match="ZeroDivisionError"):
        future.get()
    (tmp_path / "go").touch()


@pytest.mark.parametrize("remote", [False, True])
def test_one_sender_keeps_its_order_over_all_adverbs_and_views(workers, remote):
    place = workers.attach(2).spawn_procs({"gpus": 2}) if remote else procs(hosts=2, gpus=2)
    mesh, expected = place.spawn("log", Log), []
    target = mesh.slice(hosts=1, gpus=1)
    ways = [mesh.add.broadcast, target.add.call_one, mesh.slice(gpus=1).add.call, target.add.choose, mesh.add.stream]
    for i in range(600):
        expected.append((i, bytes(400_000 if i % 97 == 0 else 40_000 if i % 31 == 0 else 0)))
        ways[i % len(ways)](expected[-1])
    assert target.read.call_one().get() == expected


def test_endpoints_are_inherited_and_actors_have_a_logger():
    class Child(Log):
        @endpoint
        def logs(self):
            return self.logger.name, self.logger.level

    child = procs().spawn("child", Child)
    assert child.add.call_one(0).get() == 1
    assert child.logs.call_one().get() == ("Child", logging.DEBUG)


def test_each_actor_has_one_thread_of_its_own(tmp_path):
    class Threaded(Actor):
        def __init__(self):
            self.local = threading.local()
            self.local.born = threading.get_ident()

        @endpoint
        def threads(self):
            return self.local.born, threading.get_ident()

        def __cleanup__(self, exc):
            note(tmp_path / "cleanup", threading.get_ident())

    place = procs()
    blocked = place.spawn("blocked", Probe).run.call_one(wait_for, tmp_path / "go")
    meshes = [place.spawn("same name", Threaded) for _ in range(2)]
    (a, b), (c, d) = (mesh.threads.call_one().get() for mesh in meshes)
    assert a == b != c == d
    meshes[0].stop().get()
    assert notes(tmp_path / "cleanup") == [str(a)]
    (tmp_path / "go").touch()
    blocked.get()


@pytest.mark.parametrize("kind", [Probe, AsyncProbe])
def test_the_first_actor_may_install_signal_handlers(kind):
    assert probes(kind).run.call_one(signal.signal, signal.SIGUSR1, signal.SIG_IGN).get() == signal.SIG_DFL


def test_only_async_actors_have_a_loop():
    with pytest.raises(ActorError, match="no running event loop"):
        probes().run.call_one(asyncio.get_running_loop).get()


def test_tasks_of_an_async_actor_run_between_messages(tmp_path):
    class Ticker(Actor):
        def __init__(self):
            self.task = asyncio.get_running_loop().create_task(self.tick())

        async def tick(self):
            await await_file(tmp_path / "go")
            (tmp_path / "ticked").touch()

    procs().spawn("ticker", Ticker).get()
    (tmp_path / "go").touch()
    assert eventually((tmp_path / "ticked").exists)


class Steps(Actor):
    def __init__(self):
        self.log, self.open = [], asyncio.Event()

    @endpoint
    async def serial(self, name):
        self.log.append(f"{name} in")
        await asyncio.sleep(0.02)
        self.log.append(f"{name} out")
        return self.log

    @concurrent_endpoint
    async def gated(self, name):
        self.log.append(f"{name} in")
        await self.open.wait()
        return name

    @concurrent_endpoint(explicit_response_port=True)
    async def gated_port(self, port):
        await self.open.wait()
        port.send("port")

    @endpoint
    async def release(self):
        self.open.set()
        return self.log


def test_an_await_lets_no_other_message_in():
    steps = procs().spawn("steps", Steps)
    steps.serial.broadcast("a")
    assert steps.serial.call_one("b").get() == ["a in", "a out", "b in", "b out"]


def test_concurrent_endpoints_start_in_order_and_let_the_next_in():
    steps = procs().spawn("steps", Steps)
    futures = [steps.gated.call_one("a"), steps.gated_port.call_one(), steps.gated.call_one("b")]
    assert steps.release.call_one().get() == ["a in", "b in"]
    assert [future.get() for future in futures] == ["a", "port", "b"]


def test_concurrent_endpoint_checks_what_it_wraps():
    async def method(self): ...

    with pytest.raises(ValueError, match="can only wrap async endpoints"):
        concurrent_endpoint(lambda self: None)
    with pytest.raises(ValueError, match="does not wrap @endpoint"):
        concurrent_endpoint(endpoint(method))


def test_an_explicit_port_answers_later_or_from_another_actor():
    class Later(Actor):
        @endpoint(explicit_response_port=True)
        def ask(self, port, x):
            self.port, self.x = port, x
            return "ignored"

        @endpoint
        def answer(self):
            self.port.send(self.x * 2)

        @endpoint(explicit_response_port=True)
        def delegate(self, port, other):
            other.run.broadcast(lambda: port.exception(KeyError("delegated")))

    mesh = procs(gpus=2).spawn("later", Later)
    future = mesh.ask.call(4)
    mesh.answer.broadcast()
    assert future.get().values() == [8, 8]
    with pytest.raises(KeyError, match="delegated"):
        mesh.slice(gpus=1).delegate.call_one(probes()).get()


def test_plain_methods_need_as_endpoint():
    log = procs().spawn("log", Log)
    with pytest.raises(RuntimeError, match="not an endpoint"):
        log.plain(1)
    with pytest.raises(AttributeError, match="Its endpoints: add, read"):
        log.missing  # noqa: B018
    assert as_endpoint(log.plain).call_one(1).get() == 2
    assert as_endpoint(log.plain_with_port, explicit_response_port=True).call_one(1).get() == 3
    with pytest.raises(ActorError, match="is an async def method"):
        as_endpoint(log.plain_async).call_one().get()


async def an_async(self, *args): ...


def a_sync(self, *args): ...


@pytest.mark.parametrize(
    ("base", "members", "message"),
    [
        (object, {}, "subclass"),
        (Probe, {"other": AsyncProbe.run}, "mixes both async and sync"),
        (Probe, {"__cleanup__": an_async}, "__cleanup__"),
        (AsyncProbe, {"__cleanup__": a_sync}, "__cleanup__"),
        (Probe, {"__supervise__": an_async}, "__supervise__"),
        *((Probe, {name: Probe.run}, name) for name in ("slice", "size", "rename", "stop", "initialized")),
    ],
)
def test_spawn_refuses_a_bad_class(base, members, message):
    with pytest.raises(ValueError, match=message):
        this_proc().spawn("bad", type("Bad", (base,), members))


def test_other_endpoint_names_are_free():
    names = ["name", "send", "list", "shape", "items", "values", "spawn", "call"]
    mesh = procs().spawn("free", type("Free", (Actor,), dict.fromkeys(names, Probe.run)))
    assert [getattr(mesh, name).call_one(str, name).get() for name in names] == names


def test_arguments_are_checked_and_pickled_during_the_call():
    place = procs()
    log, value = place.spawn("log", Log), [1]
    for bad in (log.add.call, lambda: log.add.broadcast(1, 2), lambda: place.spawn("log", Log, wrong=1)):
        with pytest.raises(TypeError, match="argument"):
            bad()
    for bad in (lambda: log.add.call(threading.Lock()), lambda: place.spawn("log", Log, threading.Lock())):
        with pytest.raises(TypeError, match="pickle"):
            bad()
    log.add.broadcast(value)
    value.append(2)
    assert log.read.call_one().get() == [[1]]


def test_meshes_views_and_ports_travel_inside_arguments_and_results():
    place = procs(gpus=2)
    log, (port, receiver) = place.spawn("log", Log), Channel.open()

    def use(parcel):
        parcel["port"].send(parcel["logs"][0].add.call_one("remote").get())
        return [parcel["procs"].spawn("new", Log, "born")]

    parcel = {"logs": [log.slice(gpus=1)], "port": port, "procs": place.slice(gpus=0)}
    (new,) = probes().run.call_one(use, parcel).get()
    assert receiver.recv().get() == 1
    assert log.read.call().get().values() == [[], ["remote"]]
    assert new.read.call_one().get() == ["born"]


def test_the_actor_layer_imports_no_torch(sh):
    script = sh.script("""
        from monarch_hpc import rdma, spmd
        from monarch_hpc.actor import this_host
        print(ask(this_host(), lambda: "torch" in sys.modules), "torch" in sys.modules)
    """)
    assert sh.run(sys.executable, script).stdout == "[False] False\n"


def test_send_answers_to_a_port():
    mesh = probes(gpus=3).slice(gpus=slice(1, 3))
    port, receiver = Channel.open_ranked()
    send(mesh.run, (lambda: rank() * 10,), {}, port)
    assert sorted(receiver.recv().get() for _ in range(2)) == [(0, 0), (1, 10)]
    port, receiver = Channel.open()
    send(mesh.run, (int, "7"), {}, port, selection="choose")
    send(mesh.run, (lambda: port.send("cast"),), {})
    assert sorted(map(str, (receiver.recv().get() for _ in range(3)))) == ["7", "cast", "cast"]
    with pytest.raises(TimeoutError):
        receiver.recv().get(0.05)


def test_channels_keep_order_and_pass_exceptions():
    port, receiver = Channel.open()
    values = [bytes(size) for size in (1, 500_000, 2, 40_000, 3)] * 20
    probes().run.broadcast(lambda: [*map(port.send, values), port.exception(KeyError("own"))])
    assert [receiver.recv().get() for _ in values] == values
    with pytest.raises(KeyError, match="own"):
        receiver.recv().get()


def test_a_once_port_takes_one_message():
    port, receiver = Channel.open(once=True)
    port.send(1)
    with pytest.raises(RuntimeError, match="takes one message"):
        port.send(2)
    assert receiver.recv().get() == 1


def test_a_recv_that_gave_up_consumes_nothing():
    port, receiver = Channel.open()
    with pytest.raises(TimeoutError):
        receiver.recv().get(0.01)
    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(asyncio.wait_for(receiver.recv(), 0.01))
    port.send("kept")
    assert receiver.recv().get(60) == "kept"


def test_accumulator():
    total = Accumulator(probes(gpus=3).run, 100, operator.add)
    assert total.accumulate(rank).get() == 103
    with pytest.raises(TypeError, match="argument"):
        total.accumulate()
    with pytest.raises(ActorError, match="odd"):
        total.accumulate(lambda: fail(ValueError("odd")) if rank() == 1 else 0).get()


class Mapper(Actor):
    @endpoint
    def work(self, item):
        return item() if callable(item) else item * 2


def test_map_yields_in_order_and_reads_lazily():
    mesh, read = procs(gpus=2).spawn("mapper", Mapper), []
    assert list(mesh.work.map(range(20))) == list(range(0, 40, 2))
    endless = (read.append(i) or i for i in range(10**9))
    assert next(iter(mesh.work.map(endless))) == 0
    assert len(read) < 10**6

    async def collect():
        return [value async for value in mesh.work.map("abc")]

    assert asyncio.run(collect()) == ["aa", "bb", "cc"]


def test_map_gives_items_to_whichever_actor_is_free(tmp_path):
    items = [lambda: wait_for(tmp_path / "go") or "slow", 1, 2, 3, (tmp_path / "go").touch]
    results = list(procs(gpus=2).spawn("mapper", Mapper).work.map(items, ordered=False))
    assert results[:3] == [2, 4, 6]
    assert set(results[3:]) == {"slow", None}


def test_map_reruns_an_item_whose_proc_died(tmp_path, faults):
    def die_once():
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(3)
        return "again"

    mesh = procs(gpus=2).spawn("mapper", Mapper)
    assert list(mesh.work.map([1, die_once, 2, 3], retries=1)) == [2, "again", 4, 6]
    with pytest.raises(ActorError, match="ZeroDivisionError"):
        list(mesh.work.map([lambda: 1 / 0], retries=3))


def test_map_reruns_an_item_whose_proc_dies_while_it_is_dealt(faults):
    place = procs(gpus=2)
    mesh, first = place.spawn("mapper", Mapper), place.spawn("probe", Probe).slice(gpus=0)
    kills = [lambda: first.run.call_one(os._exit, 3).exception()]

    class Item:
        def __reduce__(self):
            while kills:
                kills.pop()()
                mesh.slice(gpus=0).work.call_one(0).exception()
            return int, (1,)

    assert list(mesh.work.map([Item()], retries=1)) == [2]


def test_map_shows_progress_when_asked(capsys):
    mesh = procs().spawn("mapper", Mapper)
    list(mesh.work.map(range(3)))
    assert not capsys.readouterr().err
    list(mesh.work.map(range(3), progress=True))
    assert "3/3" in capsys.readouterr().err
