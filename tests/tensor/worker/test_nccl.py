"""NCCL between two ranks. It refuses two on one GPU of one host, so with one GPU each claims a host of its own."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from kit import wait_for
from shell import EXAMPLES, eventually
from tensors.tools import assert_follows_one_process, fail_on, on_ranks, shards

import monarch_hpc as monarch
from monarch_hpc import actor

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
needs_two = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def claim_a_host():
    os.environ.update(NCCL_HOSTID=str(os.getpid()), NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


@pytest.fixture
def mesh(monkeypatch):
    monkeypatch.setattr(actor, "unhandled_fault_hook", lambda failure: None)
    procs = actor.this_host().spawn_procs({"gpu": 2}, claim_a_host if torch.cuda.device_count() < 2 else None)
    engine = monarch.spawn_tensor_engine(procs)
    with engine.activate():
        yield engine
    engine.exit()
    procs.stop().get(60)


@monarch.remote(propagate=lambda x, group, failing=None: x.clone())
def all_reduce(x, group, failing=None):
    if group.rank() == failing:
        raise ValueError("made to fail")
    dist.all_reduce(x := x.clone(), group=group)
    return x


def test_collectives_and_transfers(mesh):
    x = (mesh.rank("gpu") * 2 + torch.arange(2)).cuda()
    assert shards(x.reduce("gpu")) == [[2, 4]] * 2
    assert shards(x.reduce("gpu", "bor")) == [[2, 3]] * 2
    assert shards(x.reduce("gpu", scatter=True)) == [2, 4]
    assert shards(x.reduce("gpu", "stack")) == [[[0, 1], [2, 3]]] * 2
    assert shards(x.reduce("gpu", "stack", scatter=True)) == [[0, 2], [1, 3]]
    assert shards(x.slice_mesh(gpu=1).to_mesh(mesh)) == [[2, 3]] * 2
    with pytest.raises(monarch.RemoteException, match="on rank 1"):
        monarch.inspect(fail_on(x, 1).reduce("gpu"))


def test_a_function_that_raises_frees_its_peers(mesh):
    x, group = torch.ones(1, device="cuda"), mesh.process_group("gpu")
    assert shards(all_reduce(x, group)) == [[2]] * 2
    with pytest.raises(monarch.RemoteException, match="made to fail"):
        monarch.fetch_shard(all_reduce(x, group, failing=1)).result(60)
    assert shards(all_reduce(x, group)) == [[2]] * 2


def test_streams_that_ranks_reach_in_opposite_orders(mesh):
    nap = monarch.remote(lambda rank, slow: torch.cuda._sleep(10**8 * (rank.item() == slow)), propagate="inspect")
    streams, totals = [monarch.Stream("a"), monarch.Stream("b")], []
    for step in range(6):
        with streams[step % 2].activate():
            nap(mesh.rank("gpu"), step % 2)
            totals.append(torch.full((1 << 20,), step, device="cuda").reduce("gpu")[0])
    for step, total in enumerate(totals):
        with total.stream.activate():
            assert shards(total) == [2 * step] * 2


@pytest.mark.parametrize("is_connected", [False, True])
def test_the_survivor_of_a_lost_rank_names_it_and_works_on(mesh, tmp_path, is_connected):
    x, victim = torch.ones(1, device="cuda"), on_ranks(os.getpid)[1]
    if is_connected:
        assert shards(x.reduce("gpu")) == [[2]] * 2
    monarch.remote(lambda rank: rank == 1 and wait_for(tmp_path / "never"), propagate="inspect")(mesh.process_idx())
    monarch.remote(lambda: (tmp_path / "there").touch(), propagate="inspect")()
    total = x.reduce("gpu")
    monarch.remote(lambda total: (tmp_path / "garbage").touch(), propagate="inspect")(total)
    pending = monarch.fetch_shard(total.slice_mesh(gpu=0).to_mesh(mesh.slice(gpu=0)))
    eventually((tmp_path / "there").exists)
    os.kill(victim, signal.SIGKILL)
    with pytest.raises(monarch.DeviceException, match=r"rank 1(.|\n)*SIGKILL"):
        pending.result(60)
    with mesh.slice(gpu=0).activate():
        assert monarch.fetch_shard(torch.ones((), device="cuda") + 1).result(60).tolist() == 2
    assert not (tmp_path / "garbage").exists()


@needs_two
def test_the_pipeline_example(sh):
    output = sh.run("python", EXAMPLES / "pipeline.py", "--steps", 5, "--device", "cuda").stdout
    assert_follows_one_process(output, 5)
