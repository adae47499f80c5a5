"""The tensor engine on CUDA."""

import pickle

import pytest
import torch
from tensors.tools import assert_close, on_ranks, shards

import monarch_hpc as monarch
from monarch_hpc import memory, random, timer
from monarch_hpc.builtins.random import set_manual_seed_remote

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
spin = monarch.remote("torch.cuda._sleep", propagate="inspect")  # Keeps the CUDA stream busy, but not its thread.


@pytest.fixture(scope="module")
def engine():
    torch.ones(1, device="cuda")  # Procs come from the fork server, so CUDA here must not matter.
    with monarch.local_mesh(gpus_per_host=min(torch.cuda.device_count(), 2)) as mesh:
        yield mesh


def test_cuda_works_in_procs_from_the_fork_server(mesh):
    tensor = torch.tensor([1.0, 2.0], device="cuda") * 2
    assert (tensor.is_cuda, tensor.cpu().is_cuda, monarch.inspect(tensor).is_cuda) == (True, False, False)
    assert shards(tensor) == [[2, 4]] * len(mesh)
    assert on_ranks(lambda x: x.device.index, tensor) == list(range(len(mesh)))


def test_training_matches_local_cuda(engine):
    def program():
        layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True, device="cuda")
        optimizer, losses = torch.optim.AdamW(layer.parameters()), []
        for _ in range(3):
            optimizer.zero_grad()
            losses.append(layer(torch.randn(2, 8, 16).cuda())[..., 0].square().mean())
            losses[-1].backward()
            optimizer.step()
        return torch.stack(losses).cpu()

    torch.manual_seed(0)
    expected = program()
    with engine.activate():
        set_manual_seed_remote(0)
        assert_close(program(), expected, rtol=1e-3, atol=1e-3)


def test_each_stream_has_a_cuda_stream_and_borrows_order_them(mesh):
    side, tensor = monarch.Stream("side"), torch.zeros(1, device="cuda")
    main = on_ranks(lambda: torch.cuda.current_stream().cuda_stream)
    spin(10**8)
    lent, borrow = side.borrow(tensor.add_(1), mutable=True)
    with borrow, side.activate():
        assert on_ranks(lambda: torch.cuda.current_stream().cuda_stream) != main
        spin(10**8)
        lent.mul_(3)
    assert shards(tensor) == [[3]] * len(mesh)


def test_running_out_of_gpu_memory_fails_only_that_tensor(mesh):
    with pytest.raises(monarch.RemoteException, match="out of memory"):
        monarch.inspect(torch.empty(1 << 42, device="cuda").sum())
    assert torch.ones((), device="cuda").item() == 1


def test_random_states_timers_and_memory_snapshots(mesh, tmp_path):
    memory.record_memory_history()
    state = random.get_state()
    monarch.remote(timer.execution_timer_start, propagate="inspect")()
    first = torch.rand(1 << 20, device="cuda")
    monarch.remote(timer.execution_timer_stop, propagate="inspect")()
    random.set_state(state)
    assert torch.equal(first, torch.rand(1 << 20, device="cuda"))
    assert min(on_ranks(timer.ExecutionTimer.get_latest_measurement)) > 0
    memory.dump_memory_snapshot(dir_snapshots=tmp_path)
    assert pickle.loads((tmp_path / "snapshot_0.pickle").read_bytes())["segments"]


def test_calibration_times_cuda_ops(engine, tmp_path):
    sim = monarch.Simulator(1, 1, simulate_mode="simulate_with_report_only")
    with sim.mesh.activate():
        torch.ones(64, 64, device="cuda") @ torch.ones(64, 64, device="cuda")
    sim.calibrate(engine, tmp_path / "times.json")
    sim.step()
    assert sim.reports[0].sources == {"calibration": 3}


def test_an_engine_starts_cuda_only_at_its_first_use():
    side = monarch.Stream("side")
    draw = monarch.remote(lambda: torch.rand(4, device="cuda"))
    with monarch.local_mesh(gpus_per_host=2) as mesh, mesh.activate():
        set_manual_seed_remote(0)
        with side.activate():
            assert shards(torch.ones(1).reduce("gpu")) == [[2]] * 2
            assert on_ranks(torch.cuda.is_initialized) == [False] * 2
        first, second = shards(draw())
        assert first == second
        with side.activate():
            assert 0 not in on_ranks(lambda: torch.cuda.current_stream().cuda_stream)


def test_a_bare_op_is_a_first_use_too():
    with monarch.local_mesh(gpus_per_host=2) as mesh, mesh.activate():
        x = torch.empty(1, device="cuda")
        assert on_ranks(torch.cuda.is_initialized) == [True] * 2
        assert on_ranks(lambda x: x.device.index, x) == [0, 1 % torch.cuda.device_count()]
