"""What the controller knows of a tensor, and the fake tensors on which it predicts results."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch

from monarch_hpc.extension.system import RLock
from monarch_hpc.tensor.base.active import active, locally
from monarch_hpc.tensor.commands import Spec
from monarch_hpc.torch_internals import fake_tensor

# Without a GPU here, autograd aborts on a CUDA tensor. So the controller's side of one is on the meta device.
CUDA = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("meta")
_fake_lock = RLock()  # All threads share one `fake_mode`.


class Meta:
    """A `Spec` of which there is one instance, so that it hashes by identity. Get it from `meta_of`."""

    __slots__ = ("__weakref__", "device", "is_dense", "kind", "make", "shape", "spec")

    def __init__(self, spec: Spec) -> None:
        self.spec, self.device = spec, CUDA if spec.device == "cuda" else torch.device(spec.device)
        self.shape, self.kind = torch.Size(spec.size), (spec.size, spec.dtype, spec.device)
        self.is_dense = spec.strides == spec.dense(spec.size).strides and not (spec.conj or spec.neg)
        self.make: Callable[[], Any] | None = None  # It makes a `Tensor` of this spec. `wrap` sets it.

    def fake(self) -> torch.Tensor:
        """Return a data-free tensor. Call it inside `faking`."""
        return fake_tensor.FakeTensor(fake_mode(), self.spec.on_meta(), self.device)


_metas: WeakValueDictionary[Spec, Meta] = WeakValueDictionary()


def meta_of(spec: Spec) -> Meta:
    return _metas.get(spec) or _metas.setdefault(spec, Meta(spec))


@functools.cache
def fake_mode() -> Any:
    logging.getLogger(fake_tensor.__name__).addFilter(lambda _: not active.is_faking)  # It logs each of its errors.
    mode = fake_tensor.FakeTensorMode()
    mode.cache_enabled = False
    return mode


@contextlib.contextmanager
def faking() -> Iterator[None]:
    before = active.is_faking
    try:
        active.is_faking = True
        with _fake_lock, locally():
            yield
    finally:
        active.is_faking = before


class OutputMeta(NamedTuple):
    meta: Meta
    source: int  # Among the inputs and then the outputs, the one whose storage it shares; or -1.
