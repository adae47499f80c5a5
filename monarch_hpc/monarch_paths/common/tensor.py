from monarch_hpc.tensor.tensor import Tensor

__all__ = ["Tensor"]
