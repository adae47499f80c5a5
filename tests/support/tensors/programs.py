"""Running one program locally and under a mesh."""

import torch
from tensors.tools import on_ranks
from torch.utils._pytree import tree_leaves, tree_map_only

import monarch_hpc as monarch


def plain(value):
    """Return a pytree with the dtype, shape and elements of each local tensor in its place."""
    return tree_map_only(torch.Tensor, lambda tensor: (tensor.dtype, tuple(tensor.shape), tensor.tolist()), value)


def check_as_local(engine, program):
    """From one seed, a program gives distributed tensors, which on the last rank equal those of local torch."""
    with engine.activate():
        threads = on_ranks(torch.get_num_threads)[0]
    before = torch.get_num_threads()
    torch.set_num_threads(threads)  # Their number changes the rounding of sums.
    try:
        torch.manual_seed(7)
        expected = plain(program())
    finally:
        torch.set_num_threads(before)
    torch.manual_seed(7)
    with engine.activate():
        result = program()
        fetched = monarch.inspect(result, **{name: size - 1 for name, size in engine.sizes.items()})
    assert all(isinstance(leaf, monarch.Tensor) for leaf in tree_leaves(result) if torch.is_tensor(leaf))
    assert plain(fetched) == expected
    return expected
