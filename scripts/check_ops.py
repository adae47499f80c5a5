#!/usr/bin/env python3
"""Run the float32 samples of torch's own OpInfo database on a mesh, and compare with local torch.

An op matches if all its samples give the same values, shapes and dtypes, and leave the same inputs. It is refused if
any raises, and wrong if any differs. The exit status is 1 if an op is wrong, or if under 95% of those match whose
shapes do not depend on data.
"""

import argparse
import itertools
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import monarch_hpc as monarch
from monarch_hpc.builtins.random import set_manual_seed_remote

SEED = 42  # The one that OpInfo's random ops set themselves.
OUTCOMES = ("no sample", "match", "shape depends on data", "refused", "wrong")


def maker(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Return what makes a copy with the same layout, on the active mesh or locally."""
    if tensor.layout is not torch.strided:
        return lambda: tensor
    whole = tensor.detach().as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0).tolist()
    dtype, layout = tensor.dtype, (tensor.shape, tensor.stride(), tensor.storage_offset())
    return lambda: torch.tensor(whole, dtype=dtype).as_strided(*layout)


class Slot:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.make = maker(tensor)


def run(op: Any, template: Any) -> Any:
    args, kwargs = tree_map_only(Slot, lambda slot: slot.make(), template)
    result = op(*args, **kwargs)
    if "empty" in op.name:
        result.zero_()
    inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    return [*tree_leaves(result), *inputs]


def layouts(leaves: list[Any]) -> list[Any]:
    return [(leaf.shape, leaf.dtype) for leaf in leaves if isinstance(leaf, torch.Tensor)]


def check_sample(mesh: Any, op: Any, sample: Any) -> tuple[str, str] | None:
    template = tree_map_only(torch.Tensor, Slot, ([sample.input, *sample.args], sample.kwargs))
    torch.manual_seed(SEED)
    try:
        expected = run(op, template)
    except Exception:
        return None  # Local torch cannot run it.
    try:
        with mesh.activate():
            set_manual_seed_remote(SEED)
            predicted = run(op, template)
            actual = monarch.inspect(predicted)
    except Exception as error:
        text = error.worker_error_string if isinstance(error, monarch.RemoteException) else str(error)
        summary = f"{type(error).__name__}: {' '.join(text.split())[:200]}"
        return ("shape depends on data" if "depends on the data" in text else "refused"), summary
    try:
        assert layouts(predicted) == layouts(expected), f"predicted {layouts(predicted)}, not {layouts(expected)}"
        torch.testing.assert_close(actual, expected, equal_nan=True)
    except AssertionError as error:
        return "wrong", " ".join(str(error).split())[:200]
    return "match", ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these ops")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only each N-th op")
    parser.add_argument("--samples", type=int, metavar="N", help="at most N samples of each op")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    ops = [op for op in op_db if torch.float32 in op.supported_dtypes("cpu") and op.name in (args.names or [op.name])]
    found: defaultdict[str, list[str]] = defaultdict(list)
    count = 0
    mesh = monarch.python_local_mesh(gpus=1)
    for op in ops[:: args.every]:
        samples = list(itertools.islice(op.sample_inputs("cpu", torch.float32), args.samples))
        results = [result for sample in samples if (result := check_sample(mesh, op, sample))]
        outcome, why = max(results, key=lambda result: OUTCOMES.index(result[0]), default=("no sample", "none runs"))
        count += len(results)
        found[outcome].append(op.full_name)
        if why:
            print(f"{outcome}: {op.full_name}: {why}", flush=True)
    print(f"{count} samples of {len(ops[:: args.every])} ops:", ", ".join(f"{len(found[o])} {o}" for o in OUTCOMES))
    share = len(found["match"]) / max(sum(len(found[o]) for o in ("match", "refused", "wrong")), 1)
    print(f"{share:.1%} of the ops whose shapes do not depend on data match")
    return int(bool(found["wrong"]) or share < 0.95)


if __name__ == "__main__":
    sys.exit(main())
