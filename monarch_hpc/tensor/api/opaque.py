"""Values that stay on the workers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from monarch_hpc.actor import Future
from monarch_hpc.extension.futures import wait
from monarch_hpc.keywords import aliases, by_name_too
from monarch_hpc.tensor.api.remote import Remote, call_on_shard_and_fetch, resolve
from monarch_hpc.tensor.base.active import active
from monarch_hpc.tensor.values.propagation import split
from monarch_hpc.torch_internals import register_pytree_node

OPAQUE = "_monarch_value"  # The attribute of a storage that holds the value of an `OpaqueRef`.


class OpaqueRef:
    """A value that a remote function leaves on its worker. Its handle there is a tensor, and so fails like one."""

    def __init__(self, value: Any = None) -> None:
        if not (active.worker or active.stand_in):
            raise RuntimeError("Only a remote function, or its propagator, can make an OpaqueRef.")
        self._handle = torch.zeros(1, dtype=torch.uint8, device="cpu")
        setattr(self._handle.untyped_storage(), OPAQUE, value)

    @property
    def value(self) -> Any:
        return getattr(self._storage(), OPAQUE, None)

    @value.setter
    def value(self, value: Any) -> None:
        if active.stand_in:
            self._handle.zero_()  # The call then counts as one that mutates this.
        setattr(self._storage(), OPAQUE, value)

    def _storage(self) -> torch.UntypedStorage:
        handle, is_inside = self._handle, active.stand_in or active.worker
        if hasattr(handle, "_shard") or not (is_inside or hasattr(handle.untyped_storage(), OPAQUE)):
            raise RuntimeError("The value of an OpaqueRef is on the workers. Read it inside a remote function.")
        return handle.untyped_storage()


def _around(handles: Any, _: Any) -> OpaqueRef:
    ref = OpaqueRef.__new__(OpaqueRef)
    (ref._handle,) = handles
    return ref


register_pytree_node(OpaqueRef, lambda ref: ([ref._handle], None), _around)


def _construct(constructor: Any, args: Any, kwargs: Any) -> OpaqueRef:
    return OpaqueRef(constructor(*args, **kwargs))


def _call_method(ref: OpaqueRef, name: str, args: Any, kwargs: Any) -> Any:
    return getattr(ref.value, name)(*args, **kwargs)


class OpaqueObject:
    """An object on each rank of the active mesh, built from a callable or a dotted path."""

    @by_name_too
    def __init__(self, constructor: Any, /, *args: Any, **kwargs: Any) -> None:
        self._ref = Remote(_construct, lambda *_: OpaqueRef(None))(resolve(constructor), args, kwargs)

    @by_name_too
    def call_method(self, method_name: str, propagation: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a method on each rank. `propagation(self, *args, **kwargs)` predicts the result."""

        def propagate(ref: OpaqueRef, method_name: str, args: Any, kwargs: Any) -> Any:
            return propagation(self, *args, **kwargs)

        return Remote(_call_method, propagate if callable(propagation) else propagation)(
            self._ref, method_name, args, kwargs
        )

    @by_name_too
    def call_method_on_shard_and_fetch(
        self, method_name: str, /, *args: Any, shard: Any = None, **kwargs: Any
    ) -> Future[Any]:
        return call_on_shard_and_fetch(_call_method, self._ref, method_name, args, kwargs, shard=shard)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._ref, "value")


@aliases(propagator="fn")
def opaque_method(fn: Callable[..., Any]) -> Callable[..., Any]:
    """In a subclass of `OpaqueObject`: call the workers' method of this name, with this body as its propagator."""

    @functools.wraps(fn)
    def method(self: OpaqueObject, /, *args: Any, **kwargs: Any) -> Any:
        if active.stand_in:
            return fn(self, *args, **kwargs)
        return self.call_method(fn.__name__, fn, *args, **kwargs)

    return method


def _specs(ref: OpaqueRef) -> list[Any]:
    return [(one.shape, one.stride(), one.dtype, one.device.type, one.requires_grad) for one in ref.value.parameters()]


def _parameters(ref: OpaqueRef) -> list[torch.Tensor]:
    return list(ref.value.parameters())


def _forward(ref: OpaqueRef, tree: Any, needs: tuple[bool, ...], records: bool, parameters: Any) -> Any:
    inputs, build = split(tree, torch.Tensor)
    inputs = [one.detach().requires_grad_(need) for one, need in zip(inputs, needs, strict=True)]
    args, kwargs = build(inputs)
    with torch.set_grad_enabled(records):
        result = ref.value(*args, **kwargs)
    return result, OpaqueRef((split(result, torch.Tensor)[0], [*inputs, *ref.value.parameters()]) if records else None)


def _backward(graph: OpaqueRef, grads: Any, specs: Any) -> list[torch.Tensor]:
    outputs, sources = graph.value
    pairs = [(output, grad) for output, grad in zip(outputs, grads, strict=True) if output.requires_grad]
    wanted = [one for one in sources if one.requires_grad]
    roots, grad_roots = [output for output, _ in pairs], [grad for _, grad in pairs]
    found = iter(torch.autograd.grad(roots, wanted, grad_roots, True, allow_unused=True) if pairs else ())
    results = [next(found, None) if one.requires_grad else None for one in sources]
    return [torch.zeros_like(one) if grad is None else grad.clone() for one, grad in zip(sources, results, strict=True)]


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Any, *sources: torch.Tensor) -> Any:
        outputs, graph = run()
        ctx.save_for_backward(graph._handle, *sources)
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        handle, *sources = ctx.saved_tensors
        backward = Remote(_backward, lambda graph, grads, sources: [torch.empty_like(one) for one in sources])
        return None, *backward(_around([handle], None), grads, sources)


class OpaqueModule(OpaqueObject):
    """An `nn.Module` on each rank, whose forward and backward each run as one remote call."""

    _parameters: list[torch.Tensor] | None = None

    def parameters(self) -> list[torch.Tensor]:
        """Return distributed tensors that share the storage of the workers' parameters. The first call waits."""
        if self._parameters is None:
            specs = wait(call_on_shard_and_fetch(_specs, self._ref)) or []

            def propagate(ref: OpaqueRef) -> list[torch.Tensor]:
                return [torch.empty_strided(*spec[:2], dtype=spec[2], device=spec[3]) for spec in specs]

            shards = Remote(_parameters, propagate)(self._ref)
            self._parameters = [shard.requires_grad_(spec[4]) for shard, spec in zip(shards, specs, strict=True)]
        return list(self._parameters)

    def __call__(self, /, *args: Any, propagator: Callable[..., Any], **kwargs: Any) -> Any:
        """Run the module. `propagator(self, *args, **kwargs)` predicts the result."""
        inputs, parameters, builds = split((args, kwargs), torch.Tensor)[0], self.parameters(), []
        needs, records = tuple(one.requires_grad for one in inputs), torch.is_grad_enabled()

        def propagate(ref: OpaqueRef, tree: Any, *_: Any) -> Any:
            return propagator(self, *tree[0], **tree[1]), OpaqueRef(None)

        def run() -> tuple[list[torch.Tensor], OpaqueRef]:
            result, graph = Remote(_forward, propagate)(self._ref, (args, kwargs), needs, records, parameters)
            outputs, build = split(result, torch.Tensor)
            builds.append(build)
            return outputs, graph

        outputs = _Apply.apply(run, *inputs, *parameters)
        return builds[0](outputs)
