from monarch_hpc.tensor.api.opaque import OpaqueModule

__all__ = ["OpaqueModule"]
