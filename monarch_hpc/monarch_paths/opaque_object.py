from monarch_hpc.tensor.opaque import OpaqueObject, opaque_method

__all__ = ["OpaqueObject", "opaque_method"]
