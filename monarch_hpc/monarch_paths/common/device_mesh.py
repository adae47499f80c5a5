from monarch_hpc.tensor.api.mesh import DeviceMesh, RemoteProcessGroup
from monarch_hpc.tensor.dispatch.activation import get_active_mesh, no_mesh

__all__ = ["DeviceMesh", "RemoteProcessGroup", "get_active_mesh", "no_mesh"]
