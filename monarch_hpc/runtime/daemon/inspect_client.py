"""Asking daemons for the stats of their processes, from outside the job.

This speaks the daemons' own protocol, so it starts no process, and no daemon counts it as a controller. Nothing can
dial a controller's daemon from another machine, so a request reaches it through a worker that it is attached to.
"""

from __future__ import annotations

import shutil
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from monarch_hpc.runtime.base import keys, system
from monarch_hpc.runtime.daemon.peers import Peers
from monarch_hpc.runtime.protocol import wire
from monarch_hpc.runtime.protocol.stats import HostStats, ProcStats, Span
from monarch_hpc.runtime.sockets.loop import Loop
from monarch_hpc.runtime.sockets.transport import Transport

_PATIENCE = 5  # After the latest answer.


@dataclass
class InspectedProc:
    """One process, with its host."""

    stats: ProcStats
    host: HostStats
    mesh: str  # The name of its proc mesh, with a number if several have that name.

    @property
    def is_controller(self) -> bool:
        return self.stats.name == wire.CONTROLLER

    @property
    def label(self) -> str:
        return self.mesh if self.is_controller else f"{self.mesh} {self.stats.rank}"

    def spans(self) -> list[Span]:
        return wire.decode_as(self.stats.inside.spans, type=list[Span])


@dataclass
class JobStats:
    """The answers of a job's hosts, and the names of those that have given none."""

    hosts: list[HostStats] = field(default_factory=list)
    silent: list[str] = field(default_factory=list)

    def procs(self) -> list[InspectedProc]:
        """Return the procs by mesh and rank, and then the controllers."""
        seen = [(one, host) for host in self.hosts for proc in host.procs for one in proc.inside.stands_for or [proc]]
        groups: dict[str, dict[str, int]] = {}
        found = []
        for proc, host in sorted(seen, key=lambda one: (one[0].name.partition(".")[0], one[1].hostname, one[0].pid)):
            group = proc.name.partition(".")[0] if proc.mesh else f"{host.hostname} {proc.pid}"
            namesakes = groups.setdefault(name := proc.mesh or "controller", {})
            number = namesakes.setdefault(group, len(namesakes) + 1)
            found.append(InspectedProc(proc, host, name if number == 1 else f"{name}#{number}"))
        return sorted(found, key=lambda proc: (proc.is_controller, proc.mesh, proc.stats.rank))


class InspectClient:
    """Links to the daemons at some URLs, which map to their hosts' names. Close it after use."""

    def __init__(self, workers: Mapping[str, str], key_file: str) -> None:
        self._workers = {wire.host_at(url, key_file): hostname for url, hostname in workers.items()}
        self._folder = system.private_folder()
        keys.make_key(own_key := f"{self._folder}/key")
        self._loop, self._transport = Loop(), Transport()
        url = f"ipc://{self._folder}/link"
        self._peers = Peers(self._loop, self._transport, [url], own_key, self._on_frame, self._on_lost)
        self._peers.aliases.add(here := wire.host_at(url, own_key))
        self._address = wire.address(here, "inspect")
        self._ports = 0
        self._awaited: dict[int, tuple[str, str]] = {}  # The host, and the one through which it was asked.
        self._asked: set[str] = set()
        self._stats, self._what, self._deadline = JobStats(), "", 0.0

    def inspect(self, what: str, controllers: Iterable[str]) -> JobStats:
        """Ask for `STACKS`, `LOAD` or `SPANS`. `controllers` are the daemons of those on this machine."""
        self._stats, self._what, self._asked, self._awaited = JobStats(), what, set(), {}
        for host in [*self._workers, *controllers]:
            self._ask(host, host)
        self._deadline = time.monotonic() + _PATIENCE
        while self._awaited and time.monotonic() < self._deadline:
            self._loop.turn()
        for host, _ in self._awaited.values():
            self._note_silence(host)
        return self._stats

    def idle(self, seconds: float) -> None:
        """Wait, and keep the links alive."""
        end = time.monotonic() + seconds
        self._loop.later(seconds, int)
        while time.monotonic() < end:
            self._loop.turn()

    def close(self) -> None:
        self._peers.close("has finished inspecting", orderly=True)
        self._loop.close()
        self._transport.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _ask(self, host: str, via: str) -> None:
        if host not in self._asked:
            self._asked.add(host)
            self._ports += 1
            self._awaited[self._ports] = (host, via)
            request = wire.InspectRequest(self._what, self._address, self._ports, "" if host == via else via)
            message = request if host == via else wire.Routed(wire.address(host), wire.encode(request))
            self._peers.send(via, "", wire.encode(message))

    def _on_frame(self, name: str, frame: bytes) -> None:
        reply = wire.decode(frame)
        if asked := self._awaited.pop(reply.port, None):
            self._stats.hosts.append(stats := wire.decode_as(reply.body, type=HostStats))
            self._deadline = time.monotonic() + _PATIENCE
            host, via = asked
            # A server's controllers may have other servers too, which are not this one's business.
            for neighbour in stats.neighbours if host in self._workers or (host == via and not self._workers) else ():
                self._ask(neighbour, host)
        self._loop.soon(int)

    def _on_lost(self, host: str, reason: wire.ExitReason) -> None:
        for port in [port for port, (_, via) in self._awaited.items() if via == host]:
            self._note_silence(self._awaited.pop(port)[0])

    def _note_silence(self, host: str) -> None:
        url = wire.url_and_key(host)[0]
        self._stats.silent.append(self._workers.get(host) or ("a controller" if url.startswith("ipc") else url))
