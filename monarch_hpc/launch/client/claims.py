"""Which scripts wait for a server or use it, so that no other script takes it for abandoned.

Each keeps a claim in the server's folder. On the same machine, a claim holds while its process lives. From another
machine it holds while it is fresh, which it stays during the wait in the queue; after that, the daemons know who is
attached.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from monarch_hpc.extension.allocation import host_facts
from monarch_hpc.extension.futures import wait
from monarch_hpc.launch import processes
from monarch_hpc.launch.client import connect, remote_exec
from monarch_hpc.launch.client.attachments import attachments
from monarch_hpc.launch.store import DamagedRecord, Server, status

_RECORD = "claim-"
_RENEWAL_SECONDS = 30
_FRESH_SECONDS = 300  # Enough for NFS's caches, and for clocks that differ a little.


@dataclass
class Claim:
    machine: str
    process: processes.ProcessId
    renewed: float


def _machine() -> str:
    """Name the place in which a pid means one process. A container may have its host's name."""
    return f"{socket.gethostname()}-{os.stat('/proc/self/ns/pid').st_ino}"


def _own_name() -> str:
    return f"{_RECORD}{_machine()}-{os.getpid()}"


def _renew(server: Server) -> None:
    process = processes.ProcessId.of(os.getpid())
    with contextlib.suppress(OSError):  # A full store must not keep a script from its job.
        server.write(_own_name(), asdict(Claim(_machine(), process, time.time())))


def drop(server: Server) -> None:
    server.remove(_own_name())


@contextlib.contextmanager
def waiting(server: Server) -> Iterator[None]:
    """Claim the server until `drop`, this process's end or a failure of the block, and keep the claim fresh in it."""
    done = threading.Event()

    def keep_fresh() -> None:
        while not done.wait(_RENEWAL_SECONDS):
            _renew(server)

    _renew(server)
    atexit.register(drop, server)
    renewer = threading.Thread(target=keep_fresh, daemon=True)
    renewer.start()
    try:
        with contextlib.ExitStack() as stack:
            stack.callback(renewer.join)
            stack.callback(done.set)
            yield
    except BaseException:
        drop(server)
        raise


def _claims(server: Server) -> Iterator[Claim]:
    for name in server.names():
        with contextlib.suppress(DamagedRecord):
            if name.startswith(_RECORD) and (claim := server.load(name, Claim)):
                yield claim


def _has_other_controllers(current: status.Status) -> bool:
    if current.state == "PENDING":
        return False
    try:
        facts = [wait(host_facts(mesh)) for mesh in remote_exec.meshes_of(current)]
    except status.ServerEnded:
        return False
    finally:
        connect.release(current.server)
    return any(host.controllers > 1 for mesh in facts for host in mesh)


def _is_live(claim: Claim) -> bool:
    return claim.process.alive() if claim.machine == _machine() else time.time() - claim.renewed < _FRESH_SECONDS


def held(current: status.Status) -> bool:
    """Say whether a live script has claimed the server."""
    claims = list(_claims(current.server))
    distant = any(claim.machine != _machine() for claim in claims)
    return any(map(_is_live, claims)) or (distant and _has_other_controllers(current))


def in_use(current: status.Status) -> bool:
    """Say whether a batch script, a script that has claimed the server, or any other controller depends on it."""
    if current.record.batch or attachments.has(current.server) or any(map(_is_live, _claims(current.server))):
        return True
    return _has_other_controllers(current) or any(map(_is_live, _claims(current.server)))  # Asking takes a while.
