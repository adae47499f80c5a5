from monarch_hpc.tensor.api.opaque import OpaqueRef

__all__ = ["OpaqueRef"]
