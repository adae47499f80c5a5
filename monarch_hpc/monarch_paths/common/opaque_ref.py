from monarch_hpc.tensor.opaque import OpaqueRef

__all__ = ["OpaqueRef"]
