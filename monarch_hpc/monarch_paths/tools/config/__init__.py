from monarch_hpc.launch.commands import Config

__all__ = ["Config"]
