"""Reinforcement learning on two meshes: generators play cart-pole, and learners improve the policy with REINFORCE.

python examples/rl_loop.py
monarch run --mesh learners:1 --mesh generators:2 examples/rl_loop.py

The weights never pass through the controller. Generators pull them from the first learner's memory, through an
RDMABuffer, and send their episodes straight to a learner.
"""

from __future__ import annotations

import argparse
import statistics

import torch
import torch.distributed as dist
from torch import nn

from monarch_hpc import job
from monarch_hpc.actor import Actor, current_rank, endpoint
from monarch_hpc.rdma import RDMABuffer
from monarch_hpc.spmd import setup_torch_elastic_env

CARTS, LONGEST, DISCOUNT, TICK = 16, 200, 0.98, 0.02


class Policy(nn.Sequential):
    """Gives the logit of pushing right. Its parameters are views of one flat tensor, `weights`."""

    def __init__(self) -> None:
        super().__init__(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1), nn.Flatten(-2))
        self.weights = nn.utils.parameters_to_vector(self.parameters()).detach()
        nn.utils.vector_to_parameters(self.weights, self.parameters())


def advance(carts: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Move each cart (1 kg) and its pole (0.1 kg, 1 m) on by one tick, under a push of 10 N."""
    _, speed, angle, spin = carts.unbind(1)
    push = (20 * right - 10 + 0.05 * spin**2 * angle.sin()) / 1.1
    torque = (9.8 * angle.sin() - angle.cos() * push) / (2 / 3 - angle.cos() ** 2 / 22)
    return carts + TICK * torch.stack([speed, push - torque * angle.cos() / 22, spin, torque], 1)


class Learner(Actor):
    def __init__(self) -> None:
        dist.init_process_group("gloo")
        torch.manual_seed(0)
        self.policy = Policy()
        self.optimizer = torch.optim.Adam(self.policy.parameters(), lr=0.02)

    @endpoint
    def weights(self) -> RDMABuffer:
        return RDMABuffer(self.policy.weights)

    @endpoint
    def learn(self, states: torch.Tensor, pushes: torch.Tensor, returns: torch.Tensor) -> None:
        advantages = (returns - returns.mean()) / returns.std()
        nn.functional.binary_cross_entropy_with_logits(self.policy(states), pushes, advantages).backward()

    @endpoint
    def step(self) -> None:
        for parameter in self.policy.parameters():
            dist.all_reduce(parameter.grad)
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=False)


class Generator(Actor):
    def __init__(self, weights: RDMABuffer, learners: Learner) -> None:
        rank = current_rank().rank
        torch.manual_seed(1 + rank)
        self.policy, self.weights = Policy(), weights
        self.learner = learners.flatten("rank").slice(rank=rank % len(learners))

    @endpoint
    def play(self) -> float:
        """Play one episode on each cart with the newest weights, and return the mean reward."""
        self.weights.read_into(self.policy.weights).get()
        carts, upright = 0.1 * torch.rand(CARTS, 4) - 0.05, torch.ones(CARTS, dtype=torch.bool)
        ticks: list[tuple[torch.Tensor, ...]] = []
        with torch.no_grad():
            while upright.any() and len(ticks) < LONGEST:
                push = torch.bernoulli(self.policy(carts).sigmoid())
                ticks.append((carts, push, upright))
                carts = torch.where(upright[:, None], advance(carts, push), carts)
                upright = upright & (carts[:, 0].abs() < 2.4) & (carts[:, 2].abs() < 0.21)
        states, pushes, alive = map(torch.stack, zip(*ticks, strict=True))
        returns = 1 - DISCOUNT ** alive.flip(0).cumsum(0).flip(0)
        self.learner.learn.call_one(states[alive], pushes[alive], returns[alive]).get()
        return float(alive.sum()) / CARTS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=40)
    args = parser.parse_args()

    hosts = job.connect()
    learner_procs = hosts.learners.spawn_procs({"procs": 2})
    generator_procs = hosts.generators.spawn_procs({"procs": 2 * len(hosts.learners)})
    setup_torch_elastic_env(learner_procs)
    learners = learner_procs.spawn("learners", Learner)
    weights = learners.slice(hosts=0, procs=0).weights.call_one().get()
    generators = generator_procs.spawn("generators", Generator, weights, learners)
    for round in range(1, args.rounds + 1):
        reward = statistics.mean(generators.play.call().get().values())
        learners.step.call().get()
        if round == 1 or round % 5 == 0:
            print(f"round {round:3}  reward {reward:5.1f} of {LONGEST}", flush=True)


if __name__ == "__main__":
    main()
