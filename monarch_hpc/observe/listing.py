"""A controller's place in the store, through which commands find the procs on its own machine, and its debugger."""

from __future__ import annotations

import atexit
import contextlib
import os
import shutil
import socket
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial

from monarch_hpc.errors import UsageError
from monarch_hpc.launch import processes
from monarch_hpc.launch.client.attachments import attachments
from monarch_hpc.launch.servers import direct
from monarch_hpc.launch.store import Server

_RECORD = "controller-"


@dataclass
class DebugAddress:
    hostname: str
    ip: str
    port: int
    token: str


@dataclass
class ControllerRecord:
    hostname: str
    process: processes.ProcessId
    host: str  # Its daemon.
    debugger: DebugAddress | None = None

    @property
    def is_here(self) -> bool:
        return self.hostname == socket.gethostname()


def controllers(server: Server) -> list[ControllerRecord]:
    """Return a server's controllers, without those that are known to have been killed."""
    run = server.last_run()
    found = [run.load(name, ControllerRecord) for name in sorted(run.names()) if name.startswith(_RECORD)]
    return [one for one in found if one and (not one.is_here or one.process.alive())]


def _at_exit(action: Callable[[], object]) -> None:
    owner = os.getpid()

    @atexit.register
    def run() -> None:
        if os.getpid() == owner:
            with contextlib.suppress(OSError):
                action()


def _list_script(log_dir: str) -> Server:
    """List a script that has no server, for as long as it runs."""
    server = direct.register_script()
    _at_exit(partial(shutil.rmtree, server.path))
    server.logs.rmdir()
    server.logs.symlink_to(os.path.abspath(os.environ.get("MONARCH_LOG_DIR") or log_dir))
    return server


def register(debugger: DebugAddress | None = None, only_once: bool = False) -> Server:
    """Record this controller under its server, and return that."""
    from monarch_hpc.extension import process  # The commands that read the records load no actor code.

    with attachments.listing_lock:
        listed = attachments.listed
        if only_once and listed:
            return listed[-1]
        server = attachments.current() or attachments.own or (listed[-1] if listed else None)
        server = server or _list_script(f"{process.folder()}/logs")
        hostname, pid, run = socket.gethostname(), os.getpid(), server.last_run()
        record = ControllerRecord(hostname, processes.ProcessId.of(pid), process.host(), debugger)
        run.write(name := f"{_RECORD}{hostname}-{pid}", asdict(record))
        if server not in listed:
            listed.append(server)
            _at_exit(partial(run.remove, name))
        return server


def register_quietly() -> None:
    """A script that has asked for no store must run without one."""
    with contextlib.suppress(OSError, UsageError, RuntimeError):
        register(only_once=True)
