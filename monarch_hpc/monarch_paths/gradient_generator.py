from monarch_hpc.tensor.api.gradients import grad_function, grad_generator, gradient_execution_order

__all__ = ["grad_function", "grad_generator", "gradient_execution_order"]
