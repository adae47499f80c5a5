from monarch_hpc.tensor.gradients import GradientGenerator

__all__ = ["GradientGenerator"]
