from monarch_hpc.tensor.api.streams import Stream

__all__ = ["Stream"]
