from monarch_hpc.rdma import RDMABuffer, is_available

__all__ = ["RDMABuffer", "is_available"]
