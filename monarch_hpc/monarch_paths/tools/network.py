from monarch_hpc.runtime.network import AddrType, get_sockaddr

__all__ = ["AddrType", "get_sockaddr"]
