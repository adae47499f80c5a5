"""Plans that come from those for other sizes, and the lines that ops are blamed on."""

import random
import sys

import pytest
import torch
from tensors.tools import fail_on

import monarch_hpc as monarch

OPS = [torch.add, torch.lt, torch.atan2, lambda a, b: a.neg(), lambda a, b: b * 2, lambda a, b: a.clone()]
OPS += [lambda a, b: a.sum(0), lambda a, b: torch.cat([a, a]), lambda a, b: a.softmax(-1), lambda a, b: a.flatten()]


def operand(dice, size):
    order = dice.sample(range(len(size)), len(size)) if dice.random() < 0.5 else list(range(len(size)))
    step, kept = dice.choice([1, 1, 2]), [dice.random() < 0.8 for _ in size]
    base = torch.ones([size[dim] * step if kept[dim] else step for dim in order])
    tensor = base[(slice(None, None, step),) * len(size)].permute([order.index(dim) for dim in range(len(size))])
    return tensor.expand(size) if dice.random() < 0.3 else tensor


def layouts(seed, size):
    dice = random.Random(seed)
    result = dice.choice(OPS)(operand(dice, size), operand(dice, size))
    return (
        result.shape,
        result.dtype,
        [step for step, length in zip(result.stride(), result.shape, strict=True) if length > 1],
    )


def test_each_size_gets_the_layout_that_local_torch_gives(engine):
    dice = random.Random(0)
    cases = [(seed, [dice.randint(2, 6) for _ in range(2 + seed % 3)]) for seed in range(120) for _ in range(4)]
    expected = [layouts(*case) for case in cases]
    with engine.activate():
        assert [layouts(*case) for case in cases] == expected


def test_sizes_that_do_not_broadcast_still_raise_at_the_call(mesh):
    torch.ones(2, 3) * torch.ones(2, 3)
    with pytest.raises(RuntimeError, match="must match"):
        torch.ones(2, 4) * torch.ones(2, 5)


def test_a_failure_names_the_caller_that_a_generator_had_then(mesh):
    def failures():
        while True:
            yield fail_on(torch.ones(1))

    def first(source):
        return next(source)

    def second(source):
        return next(source)

    source = failures()
    for caller, other in [(first, second), (second, first)]:
        with pytest.raises(monarch.RemoteException) as caught:
            monarch.inspect(caller(source))
        assert f"in {caller.__name__}\n" in str(caught.value) and f"in {other.__name__}\n" not in str(caught.value)


def test_tracing_may_begin_in_a_frame_that_has_issued_ops(mesh):
    tensor, before, seen = torch.ones(1), sys.gettrace(), []
    sys.settrace(lambda frame, *_: seen.append(frame.f_code.co_name))
    try:
        tensor = tensor + 1
    finally:
        sys.settrace(before)
    assert (tensor.item(), "dispatch" in seen) == (2, True)
