from monarch_hpc.tensor.opaque import OpaqueModule

__all__ = ["OpaqueModule"]
