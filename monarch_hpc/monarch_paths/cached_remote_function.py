from monarch_hpc.tensor.api.gradients import remote_autograd_function

__all__ = ["remote_autograd_function"]
