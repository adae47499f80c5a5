from monarch_hpc.tensor.api.opaque import OpaqueObject, opaque_method

__all__ = ["OpaqueObject", "opaque_method"]
