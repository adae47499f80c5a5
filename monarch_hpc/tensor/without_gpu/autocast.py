"""`torch.autocast("cuda")` for a script that has no GPU.

Torch's own kernels cast only tensors that are on a GPU in this process. So a spare dispatch key shows them probes that
claim to be, and repeats their casts on the real arguments. The rules of which op gets which dtype stay torch's.

Torch also switches each such context off as it is made, and keeps no trace of what was asked for. A running engine
notes that, and switches the context on while a mesh is active.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import sys
import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch

from monarch_hpc import torch_internals
from monarch_hpc.tensor.base.active import active
from monarch_hpc.tensor.base.patches import Changes, wrapping
from monarch_hpc.tensor.commands import op_named
from monarch_hpc.tensor.values.tensor import Tensor
from monarch_hpc.torch_internals import SpareKey, is_view, make_wrapper, tree_any_only, tree_map_only

_RNNS = [f"aten.{kind}.{form}" for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("input", "data")]
_set_enabled = torch.set_autocast_enabled
# The `enabled` that each context and `GradScaler` was made with. With no GPU, torch keeps no trace of it.
made_enabled: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


class _AutocastState(threading.local):
    def __init__(self) -> None:
        self.activations = 0  # Unlike `active.mesh`, this holds through `no_mesh` and propagators.
        self.entered: list[Any] = []
        self.weights: dict[Any, tuple[Tensor, Tensor]] = {}  # Torch's cache of casts. A weight is kept for its id.


_state = _AutocastState()


class _CastProbe(torch.Tensor):
    source: Tensor

    @staticmethod
    def of(real: Tensor, dtype: torch.dtype | None = None) -> _CastProbe:
        probe = make_wrapper(_CastProbe, real.shape, dtype=dtype or real.dtype, device=real.device)
        probe.source = real
        return probe

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is torch.ops.aten.to.dtype:
            return _CastProbe.of(args[0].source, args[1])
        raise _Reached(op, args, kwargs or {})


class _Reached(Exception):
    """Carries the call that torch's kernel made after its casts."""


def _to(tensor: Any, dtype: torch.dtype) -> Any:
    is_weight = tensor.dtype is torch.float32 and tensor.requires_grad and tensor.is_leaf and not is_view(tensor)
    if not (is_weight and torch.is_autocast_cache_enabled() and _state.entered):
        return tensor.to(dtype)
    key = (id(tensor), dtype, torch.is_grad_enabled())
    if key not in _state.weights:
        _state.weights[key] = (tensor, tensor.to(dtype))
    return _state.weights[key][1]


def _cast_as_torch(op: Any, args: Any, kwargs: Any) -> Any:
    try:
        with torch_internals.without_dispatch_modes(), torch.inference_mode():
            probed = tree_map_only(Tensor, _CastProbe.of, (args, kwargs))
            op(*probed[0], **probed[1])
    except _Reached as reached:
        return tree_map_only(_CastProbe, lambda probe: _to(probe.source, probe.dtype), reached.args)
    return op, args, kwargs


def _cast_as_cudnn(op: Any, args: Any, kwargs: Any) -> Any:
    """On a GPU, torch casts the inputs of a whole recurrent network, and not those of each product."""
    dtype = torch.get_autocast_dtype("cuda")
    return tree_map_only(Tensor, lambda one: one.to(dtype) if one.dtype is torch.float32 else one, (op, args, kwargs))


def _kernel(cast: Any, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _key().skipping(), torch_internals.without_functions():
        if tree_any_only(Tensor, lambda tensor: tensor.is_cuda, (args, kwargs)):
            if torch.is_autocast_enabled("cuda"):
                op, args, kwargs = cast(op, args, kwargs)
            elif _wanted() is None:
                raise RuntimeError(
                    f'{op} is inside a torch.autocast("cuda") that was made before the tensor engine started. This '
                    "script has no GPU, so torch switched it off, and whether it should cast is lost. Start the engine "
                    "before you make the context, or before you import the code that it decorates."
                )
        return op(*args, **kwargs)


@functools.cache
def _key() -> SpareKey:
    casts = dict.fromkeys(torch_internals.aten_ops_with_kernel("AutocastCUDA"), _cast_as_torch)
    casts |= dict.fromkeys(map(op_named, _RNNS), _cast_as_cudnn)
    return SpareKey("AutocastIPU", {op: functools.partial(_kernel, cast, op) for op, cast in casts.items()})


def _wanted() -> bool | None:
    """Say whether the innermost CUDA context was made to cast, or None if it was made before the engine started."""
    for context in reversed(_state.entered):
        if context.device == "cuda":
            return made_enabled.get(context)
    torch.autocast_increment_nesting()
    unseen = torch.autocast_decrement_nesting() - len(_state.entered)
    return None if unseen > torch.is_autocast_enabled("cpu") else False


def _route() -> None:
    """Send this thread's ops through `_kernel`, or past it."""
    is_on = _state.activations > 0 and (torch.is_autocast_enabled("cuda") or _wanted() is None)
    if is_on or _key.cache_info().currsize:
        _key().turn(is_on)


def _switch_on() -> None:
    if _state.activations and _wanted():
        _set_enabled("cuda", True)
    _route()


def _under_a_mesh() -> Callable[[], None]:
    was_on, count = torch.is_autocast_enabled("cuda"), _state.activations
    _state.activations += 1
    _switch_on()

    def leave() -> None:
        _state.activations = count
        if _wanted():
            _set_enabled("cuda", was_on)
        _route()

    return leave


def _noting(construct: Any) -> Any:
    @functools.wraps(construct)  # TorchScript compiles the source that this leads it to.
    def __init__(
        self: Any, device_type: str, dtype: Any = None, enabled: bool = True, *args: Any, **named: Any
    ) -> None:
        is_ours = device_type == "cuda" and active.mesh is not None
        construct(self, device_type, dtype, False if is_ours else enabled, *args, **named)
        made_enabled[self] = enabled

    return __init__


def _decorates_as_disabled(function: Any) -> bool:
    """Libraries keep functions in float32 with decorators that are made at import. Their source says so."""
    with contextlib.suppress(OSError, TypeError):
        decorators = [line for line in inspect.getsourcelines(function)[0] if re.match(r"\s*@.*autocast", line)]
        return bool(decorators) and all(re.search(r"enabled\s*=\s*False", line) for line in decorators)
    return False


def _entering(enter: Any) -> Any:
    @functools.wraps(enter)
    def __enter__(self: Any) -> Any:
        if self not in made_enabled and _decorates_as_disabled(sys._getframe(1).f_locals.get("func")):
            made_enabled[self] = False
        result = enter(self)
        _state.entered.append(self)
        _switch_on()
        return result

    return __enter__


def _exiting(exit: Any) -> Any:
    @functools.wraps(exit)
    def __exit__(self: Any, *error: Any) -> Any:
        if _state.entered[-1:] == [self]:
            _state.entered.pop()
        if not _state.entered:
            _state.weights.clear()
        result = exit(self, *error)
        _route()
        return result

    return __exit__


def _followed_by(step: Any, original: Any) -> Any:
    @functools.wraps(original)
    def both(*args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        step()

    return both


CHANGES = Changes(
    per_thread=_under_a_mesh,
    while_active=[
        wrapping(torch, "set_autocast_enabled", _followed_by, _route),
        wrapping(torch, "clear_autocast_cache", _followed_by, lambda: _state.weights.clear()),
    ],
    while_running=[
        wrapping(torch.autocast, "__init__", _noting),
        wrapping(torch.autocast, "__enter__", _entering),
        wrapping(torch.autocast, "__exit__", _exiting),
    ],
)
