from monarch_hpc.tensor.activation import get_active_mesh, no_mesh
from monarch_hpc.tensor.mesh import DeviceMesh, RemoteProcessGroup

__all__ = ["DeviceMesh", "RemoteProcessGroup", "get_active_mesh", "no_mesh"]
