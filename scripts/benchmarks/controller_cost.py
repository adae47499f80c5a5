#!/usr/bin/env python3
"""What a training step costs the controller, against what the whole step costs local torch on one thread.

The model is a Hugging Face Llama of 32 layers and width 64: as many ops as a 7B model, and almost no arithmetic. So
local torch's time is near what plain PyTorch spends to feed a GPU, and a ratio of 1 means that the engine feeds one
as fast. The controller's cost is the CPU time of all its threads, until the step has finished on the worker.

Steps of the two alternate, and each figure is a median. "fixed" has one sequence length, "varying" has a length that
the run has not seen before at each step, and "compiled" is the fixed step under `@compile`. Needs transformers.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import monarch_hpc as monarch

SIZES: dict[str, Any] = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 32}
LENGTH, WARM_UP = 32, 4
BARS = {"fixed": 2.5, "varying": 3, "compiled": 0.2}  # The most that each may cost, in steps of local torch.
Step = Callable[[int], torch.Tensor]


def trainer() -> Step:
    """Return a function that runs one step, here or on the active mesh, and gives its loss."""
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, num_attention_heads=4))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    def step(length: int) -> torch.Tensor:
        tokens = torch.arange(length)[None] % SIZES["vocab_size"]
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def compare(mesh: Any, local_step: Step, engine_step: Step, lengths: list[int]) -> list[float]:
    """Return the median milliseconds of local torch, of the controller's CPU, and of the engine's whole step."""
    local, working, controller, wall = [], [], [], []
    for length in lengths:
        began, used = time.perf_counter(), time.thread_time()
        local_step(length)
        local.append(time.perf_counter() - began)
        working.append(time.thread_time() - used)
        with mesh.activate():
            began, used = time.perf_counter(), time.process_time()
            loss = monarch.inspect(engine_step(length))
            monarch.inspect(None)
            controller.append(time.process_time() - used)
            wall.append(time.perf_counter() - began)
        if not 0 < loss.item() < 10:
            sys.exit(f"The engine's step gave the loss {loss.item()}, so its time means nothing.")
    if (share := statistics.median(working) / statistics.median(local)) < 0.9:
        print(f"The machine is busy: local torch got {share:.0%} of a core, so a ratio is too low.", file=sys.stderr)
    return [1e3 * statistics.median(times) for times in (local, controller, wall)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=10, choices=range(1, 49), metavar="1..48", help="default: 10")
    parser.add_argument("--bars", action="store_true", help="exit with status 1 if a ratio is over its bar")
    options = parser.parse_args()
    fixed = [LENGTH] * options.steps
    varying = sorted(range(8, 57), key=lambda length: abs(length - LENGTH))[1 : options.steps + 1]  # 31, 33, 30, ...

    torch.set_num_threads(1)
    local_step, over = trainer(), []
    with monarch.local_mesh(gpus_per_host=1) as mesh:
        with mesh.activate():
            step = trainer()
        rows = {"fixed": (step, fixed), "varying": (step, varying), "compiled": (monarch.compile(step), fixed)}
        print(f"{'':<9}{'local torch, ms':>17}{'controller CPU, ms':>20}{'ratio':>8}{'bar':>6}{'wall time, ms':>15}")
        for name, (engine_step, lengths) in rows.items():
            compare(mesh, local_step, engine_step, [LENGTH] * WARM_UP)
            local, controller, wall = compare(mesh, local_step, engine_step, lengths)
            print(f"{name:<9}{local:17.0f}{controller:20.1f}{controller / local:8.2f}{BARS[name]:6}{wall:15.0f}")
            over += [name] * (controller / local > BARS[name])
    print(f"over the bar: {', '.join(over)}" if over else "every bar holds")
    return int(options.bars and bool(over))


if __name__ == "__main__":
    sys.exit(main())
