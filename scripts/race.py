#!/usr/bin/env python3
"""Race monarch_hpc against torchmonarch: the same workloads, in turn, in one run.

Each interpreter needs torch, numpy and psutil; the peer's needs torchmonarch. Lower figures are better.
The workload `nodes` runs only when it is named, on the login node of a cluster with two idle nodes.
With --bars, the exit status is 1 if a speed-up is under its bar.
"""

import argparse
import compileall
import json
import math
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

# Workload -> figure -> the least speed-up over the peer (None: reported only).
BARS: dict[str, dict[str, float | None]] = {
    "calls": {"round trip, us": 5, "pipelined call, us": 5, "one-way message, us": 5, "actor to actor, us": 5},
    "start": {"start 8 procs, s": 3, "memory 8 procs, MiB": 3, "idle 8 procs, % core": None},
    "start_torch": {"start 8 torch procs, s": 2, "memory 8 torch procs, MiB": 2.5},
    "fan_out": {"call 32 procs, ms": 4},
    "payloads": {"1 KiB tensor echo, us": 5, "64 MiB to 1 proc, ms": 3, "64 MiB to 4 procs, ms": 5},
    "rdma": {"RDMABuffer 256 MiB, ms": 4},
    "dispatch": {"tensor op, us": 20},
    "varied": {
        "200 dataclasses, us": 2,
        "state dict of 300 tensors, ms": 10,
        "tensor of 1-32 MiB summed, ms": 6,
        "tensor of 1-32 MiB returned, ms": 6,
        "array of 10-500 KiB echoed, us": 6,
        "bytes of 1-8 MiB, ms": 1.3,
        "port message, us": 10,
        "call to one of 8 by slice, us": 10,
        "8 actors call one, us": 10,
        "call that raises, us": 5,
        "printed line, us": 0.7,
        "spawn an actor on 8 procs, ms": 5,
        "spawn and stop 2 procs, ms": 20,
    },
    "patterns": {
        "1-16 MiB cast to 8 and summed, ms": None,
        "0.1-4 MiB from each of 8, ms": None,
        "1-16 MiB changed in place, ms": None,
        "pipelined array of 10-500 KiB, us": None,
        "image on a channel, us": None,
        "text of 3-900 kB, us": None,
    },
    "nodes": {"nodes: round trip, us": 3, "nodes: 256 MiB argument, ms": None, "nodes: 256 MiB read, ms": None},
}
# Figure -> the plain socket copy of the same run, whose speed ours must reach SOCKET_SHARE of.
SOCKETS = {
    "nodes: 256 MiB argument, ms": "socket to new memory, ms",
    "nodes: 256 MiB read, ms": "socket to old memory, ms",
}
SOCKET_SHARE = 0.7
SEEDED = ("varied", "patterns")


def measure(python: str, package: str, workload: str, seed: int) -> dict[str, float]:
    script = Path(__file__).parent / "benchmarks" / ("race_varied.py" if workload in SEEDED else "race_workloads.py")
    done = subprocess.run([python, script, package, workload, str(seed)], capture_output=True, text=True, timeout=600)
    if done.returncode:
        sys.exit(f"{done.stderr[-2000:]}\n{package} failed the workload {workload}")
    return json.loads(next(line for line in done.stdout.splitlines() if line.startswith('{"')))


def plot(gains: dict[str, float], path: Path) -> None:
    """Draw each speed-up as a bar, on a logarithmic scale from 1x to 100x."""
    parts, bottom = [], 20 * len(gains) + 5
    for tick in (1, 3, 10, 30, 100):
        x = round(220 + 200 * math.log10(tick))
        parts.append(f'<path d="M{x} 5V{bottom}" stroke="#ccc"/><text x="{x - 8}" y="{bottom + 15}">{tick}x</text>')
    for row, (figure, gain) in enumerate(gains.items()):
        y, width = 20 * row + 8, 200 * math.log10(min(max(gain, 1), 100))
        parts.append(
            f'<text x="212" y="{y + 11}" text-anchor="end">{figure.rpartition(",")[0]}</text>'
            f'<rect x="220" y="{y}" width="{width:.0f}" height="14" fill="#37a"/>'
            f'<text x="{225 + width:.0f}" y="{y + 11}">{gain:.1f}x</text>'
        )
    size = f'width="680" height="{bottom + 25}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    path.write_text("\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(BARS)[:-1], help=" ".join(BARS))
    parser.add_argument("--peer", required=True, help="the Python that has torchmonarch")
    parser.add_argument("--ours", default=sys.executable, help="the Python that has monarch_hpc")
    parser.add_argument("--rounds", type=int, default=3, help="figures are medians over this many")
    parser.add_argument("--seed", type=int, default=0, help="for the sizes that vary")
    parser.add_argument("--bars", action="store_true")
    parser.add_argument("--plot", type=Path, metavar="FILE.svg")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(BARS):
        parser.error(f"there is no workload {min(unknown)}; choose from {', '.join(BARS)}")
    compileall.compile_dir(Path(__file__).parents[1] / "monarch_hpc", quiet=2)  # As pip does for the peer.

    short, gains = [], {}
    print(f"{'':36}{'ours':>10}{'peer':>10}{'speed-up':>10}{'bar':>6}")
    for workload in args.workloads:
        samples = defaultdict(list)
        for seed in range(args.seed, args.seed + args.rounds):
            for python, package in (args.ours, "monarch_hpc"), (args.peer, "monarch"):
                for figure, value in measure(python, package, workload, seed).items():
                    samples[package, figure].append(value)
        for figure, bar in BARS[workload].items():
            ours, peer = (statistics.median(samples[p, figure]) for p in ("monarch_hpc", "monarch"))
            gain = peer / ours if ours else float("inf")
            print(f"{figure:36}{ours:10.2f}{peer:10.2f}{gain:9.1f}x{bar or '':>6}", flush=True)
            if bar or figure in SOCKETS:
                gains[figure] = gain
            if bar and gain < bar:
                short.append(f"{figure} {gain:.1f}x < {bar}x")
            if figure in SOCKETS:
                plain = statistics.median(samples["monarch_hpc", SOCKETS[figure]])
                print(f"{SOCKETS[figure]:36}{plain:10.2f}{'':10}{plain / ours:10.0%}{SOCKET_SHARE:6.0%}")
                if plain / ours < SOCKET_SHARE:
                    short.append(f"{figure} at {plain / ours:.0%} of a socket")
    if args.plot:
        plot(gains, args.plot)
    print("; ".join(short) or "every bar holds")
    return int(args.bars and bool(short))


if __name__ == "__main__":
    sys.exit(main())
