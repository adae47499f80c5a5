from monarch_hpc.tensor.recording import coalescing, compile

__all__ = ["coalescing", "compile"]
