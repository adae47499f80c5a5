"""A sweep on a task pool: one task for each trial, and one that waits for them all. Run it twice with --results.

python examples/sweep_pool.py
python examples/sweep_pool.py --results sweep/
python examples/sweep_pool.py --results sweep/ --max-hosts 4     # On a login node: it submits its own jobs.
"""

from __future__ import annotations

import argparse
import itertools
import random
import statistics
from typing import Any, NamedTuple

from monarch_hpc.pool import Pool


class Result(NamedTuple):
    loss: float
    learning_rate: float
    momentum: float


def train(points: list[tuple[float, float]], learning_rate: float, momentum: float) -> Result:
    """Fit a line by gradient descent."""
    slope = velocity = 0.0
    for _ in range(20):
        velocity = momentum * velocity + statistics.fmean(2 * x * (slope * x - y) for x, y in points)
        slope -= learning_rate * velocity
    return Result(statistics.fmean((slope * x - y) ** 2 for x, y in points), learning_rate, momentum)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--results", metavar="DIR", help="keep the results there, and run only what is missing")
    parser.add_argument("--max-hosts", type=int, help="submit up to so many SLURM jobs")
    args = parser.parse_args()

    dice = random.Random(0)
    points = [(x, 3 * x + dice.gauss(0, 0.1)) for x in (dice.uniform(-1, 1) for _ in range(5000))]
    grid = itertools.product([0.01, 0.03, 0.1, 0.3, 1], [0, 0.3, 0.6, 0.9])
    jobs: dict[str, Any] = {"scheduler": "slurm", "cfg": {"time": "30m"}} if args.max_hosts else {}
    with Pool(results=args.results, max_hosts=args.max_hosts, **jobs) as pool:
        trial = pool.options(mem="1G", time="1m", retries=1)
        trials = [trial.submit(train, points, rate, momentum) for rate, momentum in grid]
        best = pool.submit(min, trials)  # The futures arrive as their results.
        print(f"{len(trials)} trials. The best is {best.result()}.")


if __name__ == "__main__":
    main()
