"""Torch's optimizers and schedulers give the results and the states that they give locally."""

import inspect

import pytest
import torch
from tensors.programs import check_as_local
from torch import optim
from torch.optim import lr_scheduler

DENSE = [kind for kind in vars(optim).values() if isinstance(kind, type) and kind is not optim.SparseAdam]
DENSE.remove(optim.Optimizer)
SCHEDULERS = {
    "LambdaLR": [lambda step: 0.9**step],
    "MultiplicativeLR": [lambda step: 0.9],
    "StepLR": [2],
    "MultiStepLR": [[1, 2]],
    "ConstantLR": [],
    "LinearLR": [],
    "ExponentialLR": [0.9],
    "PolynomialLR": [],
    "CosineAnnealingLR": [2],
    "CosineAnnealingWarmRestarts": [2],
    "CyclicLR": [0.01, 0.1, 2],
    "OneCycleLR": [0.1, 10],
    "ReduceLROnPlateau": ["max", 0.5, 0],
}


def train(optimizer, scheduler=None):
    (weight,) = optimizer.param_groups[0]["params"]

    def closure():
        optimizer.zero_grad()
        (loss := (weight @ weight.t() - 1).square().sum()).backward()
        return loss

    for _ in range(3):
        loss = optimizer.step(closure)
        if scheduler:
            scheduler.step(*[loss.detach()] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
    return weight, optimizer.state_dict(), scheduler and scheduler.state_dict()


def parameters():
    return [torch.randn(2, 3, requires_grad=True)]


@pytest.mark.parametrize("kind", DENSE)
def test_optimizers(engine, kind):
    ways = [{}, *({name: True} for name in ("foreach", "fused") if name in inspect.signature(kind).parameters)]
    if kind is optim.LBFGS:
        ways = [{"max_iter": 2, "line_search_fn": search} for search in (None, "strong_wolfe")]
    check_as_local(engine, lambda: [train(kind(parameters(), lr=0.01, **way)) for way in ways])


def test_schedulers(engine):
    def program():
        results = []
        for name, args in SCHEDULERS.items():
            optimizer = optim.SGD(parameters(), 0.01, momentum=0.5)
            results.append(train(optimizer, getattr(lr_scheduler, name)(optimizer, *args)))
        for name, args in {"SequentialLR": [[2]], "ChainedScheduler": []}.items():
            optimizer = optim.SGD(parameters(), 0.01)
            parts = [lr_scheduler.LinearLR(optimizer), lr_scheduler.StepLR(optimizer, 1)]
            args = [optimizer, parts, *args] if args else [parts]
            results.append(train(optimizer, getattr(lr_scheduler, name)(*args)))
        return results

    check_as_local(engine, program)
