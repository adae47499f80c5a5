#!/usr/bin/env python3
"""Compare the calibrated simulator with real runs of two examples on two ranks, or with --scale, time it.

With --models, it calibrates on a Hugging Face Llama alone, and predicts that and other architectures on one rank.

Each round times two real steps, calibrates, and times two more. The figures are medians over the rounds. Real memory
is the most that torch's allocator has handed out on a rank, by its own profiler. The exit status is 1 if a bar fails.
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import monarch_hpc as monarch

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
MOST_TIME_ERROR, MOST_MEMORY_ERROR = 0.2, 0.1
MOST_SECONDS, MOST_MIB, MOST_GROWTH = 60, 2048, 2
NAMES = {"tensor_parallel": {"host": "dp", "gpu": "tp"}, "pipeline": {"gpu": "stage"}}
LAYERS = {"num_hidden_layers": 4, "num_attention_heads": 8}
# By the name of an architecture: its class, its sizes, and those of a batch.
MODELS: dict[str, tuple[str, dict[str, Any], tuple[int, int]]] = {
    "llama": (
        "AutoModelForCausalLM",
        {**LAYERS, "hidden_size": 512, "intermediate_size": 1376, "vocab_size": 4096},
        (4, 256),
    ),
    "gpt2": ("AutoModelForCausalLM", {**LAYERS, "hidden_size": 384, "vocab_size": 8192}, (6, 192)),
    "bert": (
        "AutoModelForMaskedLM",
        {**LAYERS, "hidden_size": 640, "intermediate_size": 2560, "vocab_size": 3000},
        (8, 96),
    ),
    "vit": ("AutoModelForImageClassification", {**LAYERS, "hidden_size": 448, "intermediate_size": 1792}, (6, 224)),
    "gpt_neox": (
        "AutoModelForCausalLM",
        {**LAYERS, "hidden_size": 576, "intermediate_size": 2304, "vocab_size": 5000},
        (3, 320),
    ),
    "resnet": ("AutoModelForImageClassification", {"depths": [1, 1, 2, 1]}, (8, 160)),
    "t5": (
        "AutoModelForSeq2SeqLM",
        {"num_layers": 2, "d_model": 512, "vocab_size": 6000, "decoder_start_token_id": 0},
        (6, 128),
    ),
}


def waited(step: Callable[[], Any], mesh: Any) -> float:
    start = time.perf_counter()
    step()
    with mesh.activate():
        monarch.inspect(None)
    return time.perf_counter() - start


def real_peak_mb(build: Callable[[], Callable[[], Any]], mesh: Any, folder: Path) -> float:
    profiler = importlib.import_module("monarch_hpc.profiler")
    with mesh.activate(), profiler.profile(on_trace_ready=folder, profile_memory=True):
        step = build()
        step(), step()
    return max(peak_bytes(json.loads(path.read_text())["traceEvents"]) for path in folder.glob("trace_*")) / 1e6


def peak_bytes(events: list[dict[str, Any]]) -> int:
    """The profiler's own total misses what gloo's threads free. A block whose address is given out again is gone."""
    live: dict[int, int] = {}
    peak = 0
    for event in sorted((event for event in events if event["name"] == "[memory]"), key=lambda event: event["ts"]):
        start, size = event["args"]["Addr"], event["args"]["Bytes"]
        live.pop(start, None)
        if size > 0:
            live = {other: length for other, length in live.items() if other + length <= start or other >= start + size}
            live[start] = size
            peak = max(peak, sum(live.values()))
    return peak


def compare(name: str, rounds: int, folder: Path) -> bool:
    example = importlib.import_module(name)
    config = example.Config(width=512, heads=8, layers=2, vocabulary=512, context=128, batch=16)
    sim = monarch.Simulator(1, 2, simulate_mode="simulate_with_report_only")
    simulated = example.trainer(config, sim.mesh.rename(**NAMES[name]))
    for _ in range(2):  # The first step also makes the optimizer's state.
        simulated()
        sim.step(quiet=True)
    with monarch.local_mesh(gpus_per_host=2) as mesh:
        view = mesh.rename(**NAMES[name])
        peak = real_peak_mb(lambda: example.trainer(config, view), mesh, folder)
        real, pairs = example.trainer(config, view), []
        waited(real, mesh)
        for _ in range(rounds):
            times = [waited(real, mesh) for _ in range(2)]
            sim.calibrate(mesh, folder / "calibration.json")
            times += [waited(real, mesh) for _ in range(2)]
            simulated()
            seconds, simulated_peak = sim.step(quiet=True)
            pairs.append((statistics.median(times) * 1e3, seconds * 1e3))
    return show(name, pairs, peak, simulated_peak)


def show(name: str, pairs: list[tuple[float, float]], peak: float, simulated_peak: float) -> bool:
    """Print the real and the simulated milliseconds of the rounds, and the peaks. Say whether the bars hold."""
    errors = sorted(predicted / measured - 1 for measured, predicted in pairs)
    measured, predicted = map(statistics.median, zip(*pairs, strict=True))
    spread = f"  ({errors[0]:+.1%} to {errors[-1]:+.1%} in single rounds)"
    print(f"{name:18}{'step, ms':10}{measured:10.1f}{predicted:12.1f}{predicted / measured - 1:+9.1%}{spread}")
    print(f"{name:18}{'peak, MB':10}{peak:10.1f}{simulated_peak:12.1f}{simulated_peak / peak - 1:+9.1%}", flush=True)
    return abs(predicted / measured - 1) <= MOST_TIME_ERROR and abs(simulated_peak / peak - 1) <= MOST_MEMORY_ERROR


def model_trainer(name: str, mesh: Any) -> Callable[[], Any]:
    """Return a training step of a stock model with AdamW, each with other sizes."""
    transformers = importlib.import_module("transformers")
    kind, config, (batch, length) = MODELS[name]
    with mesh.activate():
        model = getattr(transformers, kind).from_config(transformers.AutoConfig.for_model(name, **config))
        optimizer = torch.optim.AdamW(model.parameters())

    def step() -> None:
        with mesh.activate():
            if "Image" in kind:
                inputs, labels = torch.randn(batch, 3, length, length), torch.randint(2, (batch,))
            else:
                inputs = labels = torch.randint(config["vocab_size"], (batch, length))
            model(inputs, labels=labels).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return step


def simulate_model(name: str, **options: Any) -> tuple[Any, tuple[float, float]]:
    sim = monarch.Simulator(1, 1, simulate_mode="simulate_with_report_only", **options)
    step = model_trainer(name, sim.mesh)
    step(), sim.step(quiet=True), step()  # The first step also makes the optimizer's state.
    return sim, sim.step(quiet=True)


def compare_models(rounds: int, folder: Path) -> bool:
    file, llama = folder / "calibration.json", simulate_model("llama")[0]
    pairs: dict[str, list[tuple[float, float]]] = {name: [] for name in MODELS}
    with monarch.local_mesh(gpus_per_host=1) as mesh:
        peaks = {name: real_peak_mb(partial(model_trainer, name, mesh), mesh, folder / name) for name in MODELS}
        steps = {name: model_trainer(name, mesh) for name in MODELS}
        for step in steps.values():
            waited(step, mesh)
        simulated_peaks = {}
        for _ in range(rounds):
            before = {name: [waited(step, mesh) for _ in range(2)] for name, step in steps.items()}
            llama.calibrate(mesh, file, typical=True)
            for name, step in steps.items():
                real = statistics.median([*before[name], waited(step, mesh), waited(step, mesh)])
                seconds, simulated_peaks[name] = simulate_model(name, calibration=file)[1]
                pairs[name].append((real * 1e3, seconds * 1e3))
    return all([show(name, pairs[name], peaks[name], simulated_peaks[name]) for name in MODELS])  # noqa: C419


def cost(hosts: int, folder: str) -> tuple[float, float]:
    """Return the seconds and the peak MiB of the whole example."""
    start, command = (
        time.perf_counter(),
        [sys.executable, f"{EXAMPLES}/simulate.py", f"--hosts={hosts}", "--out", folder],
    )
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit("examples/simulate.py has failed")
    seconds, mib = time.perf_counter() - start, usage.ru_maxrss / 1024
    print(f"{hosts:4} hosts x 8: {seconds:.1f} s, {mib:.0f} MiB")
    return seconds, mib


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", action="store_true")
    parser.add_argument("--models", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.scale:
            small, large = cost(64, folder), cost(640, folder)
            grows = any(many > MOST_GROWTH * few for few, many in zip(small, large, strict=True))
            return int(grows or small[0] > MOST_SECONDS or small[1] > MOST_MIB)
        sys.path.insert(0, str(EXAMPLES))
        print(f"{'':28}{'real':>10}{'simulated':>12}{'error':>9}")
        if args.models:
            return int(not compare_models(args.rounds, Path(folder)))
        passed = [compare(name, args.rounds, Path(folder, name)) for name in NAMES]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
