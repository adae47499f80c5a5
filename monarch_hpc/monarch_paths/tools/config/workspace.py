from monarch_hpc.workspace import Workspace

__all__ = ["Workspace"]
