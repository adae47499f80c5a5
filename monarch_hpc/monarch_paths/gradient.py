from monarch_hpc.tensor.api.gradients import GradientGenerator

__all__ = ["GradientGenerator"]
