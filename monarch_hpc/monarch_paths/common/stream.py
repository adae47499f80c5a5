from monarch_hpc.tensor.streams import Stream

__all__ = ["Stream"]
