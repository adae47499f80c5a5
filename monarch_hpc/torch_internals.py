"""The versions of torch that distributed tensors support, and all of torch's private parts that they use."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import importlib
import itertools
import operator
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import torch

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

# What follows may be missing from an older torch, so it comes after the check.
import torch._prims_common  # noqa: E402
import torch._subclasses.fake_tensor  # noqa: E402
import torch.utils._device  # noqa: E402
import torch.utils._python_dispatch  # noqa: E402

_torch: Any = torch
_aten, _trees, _device = _torch.ops.aten, torch.utils._pytree, torch.utils._device

# Nested containers.
tree_any_only, tree_flatten, tree_leaves = _trees.tree_any_only, _trees.tree_flatten, _trees.tree_leaves
tree_map, tree_map_only, tree_unflatten = _trees.tree_map, _trees.tree_map_only, _trees.tree_unflatten
register_pytree_node = _trees.register_pytree_node

# Modes, and the guards that switch them off.
TorchDispatchMode = torch.utils._python_dispatch.TorchDispatchMode
without_dispatch = _C._DisableTorchDispatch
without_functions, without_subclass_functions = _C.DisableTorchFunction, _C.DisableTorchFunctionSubclass
count_function_modes = _C._len_torch_function_stack

# Tensors. `DATA` is the descriptor of `Tensor.data`.
fake_tensor, suggest_memory_format = torch._subclasses.fake_tensor, torch._prims_common.suggest_memory_format
make_wrapper, swap_tensors, DATA = torch.Tensor._make_wrapper_subclass, _C._swap_tensor_impl, _C.TensorBase.data
set_conj, set_neg, neg_view, is_view = _C._set_conj, _C._set_neg, torch._neg_view, torch.Tensor._is_view
can_swap_data, make_subclass = torch._has_compatible_shallow_copy_type, _torch.Tensor._make_subclass
version_of, identity_of = operator.attrgetter("_version"), operator.attrgetter("_cdata")
HOOKS, IS_PARAMETER = ("_backward_hooks", "_post_accumulate_grad_hooks"), "_is_param"  # Attributes of a tensor.

# Ops. `bare` skips the Python wrapper of one.
OP_TYPES: Any = torch._ops.OpOverload, torch._ops.OpOverloadPacket
schema_of, bare = operator.attrgetter("_schema"), operator.attrgetter("_op")
item, add_to_each = _aten._local_scalar_dense.default, torch._foreach_add
pack_padded, pad_packed = torch._pack_padded_sequence, torch._pad_packed_sequence
attention_choice, attention_order = torch._fused_sdp_choice, _C._get_sdp_priority_order
math_attention, flash_attention = _aten._scaled_dot_product_attention_math, _aten._scaled_dot_product_flash_attention
efficient_attention = _aten._scaled_dot_product_efficient_attention
cudnn_attention = _aten._scaled_dot_product_cudnn_attention

# Autograd's graph.
running_node, next_node_number = _C._current_autograd_node, _C._autograd._get_sequence_nr
node_number, node_inputs = operator.methodcaller("_sequence_nr"), operator.attrgetter("_input_metadata")
is_transforming = _C._are_functorch_transforms_active

# CUDA's history of allocations.
record_memory_history, dump_memory_snapshot = torch.cuda.memory._record_memory_history, torch.cuda.memory._dump_snapshot

# Places to patch, as an owner and a name. A backward pass gets to the first after the function modes have been popped.
BACKWARD, GROUP_BY_DEVICE = (torch.autograd, "_engine_run_backward"), (_C, "_group_tensors_by_device_and_dtype")
SET_SIGNS = torch._utils, "set_tensor_metadata"
NEXT_BATCH = torch.utils.data.dataloader._BaseDataLoaderIter, "__next__"
NEXT_INDEX = torch.utils.data.dataloader._MultiProcessingDataLoaderIter, "_next_index"


class ModeStack(NamedTuple):
    """One thread's modes of one kind."""

    size: Callable[[], int]
    at: Callable[[int], Any]
    push: Callable[[Any], Any]
    pop: Callable[[], Any]

    def modes(self) -> list[Any]:
        return list(map(self.at, range(self.size())))


DISPATCH_MODES = ModeStack(
    _C._len_torch_dispatch_stack,
    _C._get_dispatch_stack_at,
    _C._push_on_torch_dispatch_stack,
    functools.partial(_C._pop_torch_dispatch_stack, None),
)
FUNCTION_MODES = ModeStack(
    count_function_modes, _C._get_function_stack_at, _C._push_on_torch_function_stack, _C._pop_torch_function_stack
)


def without_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    """Torch's own takes microseconds to find that there are none, as inside an op."""
    has_any = _C._len_torch_dispatch_stack() or _torch._ops._len_torch_dispatch_stack_pre_dispatch()
    return torch.utils._python_dispatch._disable_current_modes() if has_any else contextlib.nullcontext()


class BareDispatchMode(TorchDispatchMode):
    """Torch leaves its `__torch_dispatch__` as it is, and gives it operators such as `torch.cond` too."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def keep_work_here() -> Callable[[], None]:
    """Keep backward passes on this thread, and `torch.tensor` off the GPU. Return what undoes it."""
    before = _C._is_multithreading_enabled(), _C._only_lift_cpu_tensors()

    def put(is_threaded: bool, lifts_on_cpu: bool) -> None:
        _C._set_multithreading_enabled(is_threaded)
        _C._set_only_lift_cpu_tensors(lifts_on_cpu)

    put(False, True)
    return functools.partial(put, *before)


def default_device_for(function: Any) -> torch.device | None:
    """Return the default device, if one is set and the function makes tensors there."""
    device = _device.CURRENT_DEVICE
    return device if device and function in _device._device_constructors() else None


def default_device() -> torch.device | None:
    modes = reversed(FUNCTION_MODES.modes())
    return next((mode.device for mode in modes if isinstance(mode, _device.DeviceContext)), None)


def is_unused(storage: Any) -> bool:
    """Say whether no tensor is known to be over a storage. The CPU builds of older torch cannot tell."""
    return hasattr(_C, "_storage_Use_Count") and _C._storage_Use_Count(storage._cdata) == 1


def module_hooks() -> list[Any]:
    """Return the tables of the hooks that apply to all modules."""
    return [table for name, table in vars(torch.nn.modules.module).items() if re.match("_global_.*hooks", name)]


def untyped(storage: Any) -> Any:
    """The public way gives a warning."""
    return getattr(storage, "_untyped_storage", storage)


def has_started(loader: Any) -> bool:
    """Say whether a DataLoader has persistent workers that run."""
    return loader._iterator is not None


def module_of(op: Any) -> str:
    """Return the module that has defined an op. An extension's namespace usually has the name of its package."""
    definition = torch._library.custom_ops.OPDEFS.get(op._schema.name)
    return (definition and definition._init_fn.__module__) or op.namespace


def decomposed(op: Any, *args: Any, **kwargs: Any) -> Any:
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def unregister(library: torch.library.Library) -> None:
    library._destroy()


class SpareKey:
    """A dispatch key that torch leaves unused here, with kernels for some ops. It is off until a thread turns it on."""

    def __init__(self, name: str, kernels: dict[Any, Callable[..., Any]], with_keyset: bool = False) -> None:
        self.key = _C._dispatch_key_parse(name)
        self._libraries = others, aten = [torch.library.Library(namespace, "IMPL") for namespace in ("_", "aten")]
        others.fallback(torch.library.fallthrough_kernel, name)
        for op, kernel in kernels.items():
            aten.impl(op, kernel, name, with_keyset=with_keyset)

    def turn(self, is_on: bool) -> None:
        _C._dispatch_tls_set_dispatch_key_included(self.key, is_on)
        _C._dispatch_tls_set_dispatch_key_excluded(self.key, not is_on)

    def skipping(self) -> contextlib.AbstractContextManager[Any]:
        return _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(self.key))


def new_gloo(store: Any, rank: int, size: int, device: Any, to_connect: timedelta, timeout: timedelta) -> Any:
    options = _torch.distributed.ProcessGroupGloo._Options()
    options._devices, options._timeout, options._threads = [device], to_connect, 1
    backend = _torch.distributed.ProcessGroupGloo(store, rank, size, options)
    backend._set_default_timeout(timeout)
    return backend


def all_gather(backend: Any, *args: Any) -> Any:
    return backend._allgather_base(*args)


def reduce_scatter(backend: Any, *args: Any) -> Any:
    return backend._reduce_scatter_base(*args)


def add_backend(group: Any, device: str, kind: Any, backend: Any) -> None:
    group._set_default_backend(kind)
    group._register_backend(torch.device(device), kind, backend)


def world() -> Any:
    """Return torch's tables of this process's groups."""
    return _torch.distributed.distributed_c10d._world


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


def not_compiling() -> contextlib.AbstractContextManager[Any]:
    """In torch 2.6, `never_compile` does not reach what a function calls, so this turns all compiling off."""
    return torch.compiler.set_stance("force_eager") if _VERSION == (2, 6) else contextlib.nullcontext()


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


class OpWatcher:
    """Sees some ops of one thread. A dispatch mode would do, but under one torch leaves out checks and fast paths."""

    def __init__(self, ops: Iterable[Any]) -> None:
        self._thread = threading.local()
        kernels: Any = {op: functools.partial(self._kernel, op) for op in ops}
        self._spare = SpareKey("TESTING_ONLY_GenericMode", kernels, with_keyset=True)

    def _kernel(self, op: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        if hook := getattr(self._thread, "hook", None):  # The threads of a backward pass have none.
            hook(op, args)
        return op.redispatch(keys & _C._dispatch_keyset_full_after(self._spare.key), *args, **kwargs)

    @contextlib.contextmanager
    def calling(self, hook: Callable[[Any, Any], Any]) -> Iterator[None]:
        self._thread.hook = hook
        with _C._IncludeDispatchKeyGuard(self._spare.key):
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


def is_observed() -> bool:
    """Say whether a transform, forward-mode differentiation or another dispatch mode than a mesh's has to see ops."""
    count = _C._len_torch_dispatch_stack()
    if count > 1 or (count and not isinstance(_C._get_dispatch_stack_at(0), BareDispatchMode)):
        return True
    return _torch.autograd.forward_ad._current_level >= 0 or is_transforming()


def bare_apply(function: Any) -> Callable[..., Any]:
    """Return the `apply` of an `autograd.Function`, without what it does for transforms."""
    return super(torch.autograd.Function, function).apply


def optimizer_updates() -> Iterator[tuple[ModuleType, str]]:
    """Yield the module and the name of each function that updates a stock optimizer's lists of tensors op by op."""
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.optim."):
            short = name.rpartition(".")[2]
            yield from (
                (module, one) for one in (f"_single_tensor_{short}", f"_multi_tensor_{short}") if one in vars(module)
            )


def is_dispatching() -> bool:
    return bool(_C._len_torch_dispatch_stack())


def has_seeded_cuda() -> bool:
    """Tell whether `torch.manual_seed` has run in this process, where CUDA has not started."""
    return any(torch.cuda._lazy_seed_tracker.get_calls())


def root_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor that it views, or else itself."""
    return tensor if tensor._base is None else tensor._base


def has_version(tensor: torch.Tensor) -> bool:
    """A tensor that was made in inference mode has none, whatever has been assigned to its `data` since."""
    try:
        version_of(tensor)
    except RuntimeError:
        return False
    return True


def skipping_signs() -> contextlib.AbstractContextManager[Any]:
    """Torch copies a conjugate or negative view before most ops, and so reads its memory."""
    keys = _C.DispatchKeySet(_C.DispatchKey.Conjugate) | _C.DispatchKeySet(_C.DispatchKey.Negative)
    return _C._ExcludeDispatchKeyGuard(keys)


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
