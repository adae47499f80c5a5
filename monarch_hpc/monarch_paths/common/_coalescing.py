from monarch_hpc.tensor.compile.compiling import compile
from monarch_hpc.tensor.compile.recording import coalescing

__all__ = ["coalescing", "compile"]
