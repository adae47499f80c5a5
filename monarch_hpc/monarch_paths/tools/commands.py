from monarch_hpc.debugger.client import debug
from monarch_hpc.launch.commands import bounce, create, get_or_create, info, kill, server_ready, stop

__all__ = ["bounce", "create", "debug", "get_or_create", "info", "kill", "server_ready", "stop"]
