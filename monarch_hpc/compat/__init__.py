"""Monarch's other import paths, as a table and an import finder. Our own code imports from the real modules."""

import importlib
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# A path below the package -> what it holds, as "module:name,name".
PATHS: dict[str, list[str]] = {
    "_testing": ["monarch_hpc.tensor.starting:mock_mesh"],
    "actor_mesh": ["monarch_hpc.actor:*"],
    "cached_remote_function": ["monarch_hpc.tensor.api.gradients:remote_autograd_function"],
    "common": [],
    "common._coalescing": ["monarch_hpc:coalescing,compile"],
    "common.device_mesh": ["monarch_hpc:DeviceMesh,RemoteProcessGroup,get_active_mesh,no_mesh"],
    "common.invocation": ["monarch_hpc:DeviceException,RemoteException"],
    "common.messages": ["monarch_hpc.simulator.messages:CallFunction,Reduce,SendTensor,TensorFactory,TensorRef"],
    "common.opaque_ref": ["monarch_hpc:OpaqueRef"],
    "common.remote": ["monarch_hpc:call_on_shard_and_fetch,remote"],
    "common.stream": ["monarch_hpc:Stream"],
    "common.tensor": ["monarch_hpc:Tensor"],
    "fetch": ["monarch_hpc:call_on_shard_and_fetch,fetch_shard,inspect"],
    "gradient": ["monarch_hpc.tensor.api.gradients:GradientGenerator"],
    "gradient_generator": ["monarch_hpc.tensor.api.gradients:grad_function,grad_generator,gradient_execution_order"],
    "mesh_controller": ["monarch_hpc:RemoteException,spawn_tensor_engine"],
    "opaque_module": ["monarch_hpc.tensor.api.opaque:OpaqueModule"],
    "opaque_object": ["monarch_hpc.tensor.api.opaque:OpaqueObject,opaque_method"],
    "proc_mesh": ["monarch_hpc.actor:*"],
    "python_local_mesh": ["monarch_hpc.tensor.starting:python_local_mesh"],
    "tensor_engine": ["monarch_hpc.rdma:RDMABuffer,is_available"],
    "tools": [],
    "tools.cli": ["monarch_hpc.cli:get_parser,main"],
    "tools.commands": [
        "monarch_hpc.debugger.client:debug",
        "monarch_hpc.launch.commands:bounce,create,get_or_create,info,kill,server_ready,stop",
    ],
    "tools.components": [],
    "tools.components.hyperactor": ["monarch_hpc.components:host_mesh"],
    "tools.config": ["monarch_hpc.launch.commands:Config", "monarch_hpc.workspace:Workspace"],
    "tools.config.environment": ["monarch_hpc.workspace:CondaEnvironment"],
    "tools.config.workspace": ["monarch_hpc.workspace:Workspace"],
    "tools.mesh_spec": [
        "monarch_hpc.launch.store.specs:MeshSpec,ServerSpec,mesh_spec_from_metadata,mesh_spec_from_str,tag_as_metadata"
    ],
    "tools.network": ["monarch_hpc.runtime.base.network:AddrType,get_sockaddr"],
}


class CompatImporter:
    """The finder and loader, for `sys.meta_path`, of the paths in the table below one package."""

    def __init__(self, package: str) -> None:
        self._paths = {f"{package}.{path}": path for path in PATHS}

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in self._paths:
            return None
        is_package = any(other.startswith(f"{name}.") for other in self._paths)
        return ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Leave it to Python to make an empty module."""

    def exec_module(self, module: ModuleType) -> None:
        path = self._paths[module.__name__]
        values: dict[str, Any] = {}
        for source, names in (target.split(":") for target in PATHS[path]):
            found = importlib.import_module(source)
            values |= {name: getattr(found, name) for name in (found.__all__ if names == "*" else names.split(","))}
        vars(module).update(values, __all__=list(values))
        if path == "python_local_mesh":  # The module hides the package's function of this name, so it is callable too.
            module.__class__ = type("Module", (ModuleType,), {"__call__": staticmethod(values[path])})
