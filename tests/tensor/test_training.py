"""Autograd, optimizers, real models, and backward passes in steps."""

import copy

import pytest
import torch
from tensors import tools
from tensors.tools import assert_close, on_ranks, shards
from torch import nn
from torch.utils.checkpoint import checkpoint

import monarch_hpc as monarch
from monarch_hpc import grad_function, grad_generator
from monarch_hpc.builtins.random import set_manual_seed_remote
from monarch_hpc.cached_remote_function import remote_autograd_function
from monarch_hpc.gradient import GradientGenerator
from monarch_hpc.gradient_generator import gradient_execution_order

OPTIMIZERS = [
    kind
    for kind in vars(torch.optim).values()
    if isinstance(kind, type) and kind not in (torch.optim.Optimizer, torch.optim.SparseAdam)
]


def assert_same_on_mesh(engine, program, **tolerances):
    torch.manual_seed(0)
    expected = program()
    with engine.activate():
        set_manual_seed_remote(0)
        assert_close(program(), expected, **tolerances)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x)
        ctx.factor = factor
        return factor * x**3, "label"

    @staticmethod
    def backward(ctx, grad, _):
        return 3 * ctx.factor * ctx.saved_tensors[0] ** 2 * grad, None


def test_double_backward_hooks_functions_and_deepcopy(engine):
    def program():
        model = copy.deepcopy(nn.Sequential(nn.Conv1d(2, 2, 2), nn.BatchNorm1d(2), nn.GELU(), nn.LSTM(3, 2)))
        x = torch.randn(3, 2, 4, requires_grad=True)
        x.register_hook(lambda grad: grad * 2)
        (slope,) = torch.autograd.grad(Cube.apply(x, 2)[0].sum(), x, create_graph=True)
        (slope.square().mean() + model(x)[0].sum()).backward()
        return x.grad, [one.grad for one in model.parameters()], model.state_dict()

    assert_same_on_mesh(engine, program)


@pytest.mark.parametrize(
    ("kind", "options"),
    [(kind, {}) for kind in OPTIMIZERS] + [(torch.optim.AdamW, {name: True}) for name in ("foreach", "fused")],
)
def test_every_dense_optimizer(engine, kind, options):
    def program():
        model, x = nn.Linear(3, 2, bias=False), torch.randn(4, 3)
        optimizer = kind(model.parameters(), lr=0.1, **options)

        def closure():
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            return loss

        return [optimizer.step(closure) for _ in range(3)], model.weight

    assert_same_on_mesh(engine, program)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_activation_checkpointing_repeats_its_dropout(engine, is_reentrant):
    def program():
        x = torch.ones(50, requires_grad=True)
        y = checkpoint(lambda x: nn.functional.dropout(x).square(), x, use_reentrant=is_reentrant)
        y.sum().backward()
        return y, x.grad, torch.rand(3)

    assert_same_on_mesh(engine, program)


@pytest.mark.parametrize("family", ["GPT2", "Llama"])
def test_an_unchanged_hugging_face_model(engine, family):
    import transformers

    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = getattr(transformers, f"{family}Config")(**sizes, intermediate_size=32, bos_token_id=0, eos_token_id=0)

    def program():
        model = transformers.AutoModelForCausalLM.from_config(config)
        optimizer, tokens, losses = torch.optim.AdamW(model.parameters()), torch.randint(50, (2, 8)), []
        for _ in range(2):
            optimizer.zero_grad()
            losses.append(model(tokens, labels=tokens).loss)
            losses[-1].backward()
            optimizer.step()
        return losses, list(model.parameters())

    assert_same_on_mesh(engine, program)


def test_backward_needs_no_active_mesh(engine):
    with engine.slice(dp=1).activate():
        x = torch.ones(3, requires_grad=True)
    x[1:].clamp(max=2).square().mean().backward()
    assert shards(x.grad) == [[0, 1, 1]] * 2


def chain(weights, log):
    hidden = weights[0] * 1
    for index, weight in enumerate(weights[1:], 1):
        hidden = grad_function(lambda x, i=index: (x + 0, lambda grad: log.append(i) or grad))(hidden) * weight
    return hidden.sum()


@pytest.mark.parametrize("is_local", [True, False])
def test_a_grad_generator_runs_only_what_each_gradient_needs(engine, is_local):
    with (monarch.no_mesh if is_local else engine).activate():
        weights, log = [torch.full((2,), one, requires_grad=True) for one in (2.0, 3.0, 5.0)], []
        unused = torch.ones(1, requires_grad=True)
        loss = chain(weights, log)
        assert gradient_execution_order([loss], weights) == [2, 1, 0]
        steps = grad_generator(loss, [weights[2], unused, weights[1], weights[0]])
        assert log == []
        found = [(None if grad is None else grad[0].item(), list(log)) for grad in steps]
    assert found == [(6, []), (None, []), (10, [2]), (15, [2, 1])]
    assert [one.grad for one in weights] == [None] * 3


def test_a_grad_generator_agrees_with_autograd_on_edges_non_leaves_and_several_roots(mesh):
    x, bias = torch.randn(3, 4, requires_grad=True), torch.randn(4, dtype=torch.float64, requires_grad=True)
    hidden = x + bias
    left, _ = hidden.chunk(2, 1)
    roots, seed = [Cube.apply(left, 2)[0], (hidden * x).sum()], torch.randn(3, 2, dtype=torch.float64)
    wanted = [x, hidden, torch.autograd.graph.get_gradient_edge(left), bias, x]
    actual = list(GradientGenerator(roots, wanted, [seed]))
    assert_close(actual, monarch.inspect(list(torch.autograd.grad(roots, wanted, [seed, None]))))


@grad_function
def send(x, mesh):
    source = x.mesh
    return x.to_mesh(mesh), lambda grad: (grad.to_mesh(source), None)


@pytest.mark.parametrize("in_steps", [False, True])
def test_gradients_cross_meshes(engine, in_steps):
    with engine.slice(dp=0).activate():
        x = torch.tensor([1.0, 2.0], requires_grad=True)
        hidden = x[[1]].square().clamp(min=0)
    with engine.slice(dp=1).activate() as second:
        loss = (send(hidden, second) * 3).sum()
        (grad,) = grad_generator(loss, [x]) if in_steps else torch.autograd.grad(loss, x)
    assert (grad.mesh, shards(grad)) == (x.mesh, [[0, 12]] * 2)


def test_each_node_runs_on_the_stream_of_its_forward_op(mesh):
    side = monarch.Stream("side")
    with side.activate():
        x = torch.ones(1, requires_grad=True)
        loss = (x * 3).sum()
    grad = next(grad_generator(loss, [x]))
    with side.activate():
        assert (grad.stream, shards(grad)) == (side, [[3]] * 4)


def test_a_grad_function_saves_its_closure_for_backward(mesh):
    @grad_function
    def product(x, y):
        return x * y, lambda grad: (grad * y, None)

    x, y = torch.ones(1, requires_grad=True), torch.full((1,), 4.0)
    product(x, y).backward()
    assert shards(x.grad) == [[4]] * 4
    result = product(x, y)
    y.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.backward()


def test_a_remote_autograd_function_runs_whole_on_the_workers(mesh):
    class Noting(Cube):
        @staticmethod
        def forward(ctx, x, factor):
            tools.note((x.tolist(), x.requires_grad))
            return Cube.forward(ctx, x, factor)

    function = remote_autograd_function(Noting, "Named")
    x = torch.tensor([2.0], requires_grad=True)
    y, label = function.apply(x, 5)
    y.backward()
    assert (function.__name__, label, shards(y), shards(x.grad)) == ("Named", "label", [[40]] * 4, [[60]] * 4)
    assert on_ranks(tools.take_notes)[1] == [([2], True)]
