"""Random generators, memory snapshots, the profiler and timers."""

import json
import time

import pytest
import torch
from tensors.tools import draws, on_ranks, shards

import monarch_hpc as monarch
from monarch_hpc import memory, profiler, random, timer
from monarch_hpc.builtins import random as seeds
from monarch_hpc.timer import ExecutionTimer

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this is what happens without CUDA")


@without_gpu
def test_the_cuda_functions_do_nothing_without_it(mesh, tmp_path):
    seeds.manual_seed_cuda_remote(1), seeds.manual_seed_all_cuda_remote(1)
    seeds.set_rng_state_all_cuda_remote(states := seeds.get_rng_state_all_cuda_remote())
    assert (states, random.get_state().cuda.shape) == ([], (0,))
    for call in (memory.record_memory_history, lambda: memory.dump_memory_snapshot(dir_snapshots=tmp_path)):
        with pytest.warns(UserWarning, match="without CUDA"):
            call()
    assert list(tmp_path.iterdir()) == []


def test_states(mesh):
    state = random.get_state()
    seeded = random.new_state(mesh.rank("dp"))
    first = draws()
    random.set_state(state)
    assert (type(state), draws()) == (random.State, first)
    random.set_state(seeded)
    a, b, c, d = draws()
    assert a == b != c == d
    random.make_deterministic()
    assert on_ranks(torch.are_deterministic_algorithms_enabled) == [True] * 4


@pytest.mark.parametrize(("schedule", "products"), [(None, 4), (profiler.Schedule(1, 1, 2, repeat=1), 2)])
def test_the_profiler_writes_a_trace_for_each_worker(engine, tmp_path, schedule, products):
    side = monarch.Stream("side")
    with engine.slice(dp=1).activate():
        with profiler.profile(on_trace_ready=tmp_path, schedule=schedule, record_shapes=True) as profile:
            for _ in range(4):
                with profiler.record_function("product"):
                    torch.ones(3, 3) @ torch.ones(3, 3)
                with side.activate():
                    torch.ones(1).sin()
                monarch.inspect(None)
                profile.step()
                monarch.inspect(None)  # A step is ordered only with the stream that started the profiler.
        with pytest.raises(TypeError, match="folder"):
            profiler.profile(on_trace_ready=print)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["trace_2.json", "trace_3.json"]
    names = [event["name"] for event in json.loads((tmp_path / "trace_3.json").read_text())["traceEvents"]]
    aside = products if torch.__version__ >= "2.7" else 0  # Older torch profiles only one thread.
    assert [names.count(name) for name in ("product", "aten::mm", "aten::sin")] == [products, products, aside]


def test_timers():
    ExecutionTimer.reset()
    assert ExecutionTimer.get_latest_measurement("nap") == 0.0
    for seconds in (0.02, 0):
        with ExecutionTimer.time("nap", use_cpu=True):
            time.sleep(seconds)
    ExecutionTimer.start(), ExecutionTimer.stop()
    summary = ExecutionTimer.summary()
    nap = summary["nap"]
    assert (nap["count"], summary["default"]["count"]) == (2, 1)
    assert nap["max_ms"] >= 20
    assert nap["total_ms"] == pytest.approx(nap["min_ms"] + nap["max_ms"]) == 2 * nap["mean_ms"]
    assert ExecutionTimer.get_latest_measurement("nap") in (nap["min_ms"], nap["max_ms"])
    with pytest.raises(RuntimeError, match="not running"):
        ExecutionTimer.stop("nap")
    ExecutionTimer.reset()
    assert ExecutionTimer.summary() == {}


def test_timers_on_the_workers(mesh):
    monarch.remote(timer.execution_timer_start, propagate="inspect")("nap", use_cpu=True)
    monarch.remote(time.sleep, propagate="inspect")(0.02)
    monarch.remote(timer.execution_timer_stop, propagate="inspect")("nap")
    mean, latest = (
        monarch.remote(f)("nap") for f in (timer.get_execution_timer_average_ms, timer.get_latest_timer_measurement)
    )
    assert mean.dtype == latest.dtype == torch.float64
    assert shards(mean) == shards(latest)
    assert min(shards(mean)) >= 20


def test_the_profiler_can_watch_memory(engine, tmp_path):
    with engine.slice(dp=0, tp=0).activate(), profiler.profile(on_trace_ready=tmp_path, profile_memory=True):
        torch.ones(1000)
    events = json.loads((tmp_path / "trace_0.json").read_text())["traceEvents"]
    assert 4000 in [event["args"]["Bytes"] for event in events if event["name"] == "[memory]"]
