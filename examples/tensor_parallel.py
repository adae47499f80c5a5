"""Train a transformer with data and tensor parallelism on a 2 x 2 mesh, and check it against one process.

python examples/tensor_parallel.py
monarch run -s slurm --mesh trainers:2 examples/tensor_parallel.py

The model is ordinary PyTorch. Each `tp` rank holds some of the heads and of the hidden units, each `dp` rank trains on
a part of the batch, and three calls of `reduce` join them.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import monarch_hpc as monarch
from monarch_hpc import job


@dataclass(frozen=True)
class Config:
    width: int = 64
    heads: int = 4
    layers: int = 2
    vocabulary: int = 64
    context: int = 32
    batch: int = 8
    device: str = "cpu"
    dtype: torch.dtype = torch.float32


def own_part(whole: Tensor, dim: str, axis: int) -> Tensor:
    """Cut a tensor into one part for each rank along a mesh's dimension, and keep this rank's. Locally, keep all."""
    if not isinstance(whole, monarch.Tensor):
        return whole
    parts = whole.unflatten(axis, (whole.mesh.size(dim), -1))
    return parts.index_select(axis, whole.mesh.rank(dim).to(whole.device)[None]).squeeze(axis)


def total(part: Any) -> Tensor:
    return part.reduce("tp") if isinstance(part, monarch.Tensor) else part


@monarch.grad_function
def fan_out(x: Tensor) -> Any:
    """Each rank uses all of `x`, so its gradient is the sum of theirs."""
    return x.view_as(x), total


@monarch.grad_function
def fan_in(part: Tensor) -> Any:
    return total(part), lambda grad: grad


def weight(config: Config, rows: int, columns: int, cut: int | None = None) -> nn.Parameter:
    whole = torch.randn(rows, columns, device=config.device, dtype=config.dtype).mul_(0.02)
    return nn.Parameter(whole if cut is None else own_part(whole, "tp", cut))


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width, self.head_width = config.width, config.width // config.heads
        self.norms = nn.ModuleList(nn.LayerNorm(width, device=config.device, dtype=config.dtype) for _ in range(2))
        self.qkv, self.out = weight(config, 3 * width, width, cut=0), weight(config, width, width, cut=1)
        self.up, self.down = weight(config, 4 * width, width, cut=0), weight(config, width, 4 * width, cut=1)

    def forward(self, x: Tensor) -> Tensor:
        heads = functional.linear(fan_out(self.norms[0](x)), self.qkv).unflatten(-1, (-1, 3, self.head_width))
        query, key, value = heads.transpose(1, 2).unbind(3)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + fan_in(functional.linear(attended.transpose(1, 2).flatten(2), self.out))
        hidden = functional.gelu(functional.linear(fan_out(self.norms[1](x)), self.up))
        return x + fan_in(functional.linear(hidden, self.down))


class Transformer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.tokens = weight(config, config.vocabulary, config.width)
        self.positions = weight(config, config.context, config.width)
        self.blocks = nn.Sequential(*(Block(config) for _ in range(config.layers)))
        self.norm = nn.LayerNorm(config.width, device=config.device, dtype=config.dtype)
        self.head = weight(config, config.vocabulary, config.width)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.blocks(functional.embedding(tokens, self.tokens) + self.positions)
        return functional.linear(self.norm(hidden), self.head)


def trainer(config: Config, mesh: Any = None) -> Callable[[], Tensor]:
    """Build the model, on a mesh with the dimensions dp and tp or else locally, and return its training step."""
    place = mesh or monarch.no_mesh
    with place.activate():
        (monarch.builtins.random.set_manual_seed_remote if mesh else torch.manual_seed)(0)
        model = Transformer(config)
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    def step() -> Tensor:
        with place.activate():
            starts = own_part(torch.randint(config.vocabulary, (config.batch, 1), device=config.device), "dp", 0)
            text = (starts + torch.arange(config.context + 1, device=config.device)) % config.vocabulary
            loss = functional.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())
            loss.backward()
            loss = loss.detach()
            if mesh:
                monarch.reduce_([loss, *(one.grad for one in model.parameters())], "dp", "avg")
            optimizer.step()
            optimizer.zero_grad()
            return loss

    return step


def start_mesh(**sizes: int) -> Any:
    """Spread a mesh evenly over the job's hosts."""
    hosts, count = job.connect().trainers, torch.Size(sizes.values()).numel()
    if count % len(hosts):
        sys.exit(f"{count} ranks do not spread evenly over {len(hosts)} hosts. Ask for a number that divides {count}.")
    procs = hosts.spawn_procs(per_host={"gpus": count // len(hosts)})
    return monarch.spawn_tensor_engine(procs).flatten("rank").split(rank=tuple(sizes), **sizes)


def train_and_compare(description: str, build: Callable[..., Callable[[], Tensor]], **sizes: int) -> None:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda needs a GPU for each rank")
    args = parser.parse_args()
    config, mesh = Config(device=args.device), start_mesh(**sizes)
    print(f"Training on {mesh.extent}:\n{mesh.to_table()}")
    on_mesh, alone = build(config, mesh), build(config)
    futures = [monarch.fetch_shard(on_mesh()) for _ in range(args.steps)]  # None of this waits.
    for number, future in enumerate(futures, 1):
        loss, expected = future.result().item(), alone().item()
        print(f"step {number:4}  loss {loss:.5f}  one process {expected:.5f}")
        if not abs(loss - expected) < 1e-3:
            sys.exit("The losses differ.")
    mesh.exit()


if __name__ == "__main__":
    train_and_compare(__doc__, trainer, dp=2, tp=2)
