"""The training of train_ddp.py loses a rank to `kill -9` in the middle of a step, and goes on to the same weights.

python examples/recover.py
monarch run --mesh trainers:2 examples/recover.py
"""

from __future__ import annotations

import os
import signal
from typing import Any

import torch
from train_ddp import Trainer, options, positive, start_procs

from monarch_hpc import job
from monarch_hpc.actor import SupervisionError, endpoint
from monarch_hpc.spmd import setup_torch_elastic_env

SAVE_EVERY = 10


class Mortal(Trainer):
    @endpoint
    def doom(self) -> None:
        """Die in the next backward pass, while the other ranks wait for this one's gradients."""
        self.model.positions.weight.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--kill-at", type=positive, default=45, metavar="STEP")
    parser.set_defaults(steps=100)
    args = parser.parse_args()

    procs, use_gpus = start_procs(job.connect().trainers, args.procs)
    checkpoint: dict[str, Any] = {}
    saved = 0
    while saved < args.steps:
        try:
            setup_torch_elastic_env(procs)
            trainers = procs.spawn("trainers", Mortal, args.data, use_gpus, checkpoint)
            for step in range(saved, args.steps):
                if step == args.kill_at:
                    args.kill_at = None
                    trainers.flatten("rank").slice(rank=len(trainers) - 1).doom.call().get()
                loss = sum(trainers.train.call(range(step, step + 1)).get().values())
                if (step + 1) % SAVE_EVERY == 0 or step + 1 == args.steps:
                    checkpoint, saved = trainers.slice(hosts=0, gpus=0).state.call_one().get(), step + 1
                    print(f"step {saved:5}  loss {loss:.4f}", flush=True)
        except SupervisionError as error:
            print(f"lost rank {error.rank} on {error.hostname}: back to step {saved}", flush=True)
            procs = procs.respawn().get()
    if args.save:
        torch.save(checkpoint["model"], args.save)


if __name__ == "__main__":
    main()
