"""Seeded random programs with collectives give the same on a 2 x 2 mesh as on four sets of local tensors."""

import os
import random

import pytest
import torch

import monarch_hpc as monarch

SEEDS = range(int(os.environ.get("MONARCH_TEST_PROGRAMS", 25)))
DTYPES = [torch.float32, torch.float64, torch.int64, torch.int32, torch.bool, torch.bfloat16]
GROUPS = {"dp": [[0, 2], [1, 3]] * 2, "tp": [[0, 1]] * 2 + [[2, 3]] * 2}

# Each takes two tensors, a small number and a dtype. All keep values whole and small, so that results are exact.
OPS = {
    "transpose": lambda a, b, n, dtype: a.transpose(0, -1),
    "slice": lambda a, b, n, dtype: a[..., n % 2 :: 1 + n // 2],
    "select": lambda a, b, n, dtype: a[n % 2],
    "reshape": lambda a, b, n, dtype: a.reshape(2, -1),
    "unsqueeze_": lambda a, b, n, dtype: a.unsqueeze_(0) if a.dim() < 3 else a.squeeze_(),
    "t_": lambda a, b, n, dtype: a.t_(),
    "split": lambda a, b, n, dtype: a.split(1, -1)[-1],
    "detach": lambda a, b, n, dtype: a.detach(),
    "to": lambda a, b, n, dtype: a.to(dtype),
    "add": lambda a, b, n, dtype: (a + b).clamp(-9, 9),
    "scale": lambda a, b, n, dtype: (a * [2, -1.0, True, 3][n]).clamp(-9, 9),
    "where": lambda a, b, n, dtype: torch.where(a > n, a, b),
    "matmul": lambda a, b, n, dtype: (a.double() @ b.double()).clamp(-9, 9),
    "cat": lambda a, b, n, dtype: torch.cat([a, b], -1)[..., 1:5],
    "sum": lambda a, b, n, dtype: a.double().sum(-1, keepdim=bool(n)).clamp(-9, 9),
    "index": lambda a, b, n, dtype: a[torch.tensor([-1, 0])] if a.numel() else a,
    "add_": lambda a, b, n, dtype: a.add_(b.clone()).clamp_(-9, 9),
    "copy_": lambda a, b, n, dtype: a.copy_(b.clone()),
    "fill_": lambda a, b, n, dtype: a[..., :1].fill_(n),
    "out": lambda a, b, n, dtype: torch.neg(b.clone(), out=a) if a.shape == b.shape else a,
    "leaf": lambda a, b, n, dtype: a.detach().double().clone().requires_grad_(),
    "backward": lambda a, b, n, dtype: torch.autograd.grad(a.sum(), b, retain_graph=True)[0].clamp(-9, 9),
    "square's slope": lambda a, b, n, dtype: torch.func.grad(lambda x: (x * b.detach()).sum())(a.detach().double()),
}


def collective(name, dim):
    """Return it for a distributed tensor, and for a list of each rank's."""

    def combined(parts, rank):
        group = torch.stack([parts[peer].detach() for peer in GROUPS[dim][rank]])
        at = GROUPS[dim][rank].index(rank)
        if name in ("scatter", "all to all") and parts[0].shape[:1] != (2,):
            raise TypeError
        results = {"max": lambda: group.amax(0), "stack": lambda: group, "broadcast": lambda: group[1]}
        results |= {"scatter": lambda: group.amin(0)[at], "all to all": lambda: group[:, at]}
        results["sum_"] = lambda: group.sum(0).to(group.dtype)
        return results[name]().clone(memory_format=torch.contiguous_format)

    def local(parts):
        results = [combined(parts, rank) for rank in range(4)]
        return (
            [part.detach().copy_(new) for part, new in zip(parts, results, strict=True)] if name == "sum_" else results
        )

    return local, {
        "max": lambda x: x.detach().reduce(dim, "max"),
        "stack": lambda x: x.detach().reduce(dim, "stack"),
        "broadcast": lambda x: x.detach().slice_mesh(**{dim: 1}).to_mesh(x.mesh),
        "scatter": lambda x: x.detach().reduce(dim, "min", scatter=True),
        "all to all": lambda x: x.detach().reduce(dim, "stack", scatter=True),
        "sum_": lambda x: x.detach().reduce_(dim),
    }[name]


def starting(rank):
    grid = torch.arange(4).reshape(2, 2)
    return [grid + rank, (grid * rank).float(), (grid - rank).double().requires_grad_(), grid > rank]


def layout(tensor):
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return tensor.shape, tensor.numel() and (strides, tensor.storage_offset()), tensor.dtype, tensor.requires_grad


def attempt(step):
    """Return the result, or the error. Many random steps make no sense, and both sides must say so."""
    try:
        return step()
    except (RuntimeError, IndexError, TypeError) as error:
        return error


def random_step(choose, local, remote):
    """Return a description, the step for each rank's local tensors, and that for the distributed ones."""
    a, b = choose.randrange(len(local)), choose.randrange(len(local))
    name = choose.choice([*OPS, "backward", "max", "stack", "broadcast", "scatter", "all to all", "sum_"])
    if name not in OPS:
        here, there = collective(name, dim := choose.choice(["dp", "tp"]))
        return (name, a, dim), lambda: here(local[a]), lambda: there(remote[a])
    op, extra = OPS[name], (choose.randrange(4), choose.choice(DTYPES))
    pairs = zip(local[a], local[b], strict=True)
    return (name, a, b, extra), lambda: [op(*pair, *extra) for pair in pairs], lambda: op(remote[a], remote[b], *extra)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program(engine, seed):
    choose, done = random.Random(seed), []
    local = list(zip(*(starting(torch.tensor(rank)) for rank in range(4)), strict=True))
    with engine.activate():
        remote = starting(engine.process_idx())
    while len(done) < 60:
        step, here, there = random_step(choose, local, remote)
        expected = attempt(here)
        with engine.activate():
            result = attempt(there)
        assert isinstance(result, Exception) == isinstance(expected, Exception), (step, result, expected)
        if not isinstance(result, Exception):
            done.append(step)
            assert layout(result) == layout(expected[0]), step
            local.append(expected), remote.append(result)
        if len(local) > 8:
            gone = choose.randrange(1, 8)
            del local[gone], remote[gone]
    for rank in range(4):
        fetched = monarch.inspect(remote, dp=rank // 2, tp=rank % 2)
        torch.testing.assert_close(fetched, [parts[rank] for parts in local], rtol=0, atol=0, msg=str(done))
