#!/usr/bin/env python3
"""Time 10,000 adds of 100 x 100 tensors in each way, or with --soak, watch the memory of a long run.

"controller" is the CPU time of the whole controller process, and "end to end" the time until the result is back. The
exit status is 1 if the controller spends over 25 us on a dispatched op, or if memory grows by over 8 MiB.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import psutil
import torch

import monarch_hpc as monarch

ADDS, MOST_US, MOST_GROWTH_MIB = 10_000, 25, 8
Adds = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def adds(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    for _ in range(ADDS):
        a = a + b
    return a


def coalesced(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    with monarch.coalescing():
        return adds(a, b)


def measure(place: Any, work: Adds, rounds: int, device: str) -> tuple[float, float]:
    """Return the median microseconds per add, of CPU and of the clock, after two rounds to warm up."""
    samples = []
    for _ in range(2 + rounds):
        cpu, clock = time.process_time(), time.perf_counter()
        with place.activate():
            assert work(torch.zeros(100, 100, device=device), torch.ones(100, 100, device=device))[0, 0].item() == ADDS
        samples.append((time.process_time() - cpu, time.perf_counter() - clock))
    cpu, clock = (statistics.median(column) / ADDS * 1e6 for column in zip(*samples[2:], strict=True))
    return cpu, clock


def race(mesh: Any, rounds: int, device: str) -> bool:
    torch.set_num_threads(1)
    figures = {
        "local": measure(monarch.no_mesh, adds, rounds, device),
        "dispatched": measure(mesh, adds, rounds, device),
        "remote function": measure(mesh, monarch.remote(adds, propagate=torch.add), rounds, device),
        "coalesced": measure(mesh, coalesced, rounds, device),
        "compiled": measure(mesh, monarch.compile(adds), rounds, device),
    }
    print(f"{'us per add':18}{'controller':>12}{'end to end':>12}")
    for name, (cpu, clock) in figures.items():
        print(f"{name:18}{cpu:12.2f}{clock:12.2f}")
    return figures["dispatched"][0] <= MOST_US


def soak(mesh: Any, steps: int) -> bool:
    """Train with Adam and a collective, and never fetch, so that the controller runs as far ahead as it may."""
    sizes = []
    with mesh.activate():
        processes = [psutil.Process(), psutil.Process(monarch.remote(os.getpid).call().get().values()[0])]
        model = torch.nn.Linear(8, 8, bias=False)
        optimizer = torch.optim.Adam(model.parameters())
        print(f"{'step':>8}{'controller, MiB':>18}{'worker, MiB':>14}")
        for step in range(1, steps + 1):
            model(torch.randn(4, 8)).square().mean().backward()
            monarch.reduce_(model.weight.grad, "gpu", "avg")
            optimizer.step()
            optimizer.zero_grad()
            if step % (steps // 10) == 0:
                sizes.append([process.memory_info().rss / 2**20 for process in processes])
                print(f"{step:8}{sizes[-1][0]:18.1f}{sizes[-1][1]:14.1f}", flush=True)
    return all(last - first <= MOST_GROWTH_MIB for first, last in zip(sizes[0], sizes[-1], strict=True))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--device", default="cpu", help="where the adds run, such as cuda")
    parser.add_argument("--soak", type=int, nargs="?", const=100_000, metavar="STEPS")
    args = parser.parse_args()
    with monarch.local_mesh(gpus_per_host=2 if args.soak else 1) as mesh:
        return int(not (soak(mesh, max(args.soak, 10)) if args.soak else race(mesh, args.rounds, args.device)))


if __name__ == "__main__":
    sys.exit(main())
