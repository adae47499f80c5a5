"""A sweep of trials that take very different times, dealt by `map` to whichever worker is free.

python examples/sweep.py
python examples/sweep.py --kill
monarch run -s slurm --mesh workers:4 examples/sweep.py --procs 16
"""

from __future__ import annotations

import argparse
import math
import os
import random
import signal
import time
from typing import NamedTuple

from monarch_hpc import job
from monarch_hpc.actor import Actor, endpoint


class Trial(NamedTuple):
    learning_rate: float
    epochs: int


class Result(NamedTuple):
    loss: float
    trial: Trial
    seconds: float


class Worker(Actor):
    doomed = False

    @endpoint
    def doom(self) -> None:
        self.doomed = True

    @endpoint
    def run(self, trial: Trial) -> Result:
        """Fit a line by gradient descent. A pause in each epoch stands for the time that a real model takes."""
        began, dice = time.monotonic(), random.Random(0)
        points = [(x, 3 * x + dice.gauss(0, 0.1)) for x in (dice.uniform(-1, 1) for _ in range(50))]
        slope = 0.0
        for _ in range(trial.epochs):
            slope -= trial.learning_rate * sum(2 * x * (slope * x - y) for x, y in points) / len(points)
            time.sleep(0.01)
            if self.doomed:
                os.kill(os.getpid(), signal.SIGKILL)
        return Result(math.fsum((slope * x - y) ** 2 for x, y in points) / len(points), trial, time.monotonic() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--procs", type=int, default=4, help="workers per host")
    parser.add_argument("--trials", type=int, default=120)
    parser.add_argument("--kill", action="store_true", help="have one worker die in its first trial")
    args = parser.parse_args()
    if args.trials < 1:
        parser.error("--trials must be at least 1")

    dice = random.Random(0)
    trials = [Trial(10 ** dice.uniform(-3, 0.3), dice.choice([1, 2, 5, 10, 50])) for _ in range(args.trials)]
    workers = job.connect().workers.spawn_procs({"procs": args.procs}).spawn("workers", Worker)
    workers.initialized.get()
    if args.kill:
        workers.slice(hosts=0, procs=0).doom.call().get()

    began = time.monotonic()
    results = list(workers.run.map(trials, retries=1))
    took = time.monotonic() - began

    best, live = min(results), len(workers) - args.kill
    ideal = sum(result.seconds for result in results) / live
    print(f"{len(results)} trials. The best is {best.trial}, with loss {best.loss:.5f}.")
    print(f"{took:.2f} s on {live} workers, {took / ideal - 1:.1%} over the ideal {ideal:.2f} s")


if __name__ == "__main__":
    main()
