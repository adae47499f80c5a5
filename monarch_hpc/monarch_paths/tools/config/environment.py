from monarch_hpc.workspace import CondaEnvironment

__all__ = ["CondaEnvironment"]
