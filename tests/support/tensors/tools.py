"""What the tensor tests share. Procs import this module, so it must not import pytest."""

import itertools
import os
import re

import torch

import monarch_hpc as monarch

FACTOR = 2
ran = []  # In a worker, what remote functions have noted.


def shards(tensor):
    """Return each rank's shard as nested lists."""
    with tensor.mesh.activate():
        return monarch.remote(torch.Tensor.tolist).call(tensor).get(60).values()


def on_ranks(function, *args):
    return monarch.remote(function).call(*args).get(60).values()


def assert_close(actual, expected, **tolerances):
    """Compare the first rank's shards of a pytree with local tensors."""
    fetched = monarch.inspect(actual)
    with monarch.no_mesh.activate():
        torch.testing.assert_close(fetched, expected, **tolerances)


def assert_follows_one_process(output, steps):
    """Check what a training example has printed."""
    pairs = [(float(a), float(b)) for a, b in re.findall(r"loss (\S+)  one process (\S+)", output)]
    assert len(pairs) == steps
    assert max(abs(loss - expected) for loss, expected in pairs) < 1e-4
    assert pairs[-1][0] < pairs[0][0]


def note(value):
    ran.append(value)


def take_notes():
    notes, ran[:] = list(ran), []
    return notes


@monarch.remote(propagate=lambda tensor, rank=None: tensor.clone())
def fail_on(tensor, rank=None):
    """Raise on one rank, or on all."""
    if rank in (None, int(os.environ["RANK"])):
        raise ValueError("made to fail")
    return tensor.clone()


def counter():
    """Return a function that counts its calls, where `compile` cannot see it."""
    return itertools.count().__next__


def double(tensor):
    return tensor * 2


def scaled(tensor):
    return tensor * FACTOR


class Counter:
    def __init__(self, start):
        self.total = start

    def add(self, tensor):
        self.total = self.total + tensor
        return self.total

    def describe(self, prefix):
        return f"{prefix}{self.total.tolist()}"


def draws():
    return shards(torch.rand(()))
