"""Gradients for which torch has another formula on a tensor subclass are those of plain tensors, to the last bit."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import monarch_hpc as monarch

FUNCTIONS = {
    "prod": torch.prod,
    "prod along": lambda x: x.prod(dim=0, keepdim=True),
    "prod as double": lambda x: x.t().prod(dtype=torch.float64),
    "prod under autocast": lambda x: torch.autocast("cpu")(torch.prod)(x.bfloat16()),
    "cumprod": lambda x: x.cumprod(-1),
    "cumprod of one": lambda x: torch.cumprod(x[None], dim=0),
    "cumprod in place": lambda x: x.bfloat16().cumprod_(1),
    "max": lambda x: -x.max(),
    "min with an infinite slope": lambda x: x.abs().min().sqrt(),
    "median": lambda x: -x.round().median(),
    "nanmedian": lambda x: -torch.nanmedian(x.log()),
    "checkpoint": lambda x: checkpoint(lambda y: y.sin().cumprod(0), x, use_reentrant=False),
}


def derivatives(function, zeros):
    torch.manual_seed(zeros)
    x = torch.randn(5, 6)
    x.view(-1)[:zeros] = 0
    x.requires_grad_()
    (first,) = torch.autograd.grad(function(x).sum(), x)
    (tracked,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
    if tracked.requires_grad:
        tracked.sum().backward()
    return first, tracked.detach(), tracked.requires_grad, x.grad


def shown(values):
    return repr([value.tolist() if isinstance(value, torch.Tensor) else value for value in values])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_are_exact(engine, name):
    for zeros in range(3):
        expected = shown(derivatives(FUNCTIONS[name], zeros))
        with engine.activate():
            assert shown(derivatives(FUNCTIONS[name], zeros)) == expected


def test_each_rank_takes_the_formula_for_its_own_zeros(mesh):
    x = (torch.tensor([0.0, 2, 3]) + mesh.rank("tp")).requires_grad_()
    x.prod().backward()
    assert [monarch.inspect(x.grad, dp=0, tp=tp).tolist() for tp in range(2)] == [[6, 0, 0], [12, 4, 3]]


@pytest.mark.parametrize("changed", [0, 1])
def test_changing_the_input_or_the_result_is_an_error(mesh, changed):
    x = torch.ones(3, requires_grad=True)
    result = x.cumprod(0)
    (x, result)[changed].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def transformed():
    x = torch.tensor([2.0, 3, 4], requires_grad=True)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(forward_ad.make_dual(x, torch.ones(3)).prod()).tangent
    rows = x.cumprod(0)
    jacobian = torch.vmap(lambda row: torch.autograd.grad(rows, x, row)[0])(torch.eye(3))
    return tangent.detach(), jacobian, torch.func.grad(lambda y: y.max() * x.prod())(x.detach()).detach()


def test_transforms_see_through_them(engine):
    expected = shown(transformed())
    with engine.activate():
        assert shown(transformed()) == expected


def test_a_compiled_function_replays_them(mesh):
    def slope(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(x.prod(), x)[0]

    compiled = monarch.compile(slope)
    assert [compiled(torch.arange(2.0) + step).tolist() for step in range(4)] == [[1, 0], [2, 1], [3, 2], [4, 3]]
