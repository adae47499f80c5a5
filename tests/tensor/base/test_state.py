"""Torch's generators and flags follow the program to the workers."""

import contextlib
import itertools
import os
import random
import signal
import sys
import time

import pytest
import torch
from kit import wait_for
from tensors.tools import on_ranks, shards
from torch.backends import cuda, cudnn

import monarch_hpc as monarch
from monarch_hpc.actor import local_proc_mesh, this_host
from monarch_hpc.builtins.random import set_manual_seed_remote


def drawn(seed, *counts):
    generator = torch.Generator().manual_seed(seed)
    with monarch.no_mesh.activate():
        return [torch.rand(count, generator=generator).tolist() for count in counts]


@pytest.mark.parametrize("seeding", ["", "torch.manual_seed(2**50)", "torch.default_generator.manual_seed(7)"])
def test_ranks_differ_unless_the_script_is_seeded(sh, seeding):
    source = f"""
import torch
{seeding}
start = torch.get_rng_state()
import monarch_hpc as monarch
with monarch.local_mesh(gpus_per_host=2) as mesh, mesh.activate():
    numbers = monarch.inspect(torch.rand(2).reduce("gpu", "stack"))
after = torch.rand(2)
torch.set_rng_state(start)
print(numbers[0].equal(numbers[1]), numbers[0].equal(torch.rand(2)), after.equal(torch.rand(2)))
"""
    assert sh.run(sys.executable, "-c", source).stdout.split() == [str(bool(seeding)), "True", "True"]


def test_a_seed_under_a_slice_goes_to_its_ranks(mesh):
    torch.manual_seed(1)
    with mesh.slice(dp=1).activate():
        torch.manual_seed(2)
    assert shards(torch.rand(2)) == drawn(1, 2) * 2 + drawn(2, 2) * 2


def test_ranks_that_were_seeded_apart_and_the_script_draw_their_own_numbers(mesh):
    set_manual_seed_remote(0, mesh.rank("tp"))
    with monarch.no_mesh.activate():
        torch.manual_seed(9)
    first = torch.rand(3)
    with monarch.no_mesh.activate():
        assert [torch.rand(3).tolist()] == drawn(9, 3)
    assert (
        list(zip(shards(first), shards(torch.rand(2)), strict=True)) == [(*drawn(seed, 3, 2),) for seed in (0, 1)] * 2
    )
    torch.manual_seed(9)
    assert shards(torch.rand(2)) == drawn(9, 2) * 4


def test_the_scripts_own_draws_leave_a_rank_with_another_seed_alone(mesh):
    torch.manual_seed(1)
    with mesh.slice(tp=0).activate():
        torch.manual_seed(0)
    torch.rand(0)
    with monarch.no_mesh.activate():
        here = torch.rand(3).tolist()
        with torch.random.fork_rng():
            torch.manual_seed(9)
            torch.rand(1)
    assert [here, *shards(torch.rand(2))[:2]] == [*drawn(0, 3, 2), *drawn(1, 2)]


def test_streams_draw_in_the_scripts_order(mesh, tmp_path):
    torch.manual_seed(0)
    side = monarch.Stream("side")
    with side.activate():
        monarch.remote(wait_for, propagate="inspect")(tmp_path / "go")
        first = torch.rand(2)
    second = monarch.fetch_shard(torch.rand(2))
    (tmp_path / "go").touch()
    with side.activate():
        assert [shards(first)[0], second.get(60).tolist()] == drawn(0, 2, 2)


def test_a_replay_follows_a_new_seed(mesh):
    draw = monarch.compile(lambda: torch.rand(2))
    for seed in range(4):
        with monarch.no_mesh.activate():
            torch.manual_seed(seed)
        assert [shards(draw())[3], shards(draw())[3]] == drawn(seed, 2, 2)


def read_flags():
    return (
        torch.get_float32_matmul_precision(),
        cuda.matmul.allow_tf32,
        cudnn.allow_tf32,
        cudnn.benchmark,
        cuda.flash_sdp_enabled(),
        cuda.matmul.allow_bf16_reduced_precision_reduction,
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.get_default_dtype(),
    )


def write_flags(precision, _, tf32, benchmark, flash, reduced, deterministic, warn_only, dtype):
    torch.set_float32_matmul_precision(precision)
    cudnn.allow_tf32, cudnn.benchmark, cuda.matmul.allow_bf16_reduced_precision_reduction = tf32, benchmark, reduced
    cuda.enable_flash_sdp(flash)
    torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
    torch.set_default_dtype(dtype)


def test_each_call_runs_under_the_flags_of_its_moment(mesh):
    choose, before, expected, answers = random.Random(0), read_flags(), [], []
    try:
        for _ in range(20):
            precision, dtype = choose.choice(["highest", "high", "medium"]), choose.choice([torch.float, torch.double])
            write_flags(precision, *(choose.random() < 0.5 for _ in range(7)), dtype)
            expected.append([read_flags()] * 4)
            with monarch.Stream(choose.choice("ab")).activate():
                answers.append(monarch.remote(read_flags).call())
    finally:
        write_flags(*before)
    assert [answer.get(60).values() for answer in answers] == expected
    assert on_ranks(read_flags) == [before] * 4


def test_a_flag_that_a_worker_has_set_stays_until_the_script_changes_it(mesh):
    on_ranks(lambda: setattr(torch.backends.cudnn, "benchmark", True))
    with cudnn.flags(enabled=True, deterministic=True):
        assert (
            on_ranks(lambda: (torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic)) == [(True, True)] * 4
        )
    on_ranks(lambda: setattr(torch.backends.cudnn, "benchmark", False))


def test_flags_set_inside_a_compiled_function_hold_only_there(mesh):
    @monarch.compile
    def halves(x):
        torch.set_default_dtype(torch.float64)
        try:
            return x / 2
        finally:
            torch.set_default_dtype(torch.float32)

    for _ in range(3):
        made = monarch.inspect([halves(torch.arange(2)), torch.arange(2) / 2])
        assert [one.dtype for one in made] == [torch.float64, torch.float32]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_seed_holds_for_ranks_that_are_threads(ranks):
    procs = local_proc_mesh(gpus=ranks)
    with procs.activate() as mesh:
        made = []
        for seed in range(2):
            torch.manual_seed(seed)
            made += [torch.rand(2), torch.rand(3)]
        assert [shards(one)[-1] for one in made] == drawn(0, 2, 3) + drawn(1, 2, 3)
    mesh.exit()
    procs.stop().get(60)


def test_ctrl_c_at_any_line_of_sending_repeats_and_loses_nothing(mesh):
    """The signal's handler runs where a trace function asks for it."""
    total, flush = torch.zeros(2), type(mesh.client).flush.__code__

    def interrupt_at(left):
        def trace(frame, event, _):
            nonlocal left
            if frame.f_code is not flush:
                return None
            if event == "line" and not (left := left - 1):
                signal.raise_signal(signal.SIGINT)
            return trace

        return trace

    interrupted = 0
    for line in range(1, 7):
        for _ in range(3):
            total.add_(1)
        sys.settrace(interrupt_at(line))
        try:
            monarch.fetch_shard(total)
        except KeyboardInterrupt:
            interrupted += 1
        finally:
            sys.settrace(None)
    assert interrupted > 3
    assert shards(total) == [[18, 18]] * 4


def test_a_remote_function_can_name_an_attention_kernel(mesh):
    from torch.nn.attention import SDPBackend

    assert on_ranks(lambda given: given == SDPBackend.MATH, SDPBackend.MATH) == [True] * 4


def test_an_engine_forgets_the_flags_of_its_procs_spawn_and_of_an_earlier_engine():
    before = read_flags()
    changed = ("high", True, False, False, False, False, True, True, torch.float64)
    try:
        write_flags(*changed)
        procs = this_host().spawn_procs({"gpus": 1}, lambda: setattr(torch.backends.cudnn, "benchmark", True))
        procs.initialized.get(60)
        for flags in (before, changed, before):
            write_flags(*flags)
            mesh = monarch.spawn_tensor_engine(procs)
            with mesh.activate():
                assert on_ranks(read_flags) == [(*flags[:3], True, *flags[4:])]
            mesh.exit()
    finally:
        write_flags(*before)
    procs.stop().get(60)


def test_seeds_states_and_the_scripts_draws_keep_their_order_in_blocks_and_on_streams(mesh):
    side, draw = monarch.Stream("side"), monarch.compile(lambda: torch.rand(1))
    with pytest.raises(KeyError), monarch.coalescing():
        torch.manual_seed(5)
        raise KeyError
    with monarch.coalescing():
        made = [torch.rand(1)]
        with monarch.no_mesh.activate():
            made.append(torch.rand(1))
    for _ in range(3):
        with side.activate():
            monarch.remote(time.sleep, propagate="inspect")(0.02)  # It gives a wrong order its chance.
            torch.rand(1)
        with torch.random.fork_rng():
            torch.rand(1)
        made.append(draw())
    expected = drawn(5, *[1] * 8)
    assert [one.tolist() for one in made] == [expected[index] for index in (0, 1, 3, 5, 7)]


def test_ctrl_c_at_any_line_of_a_block_leaves_the_engine_usable(engine):
    """A block runs whole or not at all, and the mesh stays active."""
    row, package = engine.slice(dp=0), os.path.dirname(monarch.tensor.__file__)
    with row.activate():
        other = torch.zeros(1)

    def trace(frame, event, _):
        nonlocal left
        is_chosen = frame.f_code.co_name in ("join", "release", "send", "_begin", "_unwind")
        if not frame.f_code.co_filename.startswith(package) or not is_chosen:
            return None
        if event == "line" and not (left := left - 1):
            raise KeyboardInterrupt
        return trace

    with engine.activate():
        for line in itertools.count(1):
            total, left = torch.zeros(2), line
            sys.settrace(trace)
            with contextlib.suppress(KeyboardInterrupt):
                other + 1
                with monarch.coalescing():
                    total.add_(1).add_(1)
            sys.settrace(None)
            assert (torch.ones(1).mesh, total.tolist() in ([0, 0], [2, 2])) == (engine, True)
            if left > 0:
                break
    assert line > 20


def test_ctrl_c_in_a_finalizer_is_not_lost(mesh, monkeypatch):
    def interrupt(command):
        monkeypatch.undo()
        raise KeyboardInterrupt

    def work():
        tensor = torch.ones(1)
        monkeypatch.setattr(mesh.client, "post", interrupt)
        del tensor
        return "lost"

    with pytest.raises(KeyboardInterrupt):
        work()


def test_many_fetches_leave_no_backlog_for_the_exit(mesh):
    for _ in range(300):
        torch.ones(2).sum().item()
    assert mesh.client.backend._tasks.qsize() <= 2
