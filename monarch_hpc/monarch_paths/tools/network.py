from monarch_hpc.runtime.base.network import AddrType, get_sockaddr

__all__ = ["AddrType", "get_sockaddr"]
