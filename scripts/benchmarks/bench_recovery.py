"""Time recovery: from `kill -9` of a training rank in mid-step to the exception, and to the next finished step."""

from __future__ import annotations

import argparse
import os
import signal
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from monarch_hpc import actor
from monarch_hpc.spmd import setup_torch_elastic_env

sys.path.append(str(Path(__file__).parents[2] / "examples"))
from train_ddp import Trainer


class Victim(Trainer):
    @actor.endpoint
    def pid(self) -> int:
        return os.getpid()


def first_step(procs: actor.ProcMesh, checkpoint: dict[str, Any]) -> Victim:
    setup_torch_elastic_env(procs)
    trainers = procs.spawn("trainers", Victim, None, False, checkpoint)
    trainers.train.call(range(1)).get()
    return trainers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--procs", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    actor.unhandled_fault_hook = lambda failure: None
    procs = actor.this_host().spawn_procs({"gpus": args.procs})
    trainers = first_step(procs, {})
    times: dict[str, list[float]] = {"kill to exception": [], "kill to next step": []}
    for _ in range(args.rounds):
        trainers.train.call(range(100)).get()
        checkpoint, pids = trainers.slice(gpus=0).state.call_one().get(), trainers.pid.call().get().values()
        steps = trainers.train.call(range(10_000))
        time.sleep(0.2)
        killed = time.perf_counter()
        os.kill(pids[-1], signal.SIGKILL)
        assert isinstance(steps.exception(), actor.SupervisionError)
        times["kill to exception"].append(time.perf_counter() - killed)
        procs = procs.respawn().get()
        trainers = first_step(procs, checkpoint)
        times["kill to next step"].append(time.perf_counter() - killed)
    for name, found in times.items():
        print(f"{name}: median {statistics.median(found):.3f} s, most {max(found):.3f} s")


if __name__ == "__main__":
    main()
