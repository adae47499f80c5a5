"""Where times come from: defaults, custom timings, the profiler, and the models of the network and the hardware."""

import pytest
import torch

from monarch_hpc import NDSlice
from monarch_hpc.common.messages import CallFunction, Reduce, SendTensor
from monarch_hpc.simulator import Hardware, Simulator
from monarch_hpc.simulator.communication_model import (
    NetworkConfig,
    estimate_collective_time_us,
    estimate_send_time_us,
    tensor_size_bytes,
)
from monarch_hpc.simulator.profiling import RuntimeEstimator, RuntimeProfiler, TimingType

CALL, REDUCE = CallFunction(*[None] * 9), Reduce(*[None] * 10)


def sending(source, target):
    return SendTensor(None, source, target, None, None, None, None)


def test_defaults():
    pair = NDSlice(offset=0, sizes=[2], strides=[1])
    work = [CALL, REDUCE, sending(pair, [2, 3]), sending(pair, [0, 1]), "kernel_launch", "wait_event"]
    assert list(map(RuntimeEstimator().get_runtime, work)) == [10_000, 100_000, 100_000, 1_000, 500, 500]
    for other in ("reduce", 5, (1, 2)):
        with pytest.raises(ValueError, match="has a time"):
            RuntimeEstimator().get_runtime(other)


def test_custom_timings():
    runtime = RuntimeEstimator()
    runtime.set_custom_timing({TimingType.REDUCE: 7, TimingType.SEND_TENSOR: lambda send: len(send.to_ranks)})
    runtime.set_custom_timing({TimingType.WAIT_EVENT: lambda: 9, TimingType.KERNEL_LAUNCH: 0})
    work = [CALL, REDUCE, sending([0], [1, 2]), "wait_event", "kernel_launch"]
    assert list(map(runtime.get_runtime, work)) == [10_000, 7, 2, 9, 0]
    with pytest.raises(TypeError, match="TimingType"):
        runtime.set_custom_timing({"reduce": 1})
    runtime.set_custom_timing({TimingType.REDUCE: lambda _: None})
    with pytest.raises(ValueError, match="gave None"):
        runtime.get_runtime(REDUCE)


def test_the_profiler_runs_five_times_for_each_rank_and_keeps_the_answer():
    runs, profiler = [], RuntimeProfiler(world_size=2)

    def product(a, b):
        runs.append(a.std().item())
        return a @ b

    call = CALL._replace(function=product, args=(torch.empty(4, 8, device="meta"), torch.zeros(8, 2)), kwargs={})
    found = profiler.profile_cmd(call, [0, 1])
    assert [(result.factory.size, result.factory.dtype, us > 0) for result, us in found] == [
        ((4, 2), torch.float32, True)
    ] * 2
    assert profiler.profile_cmd(call, [0, 1]) is found
    assert (len(runs), min(runs) > 0, list(profiler.cached.values())) == (10, True, [found])
    for function in ("aten.mm.default", "torch.mm", torch.ops.aten.mm):
        assert profiler.profile_cmd(call._replace(function=function), [1])[0][0].factory.size == (4, 2)
    with pytest.raises(ValueError, match="world of size 2"):
        profiler.profile_cmd(call, [2])


def test_sizes_and_sends():
    assert [tensor_size_bytes([2, 3], dtype) for dtype in ("float32", "bfloat16", "int64", "new")] == [24, 12, 48, 24]
    assert [estimate_send_time_us(shape, "float32") for shape in ([], [0], [1], [1000, 1000])] == [0, 0, 3, 82]
    assert (
        estimate_send_time_us([1000], "uint8", NetworkConfig(inter_node_bandwidth_gbs=1, single_hop_latency_us=0)) == 1
    )
    with pytest.raises(ValueError, match="contention_factor must be positive"):
        NetworkConfig(contention_factor=0)


@pytest.mark.parametrize(
    ("kind", "small", "within_a_host", "across_hosts"),
    [
        ("reduce_scatter", 14, 875, 16_875),
        ("all_gather", 14, 875, 16_875),
        ("all_to_all", 2, 1750, 33_750),
        ("all_reduce", 8, 1750, 33_750),
        ("other", 8, 1750, 33_750),
    ],
)
def test_collectives(kind, small, within_a_host, across_hosts):
    cases = [([1], 8), ([900, 10**6], 8), ([900, 10**6], 16), ([5], 1), ([], 8), ([0], 8)]
    times = [estimate_collective_time_us(kind, shape, "uint8", ranks) for shape, ranks in cases]
    assert times == [small, within_a_host, across_hosts, 0, 0, 0]


@pytest.mark.parametrize(
    ("work", "microseconds"),
    [
        (lambda x: x + x, 3 * 360),
        (lambda x: x[:1] + 1, 3),
        (lambda x: x.reduce("gpu"), 1750),
        (lambda x: x.reduce("host"), 18_000),
        (lambda x: x.reduce("gpu", "stack"), 7000),
        (lambda x: x.to_mesh(x.mesh), 720),
        (lambda x: x.slice_mesh(gpu=0).to_mesh(x.mesh.slice(gpu=1)), 1002),
        (lambda x: x.slice_mesh(host=0).to_mesh(x.mesh.slice(host=1)), 18_002),
    ],
)
def test_hardware_figures_know_which_links_cross_hosts(work, microseconds):
    sim = Simulator(2, 8, simulate_mode="simulate_with_report_only", hardware=Hardware())
    with sim.mesh.activate():
        x = torch.empty(900 * 10**6, dtype=torch.uint8, device="cuda")
        sim.step()
        work(x)
    assert sim.step()[0] == pytest.approx(microseconds * 1e-6)
