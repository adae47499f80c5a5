"""A compiled function gives what the plain one does, whatever changes around it."""

import dataclasses
import functools
import gc
import os
import random
import types
import weakref

import numpy as np
import pytest
import torch
from tensors import tools
from tensors.tools import shards
from torch import nn

import monarch_hpc as monarch
from monarch_hpc import compile
from monarch_hpc.builtins.random import set_manual_seed_remote

SCALE = 1


@dataclasses.dataclass
class Config:
    scale: float = 1


class Slotted:
    __slots__ = ("scale",)


class Scaler:
    scale = 1

    def __call__(self, x):
        return self.apply(x)

    def apply(self, x):
        return x * self.factor

    @property
    def factor(self):
        return self.scale


class Layer(nn.Module):
    scale = 1

    def forward(self, x):
        return x * self.scale * (2 if self.training else 3)


def helper(x):
    return x * SCALE


def assert_follows(function, change, *args):
    """Compare with the plain function, long enough after each change for a replay."""
    compiled, x = compile(function), torch.ones(2)
    for value in (1, 5, 1):
        change(value)
        expected = monarch.inspect(function(x, *args)).tolist()
        assert [shards(compiled(x, *args))[0] for _ in range(3)] == [expected] * 3


def test_closures_globals_and_defaults(mesh, monkeypatch):
    factor, weight = 1, torch.ones(2)

    def rebind(value):
        nonlocal factor, weight
        factor, weight = value, torch.ones(2) * value

    def with_default(x, *, scale=1):
        return x * scale

    def imports(x):
        from tensors import tools

        return x * tools.SCALE

    assert_follows(lambda x: x * factor, rebind)
    assert_follows(lambda x: x * weight, rebind)
    assert_follows(lambda x: helper(x), lambda value: monkeypatch.setitem(globals(), "SCALE", value))
    assert_follows(monarch.remote(lambda x: x * factor), rebind)
    assert_follows(with_default, lambda value: with_default.__kwdefaults__.update(scale=value))
    assert_follows(lambda x: x * int(os.environ["SCALE"]), lambda value: monkeypatch.setenv("SCALE", str(value)))
    for function in (lambda x: x * tools.SCALE, imports):
        assert_follows(function, lambda value: monkeypatch.setattr(tools, "SCALE", value, raising=False))


@pytest.mark.parametrize("kind", [Config, Slotted, Scaler, Layer, types.SimpleNamespace])
def test_attributes(mesh, kind):
    holder = kind()
    change = functools.partial(setattr, holder, "scale")
    assert_follows(lambda x: x * holder.scale, change)
    assert_follows(lambda x, given: x * given.scale, change, holder)
    assert_follows(functools.partial(lambda given, x: x * getattr(given, "SCALE".lower()), holder), change)


def test_callable_objects_methods_and_modules(mesh, monkeypatch):
    scaler, model = Scaler(), nn.Sequential(Layer(), nn.Linear(2, 2))
    for function in (scaler, scaler.apply):
        assert_follows(function, functools.partial(monkeypatch.setattr, Scaler, "scale"))
    assert_follows(scaler, functools.partial(setattr, scaler, "scale"))
    with torch.no_grad():
        assert_follows(model, lambda value: model.train(value == 1))
        assert_follows(model, lambda value: setattr(model[1].weight, "data", torch.ones(2, 2) * value))
        assert_follows(model, lambda value: model.register_forward_hook(lambda _, __, y: y + value))
        assert_follows(lambda x, given: given(x), functools.partial(setattr, model[0], "scale"), model)


def test_containers_arrays_and_signed_zeros(mesh):
    nested, array = {"a": [(1, [1])]}, np.ones(2, dtype=np.float32)
    assert_follows(lambda x: x * sum(nested["a"][0][1]), nested["a"][0][1].append)
    assert_follows(lambda x: x * torch.tensor(array), array.fill)
    assert_follows(lambda x, given: x * torch.tensor(given), array.fill, array)
    with monarch.no_mesh.activate():
        local = torch.ones(())

    def fill(value):
        with monarch.no_mesh.activate():
            local.fill_(value)

    assert_follows(lambda x: x * local.item(), fill)
    divide = compile(lambda x, zero: x / zero)
    zeros = [0.0, -0.0, np.float32(0), -np.float32(0)] * 3
    assert [divide(torch.ones(()), zero).item() for zero in zeros] == [np.inf, -np.inf] * 6


def test_modes_are_in_the_signature(mesh):
    square, x = compile(lambda x: x @ x), torch.ones(2, 2)
    for dtype in (torch.bfloat16, torch.float16) * 3:
        with torch.autocast("cpu", dtype):
            assert monarch.inspect(square(x)).dtype is dtype
    assert square(x).dtype is torch.float32


def test_what_a_function_changes_in_python_changes_at_each_call(mesh):
    def program(wrap):
        random.seed(0)
        count, total, seen, batches, rng = 0, torch.zeros(()), [], iter(range(9)), np.random.default_rng(0)

        def counts(x):
            nonlocal count
            count += 1
            return x * (count // 4)

        def rebinds(x):
            nonlocal total
            total = total + x

        functions = [counts, rebinds, lambda x: seen.append(x + len(seen)), lambda x: x * next(batches)]
        functions += [lambda x: x * (random.random() < 0.4), lambda x: x * (rng.random() < 0.04)]
        results = [[function(torch.ones(())) for _ in range(6)] for function in map(wrap, functions)]
        fills, given = wrap(lambda x, out: out.append(x * 2)), []
        fills(total, given)
        boxes = [wrap(lambda x: Config(x + 1))(total).scale]
        return repr(monarch.inspect([results, count, total, seen, given, boxes]))

    assert program(compile) == program(lambda function: function)


@pytest.mark.parametrize("style", ["zero first", "zero last", "accumulate", "schedule inside", "only the optimizer"])
def test_training_follows_its_optimizer(mesh, style):
    def train(wrap):
        set_manual_seed_remote(0)
        model, runs = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 1)), tools.counter()
        optimizer = torch.optim.AdamW(model.parameters(), 0.1, fused=True)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 8)
        inner = scheduler if style == "schedule inside" else None

        def backward(x):
            runs()
            (loss := model(x).square().mean()).backward()
            return loss.detach()

        def whole(x):
            if style != "zero last":
                optimizer.zero_grad()
            loss = backward(x)
            optimizer.step()
            if style == "zero last":
                optimizer.zero_grad()
            if inner:
                inner.step()
            return loss

        step, update = wrap(backward if style == "accumulate" else whole), wrap(optimizer.step)
        results = []
        for index in range(16):
            model[3].bias.requires_grad_(index < 14)
            if style == "only the optimizer":
                optimizer.zero_grad(), backward(torch.randn(4, 3)), update()
            else:
                results.append(step(torch.randn(4, 3)))
            if style == "accumulate" and index % 2 == 0:
                optimizer.step(), optimizer.zero_grad()
            if not inner:
                scheduler.step()
        results += [*model.state_dict().values(), *(one.grad for one in model.parameters() if one.grad is not None)]
        return list(map(shards, results)), runs()

    (actual, runs), (expected, _) = train(compile), train(lambda function: function)
    assert actual == expected
    assert runs < 16 or style in ("schedule inside", "only the optimizer")


def test_it_replays_through_changes_that_it_does_not_read_and_flags_that_come_back(mesh):
    scaler, layer, runs = Scaler(), Layer(), tools.counter()
    function = compile(lambda x, config: (runs(), layer(scaler(x)) * config.scale + torch.rand(()))[1])
    scaler.step, results = 0, set()
    for step in range(10):
        scaler.step, scaler.scale = step, float("1")
        layer.train(step % 2 == 0)
        results.add(function(torch.ones(()), Config(2)).item())
    assert (runs(), len(results)) == (4, 10)


def test_seeds_and_flags_inside_and_around(engine):
    def program(wrap):
        def reseeds():
            torch.manual_seed(3)
            return torch.rand(2)

        def draws_here():
            with monarch.no_mesh.activate():
                is_skipped = torch.rand(()).item() < 0.3
            return torch.ones(1) * is_skipped

        results = []
        for function in map(wrap, (reseeds, draws_here, lambda: torch.rand(2))):
            for step in range(8):
                if step == 4:
                    torch.manual_seed(1)
                torch.set_default_dtype(torch.float64 if step == 7 else torch.float32)
                results += [function(), torch.rand(1)]
        torch.set_default_dtype(torch.float32)
        return [one.tolist() for one in results]

    expected = program(lambda function: function)
    with engine.activate():
        assert program(compile) == expected


def test_old_state_and_arguments_are_let_go(mesh):
    holder, olds = Scaler(), []
    reads, takes = compile(holder), compile(lambda given: given.scale + 1)
    for step in range(30):
        holder.scale, batch = torch.ones(()) * step, Config(torch.ones(()) * step)
        olds += [weakref.ref(holder.scale), weakref.ref(batch.scale)]
        assert (reads(torch.ones(())).item(), takes(batch).item()) == (step, step + 1)
    gc.collect()
    assert sum(old() is not None for old in olds) == 2


def test_an_argument_that_is_also_captured(mesh):
    weight = torch.ones(())
    add = compile(lambda x: x + weight)
    assert [add(x).item() for x in (weight, weight, weight, weight * 5, weight * 6, weight)] == [2, 2, 2, 6, 7, 2]


def test_a_replay_hides_no_read_of_a_value_and_no_write_from_autograd(mesh):
    scale, weight = torch.tensor(2.0), torch.ones(2, requires_grad=True)
    with pytest.raises(NotImplementedError, match="item"):
        compile(lambda x: x * scale.item())(torch.ones(()))
    bump, x = compile(lambda x: x.add_(1)), torch.ones(2)
    bump(x), bump(x)
    loss = (weight * x).sum()
    bump(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_remote_functions_inside_run_once_and_give_fresh_values(mesh):
    noting = monarch.remote(lambda x: tools.note(1) or x + 1)
    counting = monarch.remote(lambda x: len(x.unique()))
    first, second = compile(lambda x: noting(x * 2)), compile(lambda x: x * counting(x + 1))
    assert [first(torch.ones(()) * step).item() for step in range(5)] == [1, 3, 5, 7, 9]
    assert tools.on_ranks(tools.take_notes) == [[1] * 5] * 4
    assert [second(torch.tensor([1, last])).sum().item() for last in (1, 1, 1, 2)] == [2, 2, 2, 6]
