"""Distributed tensors in files and pickles. If the ranks agree, they are written as local tensors would be."""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from monarch_hpc.tensor.base.active import active
from monarch_hpc.tensor.base.patches import Changes, wrapping
from monarch_hpc.tensor.dispatch.activation import no_mesh
from monarch_hpc.tensor.serialization.holders import Downloads, is_distributed, tensors_in
from monarch_hpc.tensor.serialization.rerouting import patching_library, rerouting
from monarch_hpc.tensor.values.tensor import Tensor

_FROM_GPU = "_monarch_from_gpu"  # An attribute that marks the storage of the copy of a CUDA tensor.


class _Writing(threading.local):
    fetch: Callable[[Tensor], torch.Tensor] | None = None


_writing = _Writing()


@contextlib.contextmanager
def pickling_with(fetch: Callable[[Tensor], torch.Tensor]) -> Iterator[None]:
    """Have the distributed tensors that this thread pickles share one set of copies."""
    before, _writing.fetch = _writing.fetch, fetch
    try:
        with no_mesh.activate():
            yield
    finally:
        _writing.fetch = before


def _reduce(tensor: Tensor, protocol: Any) -> Any:
    local = (_writing.fetch or Downloads("pickle"))(tensor)
    if tensor.is_cuda:
        setattr(local.untyped_storage(), _FROM_GPU, True)
    with no_mesh.activate():
        return local.__reduce_ex__(protocol)


def _refuse_sharing() -> NoReturn:
    raise TypeError(
        "multiprocessing cannot share a distributed tensor. Send the copy that inspect(tensor) gives. The workers of a "
        "DataLoader get copies only of the tensors on which all ranks agree."
    )


def reduce_for_child(tensor: Tensor) -> Any:
    """Torch would share a local tensor with the other process, so a copy is right only for the workers of a loader."""
    if torch.utils.data.get_worker_info():  # Its queue would drop the batch, for which the script then waits for good.
        return _refuse_sharing, ()
    if _writing.fetch is None:
        _refuse_sharing()
    return _writing.fetch(tensor).__reduce_ex__(pickle.DEFAULT_PROTOCOL)


def _fetcher(reader: str, target: Any) -> Callable[[Tensor], torch.Tensor]:
    fetch = Downloads(reader)

    def checked(tensor: Tensor) -> torch.Tensor:
        if isinstance(target, str | os.PathLike) and not tensor.mesh.client.has_workers:
            raise RuntimeError(
                f"{reader} would fill {target} with zeros, for a simulated mesh computes nothing. Skip it there, or "
                "save what inspect() gives."
            )
        return fetch(tensor)

    return checked


def _save(
    save: Callable[..., None], /, obj: Any, f: Any, pickle_module: Any = pickle, *args: Any, **kwargs: Any
) -> None:
    holds_shards = any(map(is_distributed, tensors_in(obj)))
    if active.mesh is None and not holds_shards:
        return save(obj, f, pickle_module, *args, **kwargs)

    class Rehearsal(pickle_module.Pickler):
        def persistent_id(self, value: Any) -> Any:
            return 0 if torch.is_storage(value) else None

    with pickling_with(_fetcher("torch.save", f)):
        if holds_shards:  # Torch empties the file before it pickles, so all is fetched and compared first.
            Rehearsal(io.BytesIO()).dump(obj)
        return save(obj, f, pickle_module, *args, **kwargs)


def _save_safetensors(save: Callable[..., Any], /, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    fetch = _fetcher("safetensors", args[0] if args else kwargs.get("filename"))
    if isinstance(tensors, dict):
        tensors = {name: fetch(value) if is_distributed(value) else value for name, value in tensors.items()}
    with no_mesh.activate():
        return save(tensors, *args, **kwargs)


@contextlib.contextmanager
def _patch_safetensors(module: Any) -> Iterator[None]:
    with rerouting(module.save_file, _save_safetensors), rerouting(module.save, _save_safetensors):
        yield


def _guarding_script(save: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if any(map(is_distributed, [*module.parameters(), *module.buffers()])):
            raise RuntimeError(
                "torch.jit.save cannot read distributed tensors. Outside the mesh, build the module, give it "
                "inspect(module.state_dict()), and script that."
            )
        with no_mesh.activate():
            return save(module, *args, **kwargs)

    return guarded


def _tagging(location_tag: Callable[[Any], str]) -> Callable[[Any], str]:
    return lambda storage: "cuda:0" if hasattr(storage, _FROM_GPU) else location_tag(storage)


CHANGES = Changes(
    methods={"__reduce_ex__": _reduce},
    while_running=[
        wrapping(torch.serialization, "location_tag", _tagging),
        lambda: patching_library("safetensors.torch", _patch_safetensors),
    ],
    # Tensors outlive their engine. Saving one then must not empty the file before it fails.
    once_started=[
        lambda: rerouting(torch.serialization.save, _save),
        *(wrapping(torch.jit.RecursiveScriptModule, name, _guarding_script) for name in ("save", "save_to_buffer")),
    ],
)
