"""Train a transformer as a pipeline of two stages, and check it against one process.

python examples/pipeline.py
monarch run -s slurm --mesh trainers:2 examples/pipeline.py

Each stage is a slice of the mesh, and `to_mesh` carries activations forward and gradients back. The script never waits,
so the stages overlap: one works on a microbatch while the other works on the one before.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from tensor_parallel import Config, train_and_compare
from torch import Tensor, nn
from torch.nn import functional

import monarch_hpc as monarch

MICROBATCHES = 4


@monarch.grad_function
def send(x: Any, target: Any) -> Any:
    source = x.mesh
    return x.to_mesh(target), lambda grad: (grad.to_mesh(source), None)


def half_of_the_layers(config: Config) -> list[nn.Module]:
    sizes = config.width, config.heads, 4 * config.width
    options: dict[str, Any] = {"dropout": 0.0, "batch_first": True, "norm_first": True, "device": config.device}
    return [nn.TransformerEncoderLayer(*sizes, **options) for _ in range(config.layers // 2)]


def trainer(config: Config, mesh: Any = None) -> Callable[[], Tensor]:
    """Build the stages, on a mesh with the dimension stage or else locally, and return their training step."""
    first, second = (mesh.slice(stage=stage) if mesh else monarch.no_mesh for stage in range(2))
    seed = monarch.builtins.random.set_manual_seed_remote if mesh else torch.manual_seed
    with second.activate():
        seed(1)
        back = nn.Sequential(
            *half_of_the_layers(config), nn.Linear(config.width, config.vocabulary, device=config.device)
        )
    with first.activate():
        seed(0)
        front = nn.Sequential(
            nn.Embedding(config.vocabulary, config.width, device=config.device), *half_of_the_layers(config)
        )
    optimizers = [torch.optim.AdamW(stage.parameters(), lr=3e-3) for stage in (front, back)]

    def forward() -> Tensor:
        with first.activate():
            size = (config.batch // MICROBATCHES, config.context)
            tokens: Any = torch.randint(config.vocabulary, size, device=config.device)
            hidden = front(tokens)
        if mesh:
            hidden, tokens = send(hidden, second), tokens.to_mesh(second)
        with second.activate():  # The task is to name the next token of the vocabulary.
            wanted = (tokens.flatten() + 1) % config.vocabulary
            return functional.cross_entropy(back(hidden).flatten(0, 1), wanted) / MICROBATCHES

    def step() -> Tensor:
        losses = [forward() for _ in range(MICROBATCHES)]
        for loss in losses:
            loss.backward()
        for stage, optimizer in zip((first, second), optimizers, strict=True):
            with stage.activate():
                optimizer.step()
                optimizer.zero_grad()
        return torch.stack(losses).detach().sum()

    return step


if __name__ == "__main__":
    train_and_compare(__doc__, trainer, stage=2)
