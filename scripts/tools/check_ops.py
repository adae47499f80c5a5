#!/usr/bin/env python3
"""Run the samples of torch's own OpInfo database on a mesh, and compare with local torch.

An op matches if all its samples give the same values, gradients, shapes, strides and dtypes, and leave the same inputs,
or raise on both sides. It is refused if one raises only on the mesh, and wrong if one differs by more than rounding.
The exit status is 1 if an op is wrong, or if 5% are refused.
"""

import argparse
import itertools
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import monarch_hpc as monarch

OUTCOMES = ("no sample", "match", "rounded otherwise", "refused", "wrong")


def maker(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Return what makes a copy with the same layout, on the active mesh or locally."""
    if tensor.layout is not torch.strided or tensor.is_meta:
        return lambda: tensor
    whole = tensor.detach().as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0).tolist()
    dtype, layout = tensor.dtype, (tensor.shape, tensor.stride(), tensor.storage_offset())
    return lambda: torch.tensor(whole, dtype=dtype).as_strided(*layout)


class Slot:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.make, self.requires_grad = maker(tensor), tensor.requires_grad


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def run(op: Any, template: Any) -> list[Any]:
    """Return the results, the inputs, and the gradients of those that require one."""
    torch.manual_seed(0)
    args, kwargs = tree_map_only(Slot, lambda slot: slot.make().requires_grad_(slot.requires_grad), template)
    result = op(*args, **kwargs)
    if "empty" in op.name:
        result.detach().zero_()
    inputs = tensors_in((args, kwargs))
    roots, leaves = ([one for one in tensors_in(tree) if one.requires_grad] for tree in (result, inputs))
    roots = [root.abs() if root.is_complex() else root for root in roots]  # An eigenvector's phase has no gradient.
    grads = roots and leaves and torch.autograd.grad(roots, leaves, [*map(weights_like, roots)], allow_unused=True)
    return [*(leaf for leaf in tree_leaves(result) if leaf is not NotImplemented), *inputs, *grads]


def weights_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.rand(tensor.shape, dtype=tensor.dtype)


def layouts(leaves: list[Any]) -> list[Any]:
    return [(one.shape, one.dtype, one.requires_grad, strides(one)) for one in tensors_in(leaves)]


def strides(tensor: torch.Tensor) -> list[int]:
    """Return those that matter."""
    return [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and tensor.numel()]


def check_sample(mesh: Any, op: Any, sample: Any) -> tuple[str, str] | None:
    template = tree_map_only(torch.Tensor, Slot, ([sample.input, *sample.args], sample.kwargs))
    expected: Any
    try:
        expected = run(op, template)
    except Exception as error:
        expected = error
    try:
        with mesh.activate():
            predicted = run(op, template)
            actual = monarch.inspect(predicted)
    except Exception as error:
        text = error.worker_error_string if isinstance(error, monarch.RemoteException) else str(error)
        return None if isinstance(expected, Exception) else ("refused", f"{type(error).__name__}: {text}")
    if isinstance(expected, Exception):
        return "wrong", f"no error, but torch has {expected!r}"
    for got, wanted in itertools.zip_longest(layouts(predicted), layouts(expected)):
        if got != wanted:
            return "wrong", f"predicted {got}, not {wanted}"
    for outcome, tolerance in [("wrong", None), ("rounded otherwise", 0)]:
        try:
            torch.testing.assert_close(actual, expected, equal_nan=True, rtol=tolerance, atol=tolerance)
        except AssertionError as error:
            return outcome, str(error)
    return "match", ""


def samples_of(op: Any, dtype: torch.dtype, most: int | None) -> Iterator[Any]:
    for requires_grad in {False, op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")}:
        yield from itertools.islice(op.sample_inputs("cpu", dtype, requires_grad=requires_grad), most)
    if op.error_inputs_func and dtype is torch.float32:
        yield from (error.sample_input for error in itertools.islice(op.error_inputs("cpu"), most))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these ops")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only each N-th op")
    parser.add_argument("--samples", type=int, metavar="N", help="at most N samples of each op")
    parser.add_argument("--dtype", default="float32", help="that of the samples (default: float32)")
    args = parser.parse_args()
    dtype = getattr(torch, args.dtype)
    warnings.simplefilter("ignore")
    ops = [op for op in op_db if dtype in op.supported_dtypes("cpu") and op.name in (args.names or [op.name])]
    found: defaultdict[str, list[str]] = defaultdict(list)
    count = 0
    mesh = monarch.python_local_mesh(gpus=1)
    with mesh.activate():  # Sums depend on the number of threads.
        monarch.remote("torch.set_num_threads").call(torch.get_num_threads()).get(120)
    for op in ops[:: args.every]:
        samples = list(samples_of(op, dtype, args.samples))
        results = [result for sample in samples if (result := check_sample(mesh, op, sample))]
        outcome, why = max(results, key=lambda result: OUTCOMES.index(result[0]), default=("no sample", "none runs"))
        count += len(results)
        found[outcome].append(op.full_name)
        if why:
            print(f"{outcome}: {op.full_name}: {' '.join(why.split()):.200}", flush=True)
    print(f"{count} samples of {len(ops[:: args.every])} ops:", ", ".join(f"{len(found[o])} {o}" for o in OUTCOMES))
    return int(bool(found["wrong"]) or len(found["refused"]) >= 0.05 * len(ops[:: args.every]))


if __name__ == "__main__":
    sys.exit(main())
