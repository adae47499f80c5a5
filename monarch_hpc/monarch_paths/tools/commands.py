from monarch_hpc.launch.commands import bounce, create, get_or_create, info, kill, server_ready, stop

__all__ = ["bounce", "create", "get_or_create", "info", "kill", "server_ready", "stop"]
