"""The versions of torch that the engine supports, and those of its private parts that differ among them."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import importlib
import itertools
import re
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any, NamedTuple

import torch

from monarch_hpc.tensor.patches import while_active

_VERSION = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
_OLDEST, _NEWEST = (2, 6), (2, 14)
_C: Any = torch._C


def _check_version() -> None:
    supported = "torch {}.{} to {}.{}".format(*_OLDEST, *_NEWEST)
    problem = f"Distributed tensors and the simulator support {supported}, but this is torch {torch.__version__}."
    if _VERSION < _OLDEST:
        raise ImportError(f"{problem} Upgrade torch. Actors work with any version.")
    if _VERSION > _NEWEST:
        warnings.warn(f"{problem} If they fail, install a supported version.", stacklevel=1)


_check_version()


def load_dynamo() -> None:
    """Fake tensors and optimizers would import it under a mesh, where in older torch a probe of its own fails."""
    importlib.import_module("torch._dynamo")


def never_compile(code: CodeType) -> None:
    """Keep torch.compile out of a function, and after torch 2.6, out of all that it calls."""
    frames = _C._dynamo.eval_frame
    if _VERSION > (2, 6):
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2))
    else:
        frames.skip_code(code)


if _VERSION == (2, 6):
    while_active.add(lambda: torch.compiler.set_stance("force_eager"))


def hashable(structure: Any) -> Any:
    """Return a key for the structure of a pytree."""
    return structure if _VERSION >= (2, 8) else repr(structure)


def profiling_all_threads() -> Any:
    """Return the profiler's `experimental_config` for that, where torch has one."""
    return _C._profiler._ExperimentalConfig(profile_all_threads=True) if _VERSION > (2, 6) else None


def idle_backend(rank: int, size: int) -> Any:
    """Return a backend whose collectives do nothing."""
    kind = _C._distributed_c10d.FakeProcessGroup
    return getattr(kind, "_create_internal", kind)(rank, size)


class Flag(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], Any]
    default: Any


_PRECISIONS = [(backend, op) for backend in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn")]


def _set_precisions(values: list[str]) -> None:
    """Torch raises where its older switches disagree with these."""
    torch.set_float32_matmul_precision(
        "medium" if values[3] == "bf16" else "high" if values[0] == "tf32" else "highest"
    )
    _C._set_cudnn_allow_tf32(values[1] == "tf32")
    for place, value in zip(_PRECISIONS, values, strict=True):
        _C._set_fp32_precision_setter(*place, value)


def _flags() -> dict[str, Flag]:
    def set_deterministic(is_on: bool) -> None:
        _C._set_deterministic_algorithms(is_on, warn_only=_C._get_deterministic_algorithms_warn_only())

    def set_warn_only(is_on: bool) -> None:
        _C._set_deterministic_algorithms(_C._get_deterministic_algorithms(), warn_only=is_on)

    def plain(name: str, default: Any, setter: str = "") -> None:
        if get := getattr(_C, f"_get_{name}", None):
            put = getattr(_C, f"_set_{setter or name}")
            if type(get()) is tuple:  # Newer torch has two switches there.
                found[name] = Flag(get, lambda values: put(*values), (default, default))
            else:
                found[name] = Flag(get, put, default)

    def set_order(order: list[int]) -> None:
        """Torch's order of attention kernels depends on the GPU, so a worker returns to its own."""
        own_order[:] = own_order or _C._get_sdp_priority_order()
        _C._set_sdp_priority_order(own_order if order == first_order else order)
        if order == first_order:
            own_order.clear()

    first_order: list[int] = _C._get_sdp_priority_order()
    own_order: list[int] = []
    found = {
        "default_dtype": Flag(torch.get_default_dtype, torch.set_default_dtype, torch.float32),
        "deterministic": Flag(_C._get_deterministic_algorithms, set_deterministic, False),
        "warn_only": Flag(_C._get_deterministic_algorithms_warn_only, set_warn_only, False),
    }
    if precision := getattr(_C, "_get_fp32_precision_getter", None):
        default = ["none", "tf32", "tf32", "none", "none", "none"]
        found["precisions"] = Flag(lambda: list(itertools.starmap(precision, _PRECISIONS)), _set_precisions, default)
    else:
        plain("float32_matmul_precision", "highest")
        plain("cudnn_allow_tf32", True)
    for name in ("cudnn_enabled", "mkldnn_enabled", "nnpack_enabled", "deterministic_fill_uninitialized_memory"):
        plain(name, True)
    for name in ("cudnn_benchmark", "cudnn_deterministic", "mkldnn_deterministic", "cublas_allow_fp16_accumulation"):
        plain(name, False)
    for dtype in ("fp16", "bf16"):
        plain(f"cublas_allow_{dtype}_reduced_precision_reduction", True)
    for kernel in ("flash", "mem_efficient", "cudnn", "math"):
        plain(f"{kernel}_sdp_enabled", True, f"sdp_use_{kernel}")
    plain("math_sdp_allow_fp16_bf16_reduction", False)
    found["sdp_priority_order"] = Flag(_C._get_sdp_priority_order, set_order, first_order)
    return found


FLAGS = _flags()


@contextlib.contextmanager
def replacing_method(kind: type, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Patch a class that torch defines in C, where `setattr` refuses."""
    (methods,) = gc.get_referents(vars(kind))

    def put(value: Any) -> None:
        methods[name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))

    before = methods[name]
    put(method)
    try:
        yield
    finally:
        put(before)


def call_before_draws(hook: Callable[[], None]) -> torch.library.Library:
    """Call a hook before each kernel that draws from the CPU's default generator, for as long as the result lives."""
    key = _C.DispatchKey.BackendSelect  # Every op passes it, on all threads, and only factories have a kernel there.
    rest, library = _C._dispatch_keyset_full_after(key), torch.library.Library("aten", "IMPL")

    def kernel(op: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("generator") is None and keys.has(_C.DispatchKey.CPU):
            hook()
        return op.redispatch(keys & rest, *args, **kwargs)

    for op in aten_ops_with_kernel("CPU"):
        if torch.Tag.nondeterministic_seeded in op.tags and "generator" in str(op._schema):
            library.impl(op, functools.partial(kernel, op), key.name, with_keyset=True)
    return library


class Watch:
    """Sees some ops of one thread. A dispatch mode would do, but under one torch leaves out checks and fast paths."""

    _NAME = "TESTING_ONLY_GenericMode"  # A dispatch key that torch leaves unused.
    _KEY = _C._dispatch_key_parse(_NAME)

    def __init__(self, ops: Iterable[Any]) -> None:
        self._thread = threading.local()
        self._libraries = others, aten = [torch.library.Library(namespace, "IMPL") for namespace in ("_", "aten")]
        others.fallback(torch.library.fallthrough_kernel, self._NAME)
        for op in ops:
            aten.impl(op, functools.partial(self._kernel, op), self._NAME, with_keyset=True)

    def _kernel(self, op: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        if hook := getattr(self._thread, "hook", None):  # The threads of a backward pass have none.
            hook(op, args)
        return op.redispatch(keys & _C._dispatch_keyset_full_after(self._KEY), *args, **kwargs)

    @contextlib.contextmanager
    def calling(self, hook: Callable[[Any, Any], Any]) -> Iterator[None]:
        self._thread.hook = hook
        with _C._IncludeDispatchKeyGuard(self._KEY):
            yield


def aten_ops_with_kernel(key: str) -> Iterator[Any]:
    for full_name in _C._dispatch_get_registrations_for_dispatch_key(key):
        namespace, name = full_name.split("::")
        if namespace == "aten":
            packet, _, overload = name.partition(".")
            yield getattr(getattr(torch.ops.aten, packet), overload or "default")


def is_default(generator: Any) -> bool:
    """An op gets another Python object for the same generator."""
    return generator._cdata == _C.default_generator._cdata


def skips_subclasses() -> bool:
    return _C._dispatch_tls_is_dispatch_key_excluded(_C.DispatchKey.Python)


def is_dispatching() -> bool:
    return bool(_C._len_torch_dispatch_stack())


def has_seeded_cuda() -> bool:
    """Tell whether `torch.manual_seed` has run in this process, where CUDA has not started."""
    return any(torch.cuda._lazy_seed_tracker.get_calls())


def skipping_autograd() -> contextlib.AbstractContextManager[Any]:
    """Torch splits a composite op at autograd's step, so without that step it stays whole."""
    return _C._AutoDispatchBelowAutograd()


def composite_kernel(op: Any) -> Callable[..., Any] | None:
    """Return an op's kernel if that only calls other ops, on which autocast may act."""
    if op.namespace != "aten" or not _C._dispatch_has_kernel(name := op.name()):
        return None
    keys = ["CompositeImplicitAutograd"]
    if name in ("aten::linalg_pinv.atol_rtol_tensor", "aten::_trilinear"):
        keys = ["CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"]
    key = next((key for key in ("CPU", *keys) if _C._dispatch_has_kernel_for_dispatch_key(name, key)), "CPU")
    return None if key == "CPU" else functools.partial(op._op_dk, getattr(_C.DispatchKey, key))


@functools.cache
def is_handled_above(op: Any, device: str | None) -> bool:
    """Tell whether autocast, or the tracking of views and writes, has a kernel for an op."""
    name = "aten::bilinear" if op.name() == "aten::_trilinear" else op.name()
    keys = "ADInplaceOrView", "AutocastCUDA" if device == "cuda" else "AutocastCPU"
    return any(_C._dispatch_has_kernel_for_dispatch_key(name, key) for key in keys)
