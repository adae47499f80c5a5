from monarch_hpc.tensor.dispatch import Tensor

__all__ = ["Tensor"]
