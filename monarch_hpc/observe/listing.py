"""A controller's place in the store, through which commands find the procs on its own machine, and its debugger."""

from __future__ import annotations

import atexit
import contextlib
import os
import shutil
import socket
import sys
import threading

from monarch_hpc.errors import UsageError
from monarch_hpc.launch import direct, status
from monarch_hpc.launch.store import SERVER_VARIABLE, Server
from monarch_hpc.runtime.node import NODE

CONTROLLER = "controller-"  # How the names of these records begin.

_lock = threading.Lock()
_own: list[Server] = []


def record_name(kind: str) -> str:
    return f"{kind}{socket.gethostname()}-{os.getpid()}"


def _list_script() -> Server:
    """List a script that has no server, for as long as it runs."""
    server, pid = direct.register_script(), os.getpid()
    server.logs.rmdir()
    server.logs.symlink_to(os.path.abspath(os.environ.get("MONARCH_LOG_DIR") or f"{NODE._folder}/logs"))
    atexit.register(lambda: shutil.rmtree(server.path, ignore_errors=True) if os.getpid() == pid else None)
    return server


def enlist() -> Server:
    """Record this controller under its server, and return that."""
    with _lock:
        if connect := sys.modules.get("monarch_hpc.launch.connect"):
            server = connect.current_server() or connect._own
        else:
            server = status.server_at(os.environ.get(SERVER_VARIABLE, ""))
        if not (server or _own):
            _own.append(_list_script())
        server = server or _own[0]
        server.last_run().write(record_name(CONTROLLER), {"hostname": socket.gethostname(), "host": NODE.host})
        return server


def enlist_quietly() -> None:
    """A script that asked for no store must run without one."""
    with contextlib.suppress(OSError, UsageError, RuntimeError):
        enlist()
