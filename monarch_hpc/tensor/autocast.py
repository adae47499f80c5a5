"""`torch.autocast("cuda", torch.bfloat16)` for a controller that has no GPU.

Torch's own kernels cast only tensors that are on a GPU in this process. So a spare dispatch key shows them probes that
claim to be, and repeats their casts on the real arguments. The rules of which op gets which dtype stay torch's.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.utils._pytree import tree_any_only, tree_map_only

from monarch_hpc.tensor.tensor import Tensor

_C: Any = torch._C
_KEY = _C.DispatchKey.AutocastIPU
_SPARE = _C.DispatchKeySet(_KEY)
_construct, _set_enabled = torch.autocast.__init__, torch.set_autocast_enabled


class _Probe(torch.Tensor):
    source: Tensor

    @staticmethod
    def of(real: Tensor, dtype: torch.dtype | None = None) -> _Probe:
        probe = torch.Tensor._make_wrapper_subclass(_Probe, real.shape, dtype=dtype or real.dtype, device=real.device)
        probe.source = real
        return probe

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is torch.ops.aten.to.dtype:
            return _Probe.of(args[0].source, args[1])
        raise _Reached(op, args, kwargs or {})


class _Reached(Exception):
    """Carries the call that torch's kernel made after its casts."""


def _cast(op: Any, *args: Any, **kwargs: Any) -> Any:
    with _C._ExcludeDispatchKeyGuard(_SPARE), _C.DisableTorchFunction():
        if tree_any_only(Tensor, lambda tensor: tensor.is_cuda, (args, kwargs)):
            try:
                with torch.utils._python_dispatch._disable_current_modes(), torch.inference_mode():
                    probed = tree_map_only(Tensor, _Probe.of, (args, kwargs))
                    op(*probed[0], **probed[1])
            except _Reached as reached:
                op, args, kwargs = tree_map_only(_Probe, lambda probe: probe.source.to(probe.dtype), reached.args)
        return op(*args, **kwargs)


@functools.cache
def _kernels() -> list[torch.library.Library]:
    others, aten = (torch.library.Library(namespace, "IMPL") for namespace in ("_", "aten"))
    others.fallback(torch.library.fallthrough_kernel, _KEY.name)
    for full_name in _C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA"):
        namespace, name = full_name.split("::")
        if namespace == "aten":
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            aten.impl(op, functools.partial(_cast, op), _KEY.name)
    return [others, aten]


def _construct_enabled(
    self: Any, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: bool | None = None
) -> None:
    """float16 stays off, with torch's warning: it needs a GradScaler, which also turns itself off."""
    is_ours = device_type == "cuda" and (dtype or torch.get_autocast_dtype("cuda")) is torch.bfloat16
    _construct(self, device_type, dtype, enabled and not is_ours, cache_enabled)
    if is_ours:
        self._enabled = enabled


def _set_enabled_too(*args: Any, **kwargs: Any) -> None:
    _set_enabled(*args, **kwargs)
    if is_on := torch.is_autocast_enabled("cuda"):
        _kernels()
    _C._dispatch_tls_set_dispatch_key_included(_KEY, is_on)
    _C._dispatch_tls_set_dispatch_key_excluded(_KEY, not is_on)


def install() -> None:
    torch.autocast.__init__ = _construct_enabled  # type: ignore[method-assign]
    torch.set_autocast_enabled = _set_enabled_too
