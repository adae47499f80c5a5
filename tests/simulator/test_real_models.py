"""What stock models and optimizers need of the simulator."""

import inspect
import json
from pathlib import Path

import pytest
import torch
from stored import STORED
from torch.nn import functional

import monarch_hpc as monarch
from monarch_hpc.simulator import Hardware, NetworkConfig, Simulator
from monarch_hpc.simulator.costs import typical

OPTIMIZERS = [kind for kind in vars(torch.optim).values() if isinstance(kind, type)]
OPTIMIZERS = [kind for kind in OPTIMIZERS if kind not in (torch.optim.Optimizer, torch.optim.SparseAdam)]


def simulator(hosts=1, gpus=1, **options):
    return Simulator(hosts, gpus, simulate_mode="simulate_with_report_only", **options)


def seconds(sim, work):
    sim.step(quiet=True)
    with sim.mesh.activate():
        work()
    return sim.step(quiet=True)[0]


def test_values_that_follow_from_the_program_are_read_as_they_are():
    sim = simulator(gpus=2)
    with sim.mesh.activate():
        positions = torch.arange(6, device="cuda").expand(2, 6)
        assert (positions.diff() == 1).all()
        mask = torch.tensor([1, 1, 0]).to("cuda")
        mask[1:].add_(2)
        sim.step(quiet=True)
        assert (mask.tolist(), mask.to_mesh(sim.mesh).sum().item()) == ([1, 3, 2], 6)
        mask[:1].copy_(sim.mesh.rank("gpu"))
        assert (mask.tolist(), torch.rand(()).item(), monarch.inspect(positions).tolist()[0]) == ([0] * 3, 0, [0] * 6)
    sim.step(quiet=True)
    assert sim.reports[0].guesses == ()
    (line,) = sim.reports[1].guesses
    assert "torch.rand(())" in line and line[:60] in str(sim.reports[1])


def test_a_llama_needs_as_much_with_and_without_its_cache():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
    )
    peaks = []
    for use_cache in (False, True):
        with (sim := simulator()).mesh.activate(), torch.device("cuda"):
            tokens = torch.zeros(2, 512, dtype=torch.int64)
            transformers.LlamaForCausalLM(config).bfloat16()(tokens, labels=tokens, use_cache=use_cache).loss.backward()
        peaks.append(sim.step(quiet=True)[1])
        assert not sim.reports[0].guesses
    assert peaks[0] == pytest.approx(peaks[1], rel=0.1)


def test_every_stock_optimizer_steps_in_each_of_its_ways():
    for kind in OPTIMIZERS:
        for way in [{}, *({name: True} for name in ("foreach", "fused") if name in inspect.signature(kind).parameters)]:
            device = "cpu" if kind is torch.optim.Adagrad and "fused" in way else "cuda"
            with (sim := simulator()).mesh.activate():
                weight = torch.nn.Parameter(torch.randn(500, 500, device=device))
                optimizer = kind([weight], lr=0.1, **way)
                for _ in range(2):
                    optimizer.step(lambda weight=weight: ((loss := weight.square().sum()).backward(), loss)[1])
            assert 2 <= sim.step(quiet=True)[1] < 20, (kind, way)


TOUCHED = {  # In MB, of a table of 400 and 100 of its rows.
    lambda table, rows, values: table.clone(): 800,
    lambda table, rows, values: torch.empty_like(table): 0,
    lambda table, rows, values: torch.zeros_like(table): 400,
    lambda table, rows, values: table.fill_(1): 400,
    lambda table, rows, values: torch.neg(table, out=table): 800,
    lambda table, rows, values: functional.embedding(rows, table): 0.8,
    lambda table, rows, values: table[rows]: 0.8,
    lambda table, rows, values: table.index_add_(0, rows, values): 1.2,
    lambda table, rows, values: table.index_fill_(0, rows, 1): 0.8,
    lambda table, rows, values: table.__setitem__(rows, 1): 0.8,
}


def test_an_op_costs_the_memory_that_it_touches():
    sim = simulator(hardware=Hardware(memory_bandwidth_gbs=1, least_us=0))
    with sim.mesh.activate():
        tensors = torch.ones(100_000, 1000), torch.arange(100), torch.ones(100, 1000)
    found = [1e3 * seconds(sim, lambda op=op: op(*tensors)) for op in TOUCHED]
    assert found == pytest.approx(list(TOUCHED.values()), rel=0.02)


def test_arithmetic_counts_in_inference_mode_and_for_any_gradient_of_a_convolution():
    sim = simulator(hardware=Hardware(teraflops=1e-6, least_us=0))
    with sim.mesh.activate():
        x, kernel = torch.ones(1, 10, 10, 10), torch.ones(10, 10, 1, 1, requires_grad=True)
        out = functional.conv2d(x, kernel)
    assert seconds(sim, lambda: out.backward(x)) == pytest.approx(0.02, rel=0.01)
    assert seconds(sim, torch.inference_mode()(lambda: functional.linear(x, x[0, 0]))) == pytest.approx(0.02, rel=0.01)


def test_collectives_cross_the_network_where_the_simulators_hosts_end():
    def milliseconds(gpus, view, **network):
        sim = simulator(2, gpus, hardware=Hardware(network=NetworkConfig(single_hop_latency_us=0, **network)))
        with (mesh := view(sim.mesh)).activate():
            gradient = torch.ones(25_000_000, device="cuda")
        return round(1e3 * seconds(sim, lambda: gradient.reduce_(mesh.names[-1])), 1)

    assert milliseconds(4, lambda mesh: mesh.slice(gpu=0)) == 2.0
    assert milliseconds(16, lambda mesh: mesh) == 0.2
    assert milliseconds(4, lambda mesh: mesh.slice(gpu=0), gpus_per_node=8) == 0.1
    assert milliseconds(3, lambda mesh: mesh.flatten("all").split(all=("dp", "tp"), tp=2)) == 2.0


def test_a_calibration_of_typical_ops_serves_another_program(monkeypatch):
    monkeypatch.setattr(typical, "_ROWS_AND_WIDTHS", [(64, 128)])
    with (sim := simulator()).mesh.activate():
        torch.ones(8) + 1
    with monarch.local_mesh(gpus_per_host=1) as real:
        sim.calibrate(real, typical=True)
    assert {"gelu", "native_layer_norm_backward"} < {
        one[0] for one in json.loads(Path("calibration.json").read_text())["amounts"].values()
    }
    later = simulator(calibration="calibration.json")
    assert seconds(later, lambda: functional.gelu(torch.ones(50, 100))) > 0
    assert later.reports[-1].sources == {"calibrated ops of other sizes": 2}


def test_a_calibration_of_version_2_scales_to_other_sizes():
    sim = simulator(calibration=STORED / "simulator/calibration_2.json")
    with sim.mesh.activate():
        x, ids = torch.ones(1500, 1000), torch.arange(1_500_000)
    assert seconds(sim, x.tanh) == pytest.approx(1e-6 + 1.5 * 0.003)  # As the larger of the two that it has.
    assert seconds(sim, lambda: ids + 1) == pytest.approx(1e-6 + 3 * 0.003)  # As any op, since its own is tiny.
