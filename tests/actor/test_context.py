import os
import sys

import pytest
from kit import AsyncProbe, Probe, probes, procs

from monarch_hpc.actor import (
    Actor,
    ActorError,
    context,
    current_actor_name,
    current_rank,
    current_size,
    endpoint,
    get_or_spawn_controller,
    this_host,
    this_proc,
)

pytestmark = [pytest.mark.leak_check, pytest.mark.quick]


def test_the_rank_is_the_place_in_the_callers_view():
    class Born(Actor):
        def __init__(self):
            self.born = dict(current_rank())

        @endpoint
        def where(self):
            assert context().message_rank == current_rank()
            return dict(current_rank()), current_size(), self.born, dict(context().actor_instance.rank)

    mesh = procs(gpus=4).slice(gpus=slice(1, 4)).spawn("born", Born)
    assert mesh.where.call().get().get(2) == ({"gpus": 2}, {"gpus": 3}, {"gpus": 2}, {"gpus": 2})
    assert mesh.slice(gpus=1).where.call_one().get() == ({}, {}, {"gpus": 1}, {"gpus": 1})
    renamed = mesh.slice(gpus=slice(1, 3)).rename(gpus="dp")
    assert renamed.where.call().get().get(1) == ({"dp": 1}, {"dp": 2}, {"gpus": 2}, {"gpus": 2})


def test_an_actor_knows_itself_and_its_creators():
    def describe():
        me = context().actor_instance
        return me.name, me.actor_id.actor_name, str(me), me.creator, me.proc_mesh.sizes, me.proc.sizes, me.proc_id

    def spawn_child():
        return this_proc().spawn("child", Probe).run.call_one(describe).get()

    parents = probes(gpus=2)
    first, second = parents.run.call(describe).get().values()
    assert second[:3] == ("probe", "probe", "<root>.<kit.Probe probe{'gpus': 1/2}>")
    assert (second[3].name, second[3].creator, *second[4:6]) == ("root", None, {"gpus": 2}, {})
    assert first[6] != second[6]
    child = parents.run.call(spawn_child).get().get(1)
    assert child[2] == f"{second[2]}.<kit.Probe child>"
    assert (child[3].name, dict(child[3].rank), child[3].creator.name) == ("probe", {"gpus": 1}, "root")
    assert child[6] == second[6]


def test_actor_names_are_unique():
    place = procs(gpus=2)
    names = [name for _ in range(2) for name in place.spawn("a", Probe).run.call(current_actor_name).get().values()]
    assert len({*names, current_actor_name()}) == 5


def test_the_controller_is_the_root():
    me = context().actor_instance
    assert (me.name, str(me), this_proc().sizes, this_host().sizes) == ("root", "<root>", {}, {})
    assert (len(this_proc()), len(this_host())) == (1, 1)
    assert this_proc().spawn("here", Probe).run.call_one(os.getpid).get() == os.getpid()


def test_any_thread_may_start_the_root(sh):
    script = sh.script("""
        import threading
        from monarch_hpc.actor import this_host
        threads = [threading.Thread(target=lambda: print(*ask(this_host(), lambda: 1), end="")) for _ in range(3)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    """)
    done = sh.run(sys.executable, script)
    assert (done.stdout, done.stderr) == ("111", "")


class Registry(Actor):
    def __init__(self, start):
        self.count = 1 // start

    @endpoint
    def bump(self):
        self.count += 1
        return self.count, os.getpid()


def test_one_controller_of_a_name_serves_the_whole_program():
    async def bump():
        return await (await get_or_spawn_controller("registry", Registry, 1)).bump.call_one()

    answers = probes(AsyncProbe, gpus=4).run.call(bump).get().values()
    assert sorted(answers) == [(count, os.getpid()) for count in (2, 3, 4, 5)]


def test_a_failed_controller_is_no_fault():
    for _ in range(2):
        with pytest.raises(ActorError, match="ZeroDivisionError"):
            get_or_spawn_controller("broken", Registry, 0).get()
