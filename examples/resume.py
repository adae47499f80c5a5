"""The training of train_ddp.py, made to outlive dead nodes, preemption and time limits.

monarch run -s slurm --batch --mesh trainers:3 --spares 1 -cfg time=4h examples/resume.py --steps 100000

When a node dies, its ranks move to a spare and training goes on from the last checkpoint, with no wait in the queue.
When the job is preempted or its time runs out, it saves and goes back into the queue.
"""

from __future__ import annotations

import threading
from pathlib import Path
from typing import Any

import torch
from train_ddp import Trainer, options, positive, start_procs

from monarch_hpc import job
from monarch_hpc.actor import ActorError, ProcMesh, SupervisionError
from monarch_hpc.spmd import setup_torch_elastic_env

ATTEMPTS = 3  # In a row, with no new checkpoint in between.


class Training:
    def __init__(self, checkpoint: Path) -> None:
        self.checkpoint = checkpoint
        self.saved: dict[str, Any] = torch.load(checkpoint) if checkpoint.exists() else {}
        self.step = 0
        self.trainers: Any = None
        self.between_steps = threading.Lock()  # The job's notice comes on another thread.
        self.ending = threading.Event()

    def start(self, procs: ProcMesh, data: Path | None, use_gpus: bool) -> None:
        setup_torch_elastic_env(procs)
        with self.between_steps:
            self.trainers = procs.spawn("trainers", Trainer, data, use_gpus, self.saved)
            self.step = self.saved.get("step", 0)
        print(f"starting at step {self.step} (restart {job.restart_count()})", flush=True)

    def save(self) -> None:
        self.saved = {**self.trainers.slice(hosts=0, gpus=0).state.call_one().get(), "step": self.step}
        draft = self.checkpoint.with_name(f"{self.checkpoint.name}.part")
        torch.save(self.saved, draft)
        draft.replace(self.checkpoint)

    def train(self, total: int, save_every: int) -> None:
        while self.step < total and not self.ending.is_set():
            with self.between_steps:
                steps = range(self.step, min(self.step + 5, total))
                loss = sum(self.trainers.train.call(steps).get().values())
                self.step = steps.stop
                if self.step == total or self.step - self.saved.get("step", 0) >= save_every:
                    self.save()
                    print(f"step {self.step:5}  loss {loss:.4f}", flush=True)

    def on_ending(self, notice: job.Notice) -> None:
        self.ending.set()
        with self.between_steps:
            if self.trainers is not None:
                self.save()
            print(f"{notice.reason} with {notice.seconds_left:.0f} s left: saved step {self.step}", flush=True)


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"), help="read if it exists")
    parser.add_argument("--save-every", type=positive, default=50, metavar="STEPS")
    args = parser.parse_args()

    state = job.connect()
    training = Training(args.checkpoint)
    job.on_ending(training.on_ending, requeue=True)
    procs, use_gpus = start_procs(state.trainers, args.procs)
    failed_at: list[int] = []
    while True:
        try:
            training.start(procs, args.data, use_gpus)
            training.train(args.steps, args.save_every)
            break
        except (SupervisionError, ActorError) as error:  # A peer's death can show first as a broken collective.
            failed_at.append(training.saved.get("step", 0))
            if failed_at.count(failed_at[-1]) > ATTEMPTS:
                raise
            print(f"recovering from a failure on {error.hostname}", flush=True)
            with training.between_steps:
                training.trainers = None
            procs = procs.respawn(spares=state.spares if "spares" in state else None).get()
    if training.step >= args.steps:
        print(f"finished at step {training.step}", flush=True)
        if args.save:
            torch.save(training.saved["model"], args.save)


if __name__ == "__main__":
    main()
