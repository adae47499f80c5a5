"""Train a small character-level transformer with DistributedDataParallel, on every proc of the mesh `trainers`.

python examples/train_ddp.py
monarch run --mesh trainers:2 examples/train_ddp.py
monarch run -s slurm --mesh trainers:2 -cfg time=10 examples/train_ddp.py --steps 2000

Each step's batch depends only on the step's number, so any number of procs arrives at the same weights.
"""

from __future__ import annotations

import argparse
import os
import sysconfig
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from rich.progress import Progress
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from monarch_hpc import job
from monarch_hpc.actor import Actor, HostMesh, ProcMesh, endpoint
from monarch_hpc.spmd import setup_torch_elastic_env

CONTEXT, WIDTH, HEADS, LAYERS, BATCH, WARM_UP = 48, 64, 4, 2, 24, 20
CHARACTERS = 256  # The model reads bytes, so any text in any language will do.


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.characters = nn.Embedding(CHARACTERS, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CHARACTERS))

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        length = text.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, text.device)
        hidden = self.characters(text) + self.positions.weight[:length]
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.head(hidden)


def read_text(path: Path | None) -> bytes:
    """Return the file, or else the source of Python's standard library."""
    files = [path] if path else sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return b"".join(file.read_bytes() for file in files)


class Trainer(Actor):
    def __init__(self, data: Path | None, use_gpus: bool, state: dict[str, Any] | None = None) -> None:
        self.device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if use_gpus else "cpu")
        if use_gpus:
            torch.cuda.set_device(self.device)
        dist.init_process_group("nccl" if use_gpus else "gloo")
        self.text = torch.frombuffer(bytearray(read_text(data)), dtype=torch.uint8)
        torch.manual_seed(0)
        self.model = Transformer().to(self.device)
        # A large eps keeps Adam from blowing rounding noise up into differences between runs.
        self.optimizer = torch.optim.AdamW(self.model.parameters(), eps=1e-5)
        if state:
            self.model.load_state_dict(state["model"])
            self.optimizer.load_state_dict(state["optimizer"])
        self.parallel = DistributedDataParallel(self.model)

    def _step(self, step: int) -> torch.Tensor:
        rank, size = dist.get_rank(), dist.get_world_size()
        batch = max(BATCH, size)
        starts = torch.randint(len(self.text) - CONTEXT, (batch, 1), generator=torch.Generator().manual_seed(step))
        rows = self.text[starts[rank::size] + torch.arange(CONTEXT + 1)].long().to(self.device)
        logits = self.parallel(rows[:, :-1])
        loss = functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten(), reduction="sum") / (
            batch * CONTEXT
        )
        self.optimizer.zero_grad()
        (loss * size).backward()  # DDP averages over ranks, whose shares of the batch may differ.
        self.optimizer.param_groups[0]["lr"] = 5e-3 * min(1, (step + 1) / WARM_UP)
        self.optimizer.step()
        return loss.detach()

    @endpoint
    def train(self, steps: range) -> float:
        """Return this rank's part of the mean loss."""
        return float(torch.stack([self._step(step) for step in steps]).mean())

    @endpoint
    def state(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    @endpoint
    def sample(self, prompt: bytes, length: int) -> str:
        text, generator = list(prompt), torch.Generator().manual_seed(0)
        with torch.no_grad():
            for _ in range(length):
                logits = self.model(torch.tensor([text[-CONTEXT:]], device=self.device))[0, -1].cpu()
                text.append(int(torch.multinomial((logits / 0.7).softmax(0), 1, generator=generator)))
        return bytes(text).decode(errors="replace")


class Inspector(Actor):
    @endpoint
    def gpus(self) -> list[str]:
        return [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())]


def start_procs(hosts: HostMesh, per_host: int | None) -> tuple[ProcMesh, bool]:
    """Start one proc per GPU, or two per host with none. Say whether each has a GPU to itself."""
    gpus: list[list[str]] = [[]]
    if hosts.gpus_per_host:  # Ask torch, which may have been built without CUDA.
        inspectors = hosts.spawn_procs(name="inspectors")
        gpus = inspectors.spawn("inspectors", Inspector).gpus.call().get().values()
        inspectors.stop()
    per_host = per_host or min(map(len, gpus)) or 2
    procs = hosts.spawn_procs(per_host={"gpus": per_host}, name="trainers")
    # Simulated hosts share their machine's GPUs, and NCCL takes only one rank on each.
    return procs, len({gpu for of_host in gpus for gpu in of_host[:per_host]}) == procs.size()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def text_file(name: str) -> Path:
    path = Path(name).absolute()
    if not path.is_file() or path.stat().st_size <= CONTEXT:
        raise argparse.ArgumentTypeError(f"{name} must be a text file of more than {CONTEXT} bytes")
    return path


def options(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=text_file, help="a text file; by default Python's standard library")
    parser.add_argument("--steps", type=positive, default=300)
    parser.add_argument("--procs", type=positive, help="procs per host; by default one per GPU, or 2")
    parser.add_argument("--save", type=Path, metavar="FILE", help="where to write the final weights")
    return parser


def main() -> None:
    args = options(__doc__).parse_args()
    procs, use_gpus = start_procs(job.connect().trainers, args.procs)
    setup_torch_elastic_env(procs)
    trainers = procs.spawn("trainers", Trainer, args.data, use_gpus)
    print(f"Training on {procs.size('hosts')} hosts x {procs.size('gpus')} procs ({'GPU' if use_gpus else 'CPU'})")
    with Progress(transient=True) as progress:
        bar = progress.add_task("training", total=args.steps)
        for start in range(0, args.steps, 10):
            steps = range(start, min(start + 10, args.steps))
            loss = sum(trainers.train.call(steps).get().values())
            progress.update(bar, completed=steps.stop, description=f"loss {loss:.3f}")
            if start == 0 or steps.stop % 50 == 0 or steps.stop == args.steps:
                print(f"step {steps.stop:5}  loss {loss:.4f}", flush=True)
    first = trainers.slice(hosts=0, gpus=0)
    print(f"\nA sample:\n{first.sample.call_one(b'The ' if args.data else b'    def ', 300).get()}")
    if args.save:
        torch.save(first.state.call_one().get()["model"], args.save)


if __name__ == "__main__":
    main()
