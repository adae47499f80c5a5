"""Exceptions on workers, dead workers, and the bounds on memory."""

import gc
import os
import signal
import sys
import threading
import traceback

import pytest
import torch
import torch.distributed as dist
from kit import wait_for
from shell import eventually
from tensors.tools import fail_on, on_ranks, shards

import monarch_hpc as monarch
from monarch_hpc import RemoteException, actor, remote
from monarch_hpc.common.invocation import DeviceException


def failure_of(tensor):
    error = monarch.fetch_shard(tensor).exception(60)
    assert isinstance(error, RemoteException)
    return error


def test_the_error_has_the_controllers_line_and_the_workers_traceback(mesh):
    failed = fail_on(torch.ones(1), 2)
    error = failure_of(failed + fail_on(torch.ones(1), 0))
    assert (error.rank, error.controller_frames[-1].line) == (2, "failed = fail_on(torch.ones(1), 2)")
    assert error.worker_error_string.endswith("ValueError: made to fail")
    assert "monarch_hpc" not in error.worker_error_string
    for part in ("A remote function has failed asynchronously on rank 2", "failed = fail_on(", "raise ValueError("):
        assert part in str(error)


def test_a_failure_spreads_to_what_depends_on_it_and_never_heals(mesh):
    written, read = torch.zeros(2), torch.ones(2)
    view = written[:1]
    written.add_(read[mesh.process_idx()[None]])
    assert "out of bounds" in failure_of(written).worker_error_string
    written.zero_()
    assert [failure_of(one).rank for one in (written, view, view * 2)] == [2] * 3
    assert shards(read) == [[1, 1]] * 4


def test_running_out_of_memory_and_exiting_stop_no_worker(mesh):
    assert "allocate" in failure_of(torch.ones(1 << 58).sum()).worker_error_string
    assert "SystemExit" in failure_of(remote(lambda x: sys.exit(), propagate=torch.clone)(torch.ones(1))).args[1]
    assert shards(torch.ones(()).reduce(())) == [4] * 4


@pytest.mark.parametrize(
    "move",
    [
        lambda x: x.reduce("tp"),
        lambda x: x.reduce_(()),
        lambda x: x.reduce("dp", "stack", scatter=True),
        lambda x: x.slice_mesh(dp=0).to_mesh(x.mesh.slice(dp=1)),
        lambda x: x.slice_mesh(dp=1, tp=1).to_mesh(x.mesh.slice(dp=1, tp=1)),
    ],
)
def test_a_rank_with_a_failed_input_still_joins_its_collective(mesh, move):
    assert failure_of(move(fail_on(torch.ones(2), 1))).rank == 1
    assert shards(move(torch.ones(2)).bool().all())[0]


def test_a_rank_whose_shard_is_not_as_predicted_hangs_nobody(mesh):
    ragged = remote(lambda rank: torch.ones(int(rank) + 1), propagate=lambda _: torch.ones(1))(mesh.process_idx())
    assert "shape" in failure_of(ragged.reduce("tp")).worker_error_string
    assert shards(torch.ones(()).reduce("tp")) == [2] * 4


def test_a_function_that_raises_before_its_collective_frees_its_peers(mesh):
    @remote(propagate=lambda x, *_: x.clone())
    def total(x, group, failing):
        if int(os.environ["RANK"]) == failing:
            raise KeyError("no collective here")
        dist.all_reduce(x := x.clone(), group=group)
        return x

    group = mesh.process_group(("dp", "tp"))
    assert "no collective here" in failure_of(total(torch.ones(1), group, 3)).worker_error_string
    assert failure_of(total(fail_on(torch.ones(1), 1), group, None)).rank == 1
    assert shards(total(torch.ones(1), group, None)) == [[4]] * 4


@pytest.mark.parametrize("is_connected", [False, True])
def test_a_rank_killed_while_its_peers_are_in_a_collective(monkeypatch, tmp_path, is_connected):
    faults = []
    monkeypatch.setattr(actor, "unhandled_fault_hook", faults.append)
    mesh = monarch.python_local_mesh(gpus=3)
    with mesh.activate():
        victim = on_ranks(os.getpid)[2]
        if is_connected:
            torch.ones(1).reduce("gpu")
        remote(lambda rank: rank == 2 and wait_for(tmp_path / "never"), propagate="inspect")(mesh.process_idx())
        remote(lambda: (tmp_path / os.environ["RANK"]).touch(), propagate="inspect")()
        total = torch.ones(1).reduce("gpu")
        pending = monarch.fetch_shard(total)
        escaped = total.slice_mesh(gpu=0).to_mesh(mesh.slice(gpu=1))
        eventually(lambda: len(os.listdir(tmp_path)) == 2)
        os.kill(victim, signal.SIGKILL)
        for future in (pending, monarch.fetch_shard(torch.ones(1)), monarch.fetch_shard(escaped)):
            with pytest.raises(DeviceException, match=r"rank 2(.|\n)*SIGKILL") as caught:
                future.result(30)
    error = caught.value
    assert (error.message, error.frames[-1].filename) == (str(error), __file__)
    assert isinstance(error.exception, actor.SupervisionError)
    assert "tensor_engine" in error.source_actor_id
    with mesh.slice(gpu=slice(2)).activate():
        assert shards(torch.ones(()).reduce("gpu")) == [2, 2]
    assert isinstance(eventually(lambda: faults)[0], actor.MeshFailure)
    mesh.exit()


def test_a_controller_waits_when_it_is_far_ahead(engine, tmp_path):
    issued, stop = [0], threading.Event()

    def run_ahead():
        with engine.slice(dp=0, tp=0).activate():
            remote(wait_for, propagate="inspect")(tmp_path / "go")
            total = torch.zeros(())
            while not stop.is_set():
                total = total + 1
                issued[0] += 1
            issued.append(total.item())

    def is_waiting():
        stack = traceback.walk_stack(sys._current_frames()[thread.ident])
        return issued[0] > 1000 and any(frame.f_code.co_name == "_wait" for frame, _ in stack)

    thread = threading.Thread(target=run_ahead)
    thread.start()
    try:
        eventually(lambda: is_waiting() or issued[0] > 40_000)
        assert issued[0] < 40_000
    finally:
        stop.set()
        (tmp_path / "go").touch()
        thread.join()
    assert issued[1] == issued[0]


def test_steps_leave_nothing_behind_on_either_side(engine):
    def count():
        gc.collect()
        return sys.getallocatedblocks()

    def counts_after(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.ones(2)).sum().backward()
            model.weight.grad.reduce_("tp")
            fail_on(model.weight.grad.to_mesh(mesh), 0)
            with side.borrow(model.weight)[1]:
                pass
            optimizer.step()
        monarch.inspect(None)
        return count(), on_ranks(count)[0]

    with engine.slice(dp=0).activate() as mesh:
        model, side = torch.nn.Linear(2, 1, bias=False), monarch.Stream("side")
        optimizer = torch.optim.Adam(model.parameters())
        before, after = counts_after(300), counts_after(1000)
    # A leak of one object for each command would be 40,000.
    assert [late - early < 3000 for early, late in zip(before, after, strict=True)] == [True, True], (before, after)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it relies on CUDA calls that fail")
def test_a_stream_that_breaks_outside_any_op_hangs_nobody(monkeypatch):
    def break_cuda():
        """After a device-side assertion, each CUDA call raises: here, the one with which a borrow begins."""
        torch.cuda.is_initialized = lambda: True

    monkeypatch.setattr(actor, "unhandled_fault_hook", lambda failure: None)
    with monarch.local_mesh(gpus_per_host=1) as mesh, mesh.activate():
        x = torch.ones(1)
        on_ranks(break_cuda)
        monarch.Stream("side").borrow(x)[1].drop()
        with pytest.raises(DeviceException, match=r"monarch-stream-main raised"):
            monarch.fetch_shard(x).result(30)
