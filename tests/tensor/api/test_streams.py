"""Streams, borrows, coalescing and compile."""

import pytest
import torch
from kit import wait_for
from tensors import tools
from tensors.tools import fail_on, on_ranks, shards

import monarch_hpc as monarch
from monarch_hpc import coalescing, remote
from monarch_hpc._testing import mock_mesh
from monarch_hpc.common._coalescing import compile

SIDE = monarch.Stream("side")
pause = remote("time.sleep", propagate="inspect")


def test_streams_run_in_parallel(mesh, tmp_path):
    assert monarch.get_active_stream().name == "main"
    remote(wait_for, propagate="inspect")(tmp_path / "go")
    with SIDE.activate():
        assert monarch.get_active_stream() is SIDE
        tensor = torch.ones(1).reduce("dp")
        assert (tensor.stream, shards(tensor)) == (SIDE, [[2]] * 4)
        remote(lambda: (tmp_path / "go").touch(), propagate="inspect")()
    assert shards(torch.ones(())) == [1] * 4


def test_a_read_only_borrow_shares_storage_and_bars_writes(mesh):
    tensor = torch.zeros(2)
    pause(0.1)
    tensor.add_(1)
    lent, borrow = SIDE.borrow(tensor)
    address = on_ranks(torch.Tensor.data_ptr, tensor)
    with pytest.raises(TypeError, match=r"MUTATING_BORROW.*would be mutated(.|\n)*SIDE\.borrow\(tensor\)"):
        tensor[0].add_(1)
    with pytest.raises(RuntimeError, match="already lent"):
        SIDE.borrow(tensor, mutable=True)
    with SIDE.activate():
        view = lent[1:]
        assert (shards(lent), on_ranks(torch.Tensor.data_ptr, lent)) == ([[1, 1]] * 4, address)
        with pytest.raises(TypeError, match="MUTATING_BORROW"):
            view.zero_()
        pause(0.1)
        seen = lent + 0
    borrow.drop()
    assert (lent.dropped, view.dropped) == (True, True)
    assert shards(tensor.add_(1)) == [[2, 2]] * 4
    with SIDE.activate():
        assert shards(seen) == [[1, 1]] * 4


def test_a_mutable_borrow_has_sole_access_and_passes_back_writes_and_failures(mesh):
    tensor = torch.ones(1)
    lent, borrow = SIDE.borrow(tensor, mutable=True)
    with borrow:
        with pytest.raises(TypeError, match=r"BORROWED(.|\n)*SIDE\.borrow"):
            tensor + 1
        with SIDE.activate():
            pause(0.1)
            lent.reduce_(())
    assert shards(tensor) == [[4]] * 4
    lent, borrow = SIDE.borrow(tensor, mutable=True)
    with borrow, SIDE.activate():
        lent.add_(fail_on(lent, 2))
    with pytest.raises(monarch.RemoteException, match="on rank 2"):
        monarch.inspect(tensor)


def test_a_forgotten_borrow_warns_and_drops(mesh):
    tensor = torch.ones(1)
    with pytest.warns(UserWarning, match="never dropped"):
        lent = SIDE.borrow(tensor)[0]
    assert lent.dropped
    assert shards(tensor.add_(1)) == [[2]] * 4


def test_coalescing_holds_commands_until_the_outermost_block_ends(mesh, tmp_path):
    touch = remote(lambda: (tmp_path / "ran").touch(), propagate="inspect")
    double = remote(tools.double)
    double(torch.ones(7))
    with coalescing():
        with coalescing():
            touch()
            total = sum(torch.ones(()) for _ in range(400))
        assert double(torch.ones(7)).shape == (7,)
        assert not (tmp_path / "ran").exists()
        with pytest.raises(NotImplementedError, match="fetch"):
            monarch.inspect(total)
        with mock_mesh(1, 1).activate(), pytest.raises(ValueError, match="one tensor engine"):
            torch.ones(1)
    assert total.item() == 400
    assert (tmp_path / "ran").exists()


def test_a_call_that_must_wait_sends_what_a_block_holds(mesh):
    x = torch.ones(2)
    with pytest.raises(KeyError), coalescing():
        early = x + 1
        assert remote(lambda x: x.sum().item())(early) == 4
        late = x.add_(1) + 1
        raise KeyError
    assert (shards(early)[0], shards(x)[0], late.dropped) == ([2, 2], [1, 1], True)


def test_an_exception_discards_a_coalesced_block(mesh):
    kept = torch.ones(2)
    with pytest.raises(KeyError), coalescing():
        made = kept.add_(1)[:1] + 1
        raise KeyError
    assert (made.dropped, shards(kept)) == (True, [[1, 1]] * 4)


def test_compile_records_once_per_signature(mesh):
    runs = []

    @compile(verify=False)
    def scale(x, y, factor=2):
        runs.append(factor)
        return {"sum": x * factor + y, "factor": factor}

    x, y = torch.ones(2), torch.ones(2)
    results = [scale(x * step, y) for step in range(3)]
    assert [(shards(one["sum"])[0][0], one["factor"]) for one in results] == [(1, 2), (3, 2), (5, 2)]
    assert len(runs) == 1
    scale(x, y, 3), scale(x, x), scale(x.double(), y)
    with mesh.slice(dp=0).activate():
        scale(torch.ones(2), torch.ones(2))
    with SIDE.activate():
        scale(torch.ones(2), torch.ones(2))
    assert len(runs) == 6
    with coalescing():
        scale(x, y)
    assert len(runs) == 7


def test_verify_records_again_once_and_finds_a_difference(mesh):
    runs = tools.counter()
    steady, drifting = compile(lambda x: (runs(), x + 1)[1]), compile(lambda x: x + runs())
    x = drifting(torch.zeros(()))
    for _ in range(4):
        x = steady(x)
    assert (x.item(), runs()) == (4, 3)
    with pytest.raises(RuntimeError, match="diverges"):
        drifting(x)


def test_a_recording_spans_meshes_borrows_and_runs_backward(mesh):
    first, second, escaped = mesh.slice(dp=0), mesh.slice(dp=1), []
    with first.activate():
        weight, x = torch.ones(2, requires_grad=True), torch.tensor([1.0, 2.0])

    @compile(verify=False)
    def step(x):
        (grad,) = torch.autograd.grad((weight * x).sum(), weight)
        lent, borrow = SIDE.borrow(grad, mutable=True)
        with borrow, SIDE.activate():
            lent.reduce_("tp")
        escaped.append(grad)
        with torch.no_grad():
            return weight.sub_(grad).to_mesh(second), x[1:]

    for _ in range(4):
        moved, view = step(x)
    assert (moved.mesh, shards(moved), shards(weight)) == (second, [[-7, -15]] * 2, [[-7, -15]] * 2)
    assert [one.dropped for one in escaped] == [True]
    view.zero_()
    assert shards(x)[0] == [1, 0]


def test_a_compiled_training_step_equals_the_plain_one(mesh):
    def train(wrap):
        monarch.builtins.random.set_manual_seed_remote(0)
        model = torch.nn.Linear(3, 3)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @wrap
        def step(x):
            (loss := model(x).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return [shards(step(torch.randn(2, 3))) for _ in range(5)]

    assert train(compile) == train(lambda step: step)


def test_replays_check_captured_tensors(mesh):
    held = [torch.ones(1), torch.zeros(1)]
    add = compile(lambda: held[1].add_(held[0]) + 0, verify=False)
    add()
    assert shards(add()) == [[2]] * 4
    with SIDE.borrow(held[1])[1], pytest.raises(TypeError, match="MUTATING_BORROW"):
        add()
    held[1].drop()
    with pytest.raises(TypeError, match="DROPPED"):
        add()
    weight = torch.ones(1, requires_grad=True)
    for misuse in (lambda: compile(tools.double)(weight), compile(lambda: weight * 2)):
        with pytest.raises(TypeError, match="REQUIRES_GRAD"):
            misuse()


def test_a_failure_in_a_replay_fails_all_outputs_and_mutated_tensors(mesh):
    @compile
    def work(read, written):
        early = read + 1
        written.add_(1)
        fail_on(read, 0)
        return early, written.slice_mesh(dp=1).to_mesh(mesh.slice(dp=1))

    read, written = torch.ones(1), torch.ones(1)
    for failed in (*work(read, written), written):
        with pytest.raises(monarch.RemoteException, match="made to fail"):
            monarch.inspect(failed)
    assert shards(read) == [[1]] * 4
