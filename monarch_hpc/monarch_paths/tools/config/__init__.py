from monarch_hpc.launch.commands import Config
from monarch_hpc.workspace import Workspace

__all__ = ["Config", "Workspace"]
