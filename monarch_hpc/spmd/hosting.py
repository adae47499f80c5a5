"""How a mesh's first proc starts a rendezvous server, and a voucher for it on each other host."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import socket
import subprocess
import sys
import threading
import time
from collections import defaultdict
from typing import Any, NamedTuple

from monarch_hpc.actor import ProcMesh
from monarch_hpc.extension import network, process, system
from monarch_hpc.extension.meshes import group_of, run_on
from monarch_hpc.extension.network import AddrType
from monarch_hpc.shape import shape_of
from monarch_hpc.spmd import nccl

_RELEASE_SECONDS = 3  # For the server of procs that have just ended to give up its port.


class RendezvousInfo(NamedTuple):
    """What all ranks need to know."""

    addr: str
    port: int
    id: str
    nccl_can_choose: bool


def served_ip() -> str | None:
    """Return the address of this host by which the controller reaches it, if that is over the network."""
    if not (place := process.served_at()):
        return None
    known = network.resolve(place)
    if any(not network.is_routable(ip) for ip in known) and socket.gethostname().lower() not in place:
        return "127.0.0.1"
    return next((ip for ip in known if network.is_routable(ip) and ip in network.own_ips()), network.reachable_ip())


def _public_ip() -> str | None:
    return ip if (ip := served_ip()) and network.is_routable(ip) else None


def is_loopback(addr: str) -> bool:
    return bool(ips := network.resolve(addr)) and not any(map(network.is_routable, ips))


def own_address(use_ipaddr: AddrType | None = None) -> str:
    """Return what the other ranks should call this host."""
    name, own = socket.gethostname(), _public_ip()
    if not own:
        return "::1" if use_ipaddr is AddrType.IPv6 else "127.0.0.1"
    if use_ipaddr is None and network.resolve(name)[:1] == [own]:
        return name
    kind = use_ipaddr or AddrType.Default
    return own if network.resolve(own, kind) else network.reachable_ip(kind=kind)


def first_of(procs: ProcMesh) -> ProcMesh:
    return procs.slice(**dict.fromkeys(procs.extent, 0))


def _others(procs: ProcMesh) -> list[ProcMesh]:
    """Return one proc on each of the mesh's hosts but this one."""
    group, ranks = group_of(procs), shape_of(procs).ndslice
    by_host = {group.hosts[rank // group.per_host]: rank for rank in ranks}
    del by_host[group.hosts[ranks.offset // group.per_host]]
    return [procs.slice(**dict(zip(procs.extent, ranks.coordinates(rank), strict=True))) for rank in by_host.values()]


def _start_gate(**request: Any) -> socket.socket:
    """Return the link to a new process. The request goes that way too, since all users can read a command line."""
    _gates.processes[:] = [child for child in _gates.processes if child.poll() is None]
    link, theirs = socket.socketpair()
    with theirs:
        ignored = [str(int(signum)) for signum in system.WARNINGS]
        command = [sys.executable, "-S", *system.python_args("rendezvous.gate"), *ignored]
        _gates.processes.append(subprocess.Popen(command, stdin=theirs.fileno(), pass_fds=request.get("listeners", ())))
    link.sendall(json.dumps(request).encode() + b"\n")
    with link.makefile("rb") as file:
        if failure := json.loads(file.readline() or '"Its process died. This proc\'s output says why."'):
            link.close()
            raise OSError(f"The rendezvous cannot start on {socket.gethostname()}. {failure}")
    return link


def _vouch(addr: str, port: int, secret: str, master_ip: str | None) -> list[nccl.Interface]:
    here = socket.gethostname()
    if is_loopback(addr) and _public_ip() != master_ip:
        raise ValueError(f"On {here}, master_addr {addr!r} means that host itself. Give rank 0's address, or none.")
    _start_gate(secret=secret, host=master_ip or addr, port=port, ips=list(network.own_ips())).close()
    return nccl.own_choice()


def _listen(ip: str, port: int) -> socket.socket:
    deadline = time.monotonic() + _RELEASE_SECONDS
    while True:
        try:
            return network.listen(ip, port)
        except OSError as error:
            if not port:
                raise
            if error.errno != errno.EADDRINUSE or time.monotonic() > deadline:
                raise OSError(
                    f"Rank 0 cannot listen at port {port} on {socket.gethostname()}: {os.strerror(error.errno or 0)}. "
                    "Give no master_addr and master_port, to get a free port. A mesh keeps its own until it stops."
                ) from None
        time.sleep(0.05)


class _GateHandle:
    """This proc's latest server of one protocol. The proc holds the port, so no stranger can take it between two."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._listeners: dict[tuple[str, int], socket.socket] = {}
        self._link: socket.socket | None = None
        self._latest: dict[object, RendezvousInfo] = {}

    def hold(self, others: list[ProcMesh], addr: str, port: int = 0) -> tuple[int, list[socket.socket]]:
        """Listen wherever a client of `addr` may connect."""
        if is_loopback(addr) and not (_public_ip() and others):
            ips = [ip for ip in network.resolve(addr) if ":" not in ip or "::1" in network.own_ips()]
        else:
            ips = ["::" if socket.has_dualstack_ipv6() else ""]
        for place in [place for place in self._listeners if place[1] == port and place[0] not in ips]:
            self._listeners.pop(place).close()
        for ip in ips:
            if (ip, port) not in self._listeners:
                port = (listener := _listen(ip, port)).getsockname()[1]
                self._listeners[ip, port] = listener
        return port, [self._listeners[ip, port] for ip in dict.fromkeys(ips)]

    def _retire(self, but_port: int) -> None:
        """The old server accepts no more, and ends with its last client."""
        self._latest = {}
        if self._link:
            with self._link, contextlib.suppress(OSError):
                self._link.shutdown(socket.SHUT_WR)
                self._link.recv(1)
        for place in [place for place in self._listeners if place[1] != but_port]:
            self._listeners.pop(place).close()
        self._link = None

    def start(self, others: list[ProcMesh], addr: str, port: int, key: object, **request: Any) -> RendezvousInfo:
        with self._lock:
            if key is None or key not in self._latest:
                self._retire(port)
                port, listeners = self.hold(others, addr, port)
                secret, fds = os.urandom(16).hex(), [listener.fileno() for listener in listeners]
                self._link = _start_gate(secret=secret, listeners=fds, **request)
                master_ip = _public_ip()
                vouching = [run_on(proc, _vouch, addr, port, secret, master_ip) for proc in others]
                choices = [nccl.own_choice(), *(future.get().values()[0] for future in vouching)]
                self._latest[key] = RendezvousInfo(addr, port, os.urandom(8).hex(), nccl.can_connect(choices))
            return self._latest[key]


class _Gates:
    """What this proc has started of `rendezvous.gate`."""

    def __init__(self) -> None:
        self.servers: dict[str, _GateHandle] = defaultdict(_GateHandle)  # By protocol.
        self.processes: list[subprocess.Popen[bytes]] = []  # Those of vouchers too, until they have been reaped.


_gates = _Gates()


def hold_port(procs: ProcMesh, addr: str) -> int:
    """Return a free port, which is kept for the store that this proc starts next."""
    return _gates.servers["torch"].hold(_others(procs), addr)[0]


def serve(
    protocol: str, procs: ProcMesh, addr: str | AddrType | None = None, port: int = 0, key: object = None
) -> RendezvousInfo:
    """Start an empty server, and return when all hosts can use it. Call this in the mesh's first proc.

    Args:
        protocol: "torch" or "pmi".
        addr: What the ranks call this host, or else the kind of address to find.
        key: Calls with the same one share a server.
    """
    addr = addr if isinstance(addr, str) else own_address(addr)
    names = list(map(group_of(procs).hostname, shape_of(procs).ndslice)) if protocol == "pmi" else []
    return _gates.servers[protocol].start(_others(procs), addr, port, key, protocol=protocol, hostnames=names)


def serve_store(others: list[ProcMesh], port: int) -> RendezvousInfo:
    """Like `serve` for torch, where the ranks are no procs. `others` has one proc on each of their other hosts."""
    return _gates.servers["torch"].start(others, own_address(), port, None, protocol="torch")


def gate_pids() -> set[int]:
    """Return this proc's children that serve a rendezvous, or vouch for its clients."""
    return {child.pid for child in _gates.processes}
