"""One Python script drives a whole SLURM allocation. The actor API is in `monarch_hpc.actor`."""

import importlib
import sys
from typing import Any

from monarch_hpc.compat.importers import PathImporter

__version__ = "0.1.0"

sys.meta_path.append(PathImporter())

# Name -> "module:attribute". Each loads on first use, so that an actor program never imports torch.
_LAZY = {
    "ActorFuture": "actor:Future",
    "Future": "actor:Future",
    "Extent": "shape:Extent",
    "NDSlice": "shape:Slice",
    "Shape": "shape:Shape",
    "clear_runtime_config": "config:clear_runtime_config",
    "configure": "config:configure",
    "configured": "config:configured",
    "get_global_config": "config:get_global_config",
    "get_runtime_config": "config:get_runtime_config",
    "DeviceException": "tensor.failures:DeviceException",
    "DeviceMesh": "tensor.api.mesh:DeviceMesh",
    "OpaqueRef": "tensor.api.opaque:OpaqueRef",
    "RemoteException": "tensor.failures:RemoteException",
    "RemoteProcessGroup": "tensor.api.mesh:RemoteProcessGroup",
    "Simulator": "simulator:Simulator",
    "Stream": "tensor.api.streams:Stream",
    "Tensor": "tensor.values.tensor:Tensor",
    "builtins": "builtins:",
    "call_on_shard_and_fetch": "tensor.api.remote:call_on_shard_and_fetch",
    "coalescing": "tensor.compile.recording:coalescing",
    "compile": "tensor.compile.compiling:compile",
    "fetch_shard": "tensor.api.remote:fetch_shard",
    "function_resolvers": "tensor.api.remote:function_resolvers",
    "get_active_mesh": "tensor.dispatch.activation:get_active_mesh",
    "get_active_stream": "tensor.api.streams:get_active_stream",
    "grad_function": "tensor.api.gradients:grad_function",
    "grad_generator": "tensor.api.gradients:grad_generator",
    "inspect": "tensor.api.remote:inspect",
    "local_mesh": "tensor.starting:local_mesh",
    "no_mesh": "tensor.dispatch.activation:no_mesh",
    "python_local_mesh": "tensor.starting:python_local_mesh",
    "reduce": "tensor.values.movement:reduce",
    "reduce_": "tensor.values.movement:reduce_",
    "remote": "tensor.api.remote:remote",
    "set_meta": "simulator:set_meta",
    "show": "tensor.api.remote:show",
    "slice_mesh": "tensor.values.movement:slice_mesh",
    "spawn_tensor_engine": "tensor.starting:spawn_tensor_engine",
    "timer": "timer:",
    "to_mesh": "tensor.values.movement:to_mesh",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, attribute = _LAZY[name].split(":")
    found = importlib.import_module(f"{__name__}.{module}")
    globals()[name] = value = getattr(found, attribute) if attribute else found
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
