"""Distributed tensors as the arguments and results of endpoints."""

import pytest
import torch
from tensors.tools import fail_on, on_ranks, shards

import monarch_hpc as monarch
from monarch_hpc.actor import Actor, ActorError, Channel, as_endpoint, endpoint, send

pause = monarch.remote("time.sleep", propagate="inspect")


class Keeper(Actor):
    def __init__(self, start=None):
        self.log = [] if start is None else [start.tolist()]

    @endpoint
    def run(self, function, *args):
        return function(*args)

    @endpoint
    def keep(self, value):
        self.log.append(value.tolist() if isinstance(value, torch.Tensor) else value)

    @endpoint
    def history(self):
        return self.log

    @endpoint(propagate=lambda x, factor: (x * factor, "predicted"))
    def scale(self, x, factor):
        return x * float(factor), "real"

    def count(self):
        return torch.tensor(len(self.log))


class AsyncKeeper(Actor):
    @endpoint(propagate=torch.clone)
    async def negate(self, x):
        return -x


@pytest.fixture
def keepers(procs):
    actors = procs.spawn("keepers", Keeper)
    yield actors
    actors.stop().get(30)


def test_an_argument_arrives_as_the_shard_itself(mesh, keepers):
    index = mesh.process_idx()
    assert keepers.run.call(lambda tree: tree["x"].item(), {"x": index}).get().values() == [0, 1, 2, 3]
    assert keepers.run.call(torch.Tensor.data_ptr, index).get().values() == on_ranks(torch.Tensor.data_ptr, index)
    assert sorted(answer.get() for answer in keepers.run.stream(int, index)) == [0, 1, 2, 3]
    assert keepers.run.choose(int, index).get() in range(4)
    assert keepers.slice(dp=1, tp=0).run.call_one(int, index).get() == 2
    port, receiver = Channel.open()
    send(keepers.slice(dp=1, tp=1).run, (int, index), {}, port)
    assert receiver.recv().get(30) == 3


def test_calls_are_ordered_with_ops_and_with_other_calls(mesh, procs):
    x = torch.zeros(())
    keepers = procs.spawn("keepers", Keeper, x)
    pause(0.1)
    keepers.keep.broadcast(x.add_(1))
    keepers.keep.broadcast("between")
    keepers.run.broadcast(lambda x: __import__("time").sleep(0.1) or x.mul_(10), x)
    keepers.keep.broadcast(x.add_(1))
    assert keepers.history.call().get().values() == [[0, 1, "between", 11]] * 4
    keepers.stop().get()


def test_the_actor_must_be_on_the_tensors_mesh(mesh, keepers):
    with mesh.slice(dp=0).activate(), pytest.raises(ValueError, match="to_mesh"):
        keepers.keep.call(torch.ones(1))


def test_actors_and_replies_use_local_tensors(mesh, keepers):
    local = keepers.run.call(lambda: torch.nn.Parameter(torch.ones(2, 2).t() + 1)).get().values()[0]
    assert type(local) is torch.nn.Parameter
    assert keepers.run.call(lambda x: x.sum().item(), local).get().values() == [8] * 4


def test_rref_leaves_results_on_the_workers(mesh, keepers, procs):
    scaled, label = keepers.scale.rref(mesh.process_idx(), factor=2)
    assert (shards(scaled + 1), label) == ([1, 3, 5, 7], "predicted")
    keepers.keep.broadcast(0)
    assert as_endpoint(keepers.count, propagate=lambda: torch.tensor(0)).rref().item() == 1
    assert as_endpoint(keepers.count, propagate="inspect").rref() is None
    with pytest.raises(NotImplementedError, match="propagate"):
        keepers.keep.rref(scaled)
    others = procs.spawn("others", AsyncKeeper)
    assert shards(others.negate.rref(scaled)) == [0, -2, -4, -6]
    assert others.negate.call(scaled).get().values()[1].item() == -2
    others.stop().get()


def test_failures_cross_in_both_directions_and_the_actor_lives(mesh, keepers):
    failed = fail_on(torch.ones(1), 3)
    with pytest.raises(monarch.RemoteException, match="on rank 3"):
        keepers.keep.call(failed).get(30)
    with pytest.raises(monarch.RemoteException, match="on rank 3"):
        monarch.inspect(keepers.scale.rref(failed, 2))
    with pytest.raises(monarch.RemoteException, match="complex"):
        monarch.inspect(keepers.scale.rref(torch.ones(1), 1j))
    with pytest.raises(ActorError, match="IndexError"):
        keepers.run.call(lambda x: x[5], torch.ones(1)).get(30)
    assert keepers.run.call(int, torch.ones(1)).get(30).values() == [1] * 4


def test_a_stopped_actor_does_not_hold_up_the_stream(mesh, keepers):
    keepers.stop().get()
    x = torch.ones(1)
    assert keepers.keep.call(x).exception(30) is not None
    with pytest.raises(monarch.RemoteException, match="stopped"):
        monarch.fetch_shard(keepers.scale.rref(x, 2)).result(30)
    assert shards(x) == [[1]] * 4


def test_an_endpoint_takes_a_tensor_that_shares_an_array(mesh, keepers):
    array = torch.ones(2).numpy()
    tensor = torch.from_numpy(array)
    assert keepers.run.choose(lambda x: x.sum().item(), tensor).get(60) == 2
    keepers.run.call(lambda x: x.add_(1).shape, tensor).get(60)
    assert (tensor.sum().item(), array.tolist()) == (4, [2, 2])
