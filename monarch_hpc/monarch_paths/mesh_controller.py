from monarch_hpc.tensor.failures import RemoteException
from monarch_hpc.tensor.starting import spawn_tensor_engine

__all__ = ["RemoteException", "spawn_tensor_engine"]
