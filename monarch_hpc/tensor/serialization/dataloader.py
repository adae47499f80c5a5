"""DataLoader under a mesh. It works in the script as it would locally, and each batch then goes to all ranks."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import data

from monarch_hpc import torch_internals
from monarch_hpc.tensor.base.active import active
from monarch_hpc.tensor.base.patches import Changes, wrapping
from monarch_hpc.tensor.dispatch.activation import Activation, no_mesh
from monarch_hpc.tensor.serialization import holders
from monarch_hpc.tensor.serialization.holders import Downloads, is_distributed, uploaded, with_replaced
from monarch_hpc.tensor.serialization.rerouting import rerouting
from monarch_hpc.tensor.serialization.saving import pickling_with
from monarch_hpc.tensor.values.local import download
from monarch_hpc.tensor.values.tensor import Tensor, become
from monarch_hpc.torch_internals import tree_leaves, tree_map_only


class _LoaderState(threading.local):
    is_working = False
    copies: list[tuple[Tensor, torch.Tensor]] | None = None  # While it starts workers, what they get for its tensors.


_loader = _LoaderState()


@contextlib.contextmanager
def _working(copies: Any = None) -> Iterator[None]:
    before = _loader.is_working, _loader.copies
    _loader.is_working, _loader.copies = True, copies
    try:
        with no_mesh.activate():
            yield
    finally:
        _loader.is_working, _loader.copies = before


def _mix(function: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """A dataset that was built under the mesh has distributed tensors, while those that it makes are local.

    A call that has both goes where its first tensor is, which is the one that it may write to. A sampler's weights come
    to the script, so that there is one draw for all ranks.
    """
    if not _loader.is_working or active.mesh is not None:
        return function, args, kwargs
    tensors = [leaf for leaf in tree_leaves(((kwargs or {}).get("out"), args, kwargs)) if torch.is_tensor(leaf)]
    if not any(map(is_distributed, tensors)):
        return function, args, kwargs
    if function is torch.multinomial or not isinstance(tensors[0], Tensor):
        return function, *tree_map_only(Tensor, lambda tensor: download(tensor, "DataLoader"), (args, kwargs))
    if any(map(holders.is_local, tensors)):
        with Activation(tensors[0].mesh):
            args, kwargs = uploaded((args, kwargs))
    return function, args, kwargs


def _starting(start: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(start)
    def __iter__(loader: Any) -> Any:
        fetch, copies = Downloads("a DataLoader with workers"), []
        if loader.num_workers and not torch_internals.has_started(loader):
            held = holders.tensors_in([loader.dataset, loader.collate_fn, loader.worker_init_fn], in_functions=True)
            for tensor in filter(is_distributed, held):
                with contextlib.suppress(RuntimeError, TypeError):  # A worker that does need it gets an error.
                    copies.append((tensor, fetch(tensor)))  # type: ignore[arg-type]
        with _working(copies), pickling_with(fetch):
            return start(loader)

    return __iter__


def take_copies() -> None:
    """In a forked worker of a loader, turn the dataset's distributed tensors into local ones."""
    for tensor, local in _loader.copies or ():
        become(tensor, local)
    _loader.is_working, _loader.copies = False, None


def _advancing(advance: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def __next__(iterator: Any) -> Any:
        with _working():
            batch = advance(iterator)
        return batch if active.mesh is None else uploaded(batch)

    return __next__


def _indexing(next_index: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A sampler may give distributed tensors, which the queue to a worker would drop."""
    return lambda iterator: with_replaced(next_index(iterator), is_distributed, Downloads("a DataLoader's index"))


def _sampling(start: Callable[[Any], Iterator[int]]) -> Callable[[Any], Iterator[int]]:
    """For a sampler that the script reads itself."""

    def drawn(indices: Iterator[int]) -> Iterator[int]:
        while True:
            with _working():
                index = next(indices, None)
            if index is None:
                return
            yield index

    return lambda sampler: start(sampler) if active.mesh is None else drawn(start(sampler))


def _split(random_split: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with no_mesh.activate():
        return random_split(*args, **kwargs)


_SAMPLERS = data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler
CHANGES = Changes(
    rewrite=_mix,
    while_running=[
        wrapping(data.DataLoader, "__iter__", _starting),
        wrapping(*torch_internals.NEXT_BATCH, _advancing),
        wrapping(*torch_internals.NEXT_INDEX, _indexing),
        lambda: rerouting(data.dataset.random_split, _split),
        *(wrapping(kind, "__iter__", _sampling) for kind in _SAMPLERS),
    ],
)
