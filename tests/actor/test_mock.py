import asyncio
import sys

import pytest
from kit import Probe, procs

from monarch._src.actor.mock import patch_actor
from monarch_hpc.actor import Actor, endpoint, this_proc

pytestmark = pytest.mark.leak_check


class Real(Actor):
    @endpoint
    def who(self):
        return type(self).__name__


class Fake(Real):
    pass


class Faker(Real):
    pass


def built(place=None):
    return (this_proc() if place is None else place).spawn("one", Real).who.call_one().get()


@pytest.mark.quick
def test_a_patch_holds_until_it_ends_here_and_in_actors():
    old = procs()
    with patch_actor(Real, Fake):
        parent = old.spawn("parent", Probe)
        with patch_actor(Real, Faker):
            assert built(old) == "Faker"
        assert [built(old), built(), parent.run.call_one(built).get()] == ["Fake"] * 3
        gone = procs()
        assert built(gone) == "Fake"
        gone.stop().get()
    assert [built(old), parent.run.call_one(built).get()] == ["Real"] * 2


@pytest.mark.quick
def test_a_patch_decorates_functions_and_ends_at_an_error():
    @patch_actor(Real, Fake)
    async def later():
        await asyncio.sleep(0)
        return await procs().spawn("one", Real).who.call_one()

    assert [asyncio.run(later()), patch_actor(Real, Fake)(built)(), built()] == ["Fake", "Fake", "Real"]
    with pytest.raises(ZeroDivisionError):
        patch_actor(Real, Fake)(lambda: 1 / 0)()
    assert built() == "Real"
    with pytest.raises(TypeError, match="subclass of Actor"):
        patch_actor(Real, dict)


def test_an_actor_gets_a_tensor_engine_with_no_workers(sh):
    script = sh.script("""
        import monarch, torch
        from monarch._src.actor.mock import patch_tensor_engine
        from monarch.actor import this_host, this_proc

        def total():
            with this_proc().activate():
                monarch.show(torch.ones(3).sum())

        class Other(Probe): ...

        place = this_host().spawn_procs()
        with patch_tensor_engine(Probe):
            place.spawn("mocked", Probe).run.call_one(total).get()
            place.spawn("real", Other).run.call_one(total).get()
        with patch_tensor_engine(Probe, lambda procs: monarch.Simulator(2, 4).mesh):
            print(*ask(this_host(), lambda: this_proc().activate().__enter__() and monarch.get_active_mesh().sizes))
    """)
    assert sh.run(sys.executable, script).stdout == "tensor(0.)\ntensor(3.)\n{'host': 2, 'gpu': 4}\n"
