"""Series of ops that go as one command give what local torch gives, bit for bit."""

import itertools

import pytest
import torch
from tensors.programs import check_as_local
from tensors.tools import on_ranks
from torch import nn
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import monarch_hpc as monarch


def test_linear_layers_of_all_forms(engine):
    def program():
        results = []
        forms = itertools.product(
            [(1, 6), (5, 6), (2, 3, 6), (6,)], [1, 7], [False, True], [torch.float32, torch.bfloat16]
        )
        for (size, width, has_bias, dtype), frozen in zip(forms, itertools.cycle([None, 0, 1])):
            tensors = [torch.randn(one, dtype=dtype) for one in [size, (width, 6), (width,)][: 2 + has_bias]]
            for index, tensor in enumerate(tensors):
                tensor.requires_grad_(index != frozen)
            out = linear(*tensors)
            (out.sum() if has_bias else out.transpose(0, -1).contiguous().square().sum()).backward()
            results.append([out.detach(), *(tensor.grad for tensor in tensors)])
        return results

    check_as_local(engine, program)


def test_linear_layers_under_what_changes_their_backward_pass(engine):
    def program():
        layers, x = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)), torch.randn(2, 3, 4, requires_grad=True)
        (slope,) = torch.autograd.grad(layers(x).sum(), x, create_graph=True)
        slope.square().sum().backward()
        checkpoint(layers, x, use_reentrant=False).sum().backward()
        with torch.autocast("cpu"):
            layers(x).float().sum().backward()
        out = layers(x)
        layers[2].weight.data = torch.zeros(3, 5)
        out.sum().backward()
        return x.grad, [one.grad for one in layers.parameters()], torch.func.jacrev(layers)(x.detach()).detach()

    check_as_local(engine, program)


def test_a_changed_weight_is_noticed_and_other_modes_see_each_op(mesh):
    layer, x = nn.Linear(4, 5), torch.ones(3, 4, requires_grad=True)
    out = layer(x)
    with torch.no_grad():
        layer.weight.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
    with FlopCounterMode(display=False) as counter:
        layer(x).sum().backward()
    assert counter.get_total_flops() == 3 * 2 * 3 * 4 * 5


def test_an_update_counts_versions_and_steps_and_refuses_what_is_dropped(mesh):
    weights = [nn.Parameter(torch.ones(3)) for _ in range(2)]
    optimizer = torch.optim.Adam(weights)
    for _ in range(2):
        stale = sum(weight.square().sum() for weight in weights)
        stale.backward(retain_graph=True)
        optimizer.step()
    with monarch.coalescing():  # It could not wait here.
        assert optimizer.state[weights[0]]["step"].item() == 2
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()
    weights[1].grad.drop()
    with pytest.raises(TypeError, match="DROPPED"):
        optimizer.step()


def test_a_step_with_plain_adam_compiles(engine):
    def program():
        model = nn.Linear(3, 2)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)

        def step(x):
            model(x).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        step = step if type(model.bias) is nn.Parameter else monarch.compile(step)
        for _ in range(5):
            step(torch.randn(4, 3))
        return model.state_dict(), optimizer.state_dict()

    check_as_local(engine, program)


def test_local_layers_and_optimizers_still_work_beside_an_engine(mesh):
    def train():
        layer = nn.Linear(2, 2)
        layer(torch.ones(1, 2)).sum().backward()
        before = layer.bias.detach().clone()
        torch.optim.SGD(layer.parameters(), lr=1).step()
        return (before - layer.bias).round().tolist()

    with monarch.no_mesh.activate():
        assert train() == [1, 1]
    assert on_ranks(torch.enable_grad()(train))[0] == [1, 1]
