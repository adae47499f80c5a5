from monarch_hpc.tensor.values.tensor import Tensor

__all__ = ["Tensor"]
