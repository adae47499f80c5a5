"""Distributed tensors in files and pickles. If the ranks agree, they are written as local tensors would be."""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import threading
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

import torch

from monarch_hpc.tensor.base.patches import Patches, while_running
from monarch_hpc.tensor.dispatch.activation import no_mesh
from monarch_hpc.tensor.engine.client import active
from monarch_hpc.tensor.serialization.holders import Downloads, is_distributed, tensors_in
from monarch_hpc.tensor.serialization.rerouting import patch_library, rerouting
from monarch_hpc.tensor.values.tensor import Tensor


class _Writing(threading.local):
    fetch: Callable[[Tensor], torch.Tensor] | None = None


_writing = _Writing()
_from_gpu: weakref.WeakSet[Any] = weakref.WeakSet()  # The storages of the copies of CUDA tensors.
_once_started = Patches()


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
        _from_gpu.add(local.untyped_storage())
    with no_mesh.activate():
        return local.__reduce_ex__(protocol)


def _refuse_sharing() -> NoReturn:
    raise TypeError(
        "multiprocessing cannot share a distributed tensor. Send the copy that inspect(tensor) gives. The workers of a "
        "DataLoader get copies only of the tensors on which all ranks agree."
    )


def _reduce_for_child(tensor: Tensor) -> Any:
    """Torch would share a local tensor with the other process, so a copy is right only for the workers of a loader."""
    if torch.utils.data.get_worker_info():  # Its queue would drop the batch, for which the script then waits for good.
        return _refuse_sharing, ()
    if _writing.fetch is None:
        _refuse_sharing()
    return _writing.fetch(tensor).__reduce_ex__(pickle.DEFAULT_PROTOCOL)


def _fetcher(reader: str, target: Any) -> Callable[[Tensor], torch.Tensor]:
    fetch = Downloads(reader)

    def checked(tensor: Tensor) -> torch.Tensor:
        if isinstance(target, str | os.PathLike) and not tensor.mesh.client.backend.has_workers:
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
    return lambda storage: "cuda:0" if storage in _from_gpu else location_tag(storage)


def _guard_files() -> contextlib.AbstractContextManager[None]:
    """Tensors outlive their engine. Saving one then must not empty the file before it fails, so these patches stay."""
    _once_started.acquire(None)
    return contextlib.nullcontext()


Tensor.__reduce_ex__ = _reduce  # type: ignore[method-assign,assignment]
ForkingPickler.register(Tensor, _reduce_for_child)
_once_started.add(lambda: rerouting(torch.serialization.save, _save))
for _name in ("save", "save_to_buffer"):
    _once_started.wrap(torch.jit.RecursiveScriptModule, _name, _guarding_script)
while_running.add(_guard_files)
while_running.wrap(torch.serialization, "location_tag", _tagging)
patch_library("safetensors.torch", _patch_safetensors)
