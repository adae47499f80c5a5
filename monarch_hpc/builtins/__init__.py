"""Ready-made remote functions."""

from monarch_hpc.builtins import log, random
from monarch_hpc.builtins.log import log_remote, set_logging_level_remote

__all__ = ["log", "log_remote", "random", "set_logging_level_remote"]
