from monarch_hpc.simulator.messages import CallFunction, Reduce, SendTensor, TensorFactory, TensorRef

__all__ = ["CallFunction", "Reduce", "SendTensor", "TensorFactory", "TensorRef"]
