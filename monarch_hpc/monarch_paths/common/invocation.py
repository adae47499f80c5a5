from monarch_hpc.tensor.failures import DeviceException, RemoteException

__all__ = ["DeviceException", "RemoteException"]
