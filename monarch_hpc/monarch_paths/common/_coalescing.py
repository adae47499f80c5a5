from monarch_hpc.tensor.compiling import compile
from monarch_hpc.tensor.recording import coalescing

__all__ = ["coalescing", "compile"]
