"""Asking every daemon of a server for a look at its processes.

This speaks the daemons' own protocol, so it starts no process, and no daemon counts it as a controller. Nothing can
dial a controller's daemon from another machine, so a look reaches it through a worker that it is attached to.
"""

from __future__ import annotations

import os
import shutil
import time
from dataclasses import dataclass, field

import msgspec

from monarch_hpc.errors import UsageError
from monarch_hpc.launch import processes
from monarch_hpc.launch.store import status
from monarch_hpc.launch.store.status import Status
from monarch_hpc.observe import listing
from monarch_hpc.runtime.base import keys, system
from monarch_hpc.runtime.daemon.peers import Peers
from monarch_hpc.runtime.protocol import wire
from monarch_hpc.runtime.protocol.stats import HostStats, ProcStats
from monarch_hpc.runtime.sockets.loop import Loop
from monarch_hpc.runtime.sockets.transport import Transport

_PATIENCE = 5  # After the latest answer.
_LISTING_TIME = 1.5  # A script lists itself a moment after it has started its first procs.
_SAME_EVENT = 60


@dataclass
class Proc:
    sight: ProcStats
    host: HostStats
    mesh: str  # The name of its proc mesh, with a number if several have that name.

    @property
    def is_controller(self) -> bool:
        return self.sight.name == wire.CONTROLLER

    @property
    def label(self) -> str:
        return self.mesh if self.is_controller else f"{self.mesh} {self.sight.rank}"


@dataclass
class Picture:
    hosts: list[HostStats] = field(default_factory=list)
    silent: list[str] = field(default_factory=list)

    def procs(self) -> list[Proc]:
        """Return the procs by mesh and rank, and then the controllers."""
        seen = [(proc, host) for host in self.hosts for proc in host.procs]
        groups: dict[str, dict[str, int]] = {}
        found = []
        for proc, host in sorted(seen, key=lambda one: (one[0].name.partition(".")[0], one[1].hostname, one[0].pid)):
            group = proc.name.partition(".")[0] if proc.mesh else f"{host.hostname} {proc.pid}"
            namesakes = groups.setdefault(name := proc.mesh or "controller", {})
            number = namesakes.setdefault(group, len(namesakes) + 1)
            found.append(Proc(proc, host, name if number == 1 else f"{name}#{number}"))
        return sorted(found, key=lambda proc: (proc.is_controller, proc.mesh, proc.sight.rank))


def find(handle: str | None, or_latest: bool = False) -> Status:
    """Like `status.find`, with time for a script that is about to list itself.

    Args:
        or_latest: With no handle and no live server, return the one that was made last.
    """
    if handle is None and not (live := status.everything()):
        time.sleep(_LISTING_TIME / 2)
        past = status.everything(ended_too=True) if or_latest else []
        return past[-1] if past and all(one.over for one in past) else status.find()
    return live[0] if handle is None and len(live) == 1 else status.find(handle)


def _local_controllers(current: Status) -> list[str]:
    return [controller.host for controller in listing.controllers(current.server) if controller.is_here]


class Survey:
    """Links to the daemons of a live server. Close it after use."""

    def __init__(self, current: Status) -> None:
        if current.over:
            raise UsageError(f"{current.explain(quote_log=False)} `monarch logs` still has its output.")
        if not current.hosts:
            raise UsageError(
                f"{current.server.handle} is not ready ({current.reason}). `monarch info --wait` waits for it."
            )
        left, key = current.server.last_run().names(), os.path.abspath(current.server.key_file)
        self._current = current
        self._workers = {
            wire.host_at(host.url, key): host.hostname
            for rank, host in enumerate(current.hosts.hosts)
            if f"left-{rank}" not in left
        }
        if not self._workers:
            processes.wait_for(lambda: _local_controllers(current), _LISTING_TIME)
        self._folder = system.private_folder()
        keys.make_key(own_key := f"{self._folder}/key")
        self._loop, self._transport = Loop(), Transport()
        url = f"ipc://{self._folder}/link"
        self._peers = Peers(self._loop, self._transport, [url], own_key, self._on_frame, self._on_lost)
        self._peers.aliases.add(here := wire.host_at(url, own_key))
        self._address = wire.address(here, "survey")
        self._ports = 0
        self._awaited: dict[int, tuple[str, str]] = {}  # The host, and the one through which it was asked.
        self._asked: set[str] = set()
        self._picture, self._what, self._deadline = Picture(), "", 0.0

    def look(self, what: str) -> Picture:
        self._picture, self._what, self._asked, self._awaited = Picture(), what, set(), {}
        for host in [*self._workers, *_local_controllers(self._current)]:
            self._ask(host, host)
        self._deadline = time.monotonic() + _PATIENCE
        while self._awaited and time.monotonic() < self._deadline:
            self._loop.turn()
        for host, _ in self._awaited.values():
            self._note_silence(host)
        if not self._picture.hosts:
            now = status.find(self._current.server.handle)
            advice = "Check the route to its nodes with `monarch doctor`."
            raise UsageError(now.explain(quote_log=False) if now.over else f"{now.server.handle} is silent. {advice}")
        return self._picture

    def idle(self, seconds: float) -> None:
        """Wait, and keep the links alive."""
        end = time.monotonic() + seconds
        self._loop.later(seconds, int)
        while time.monotonic() < end:
            self._loop.turn()

    def close(self) -> None:
        self._peers.close("has finished looking", orderly=True)
        self._loop.close()
        self._transport.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _ask(self, host: str, via: str) -> None:
        if host not in self._asked:
            self._asked.add(host)
            self._ports += 1
            self._awaited[self._ports] = (host, via)
            look = wire.encode(wire.InspectRequest(self._what, self._address, self._ports, "" if host == via else via))
            self._peers.send(via, "", look if host == via else wire.encode(wire.Routed(wire.address(host), look)))

    def _on_frame(self, name: str, frame: bytes) -> None:
        reply = wire.decode(frame)
        if asked := self._awaited.pop(reply.port, None):
            self._picture.hosts.append(sight := wire.decode_as(reply.body, type=HostStats))
            self._deadline = time.monotonic() + _PATIENCE
            host, via = asked
            # A server's controllers may have other servers too, which are not this one's business.
            for neighbour in sight.neighbours if host in self._workers or (host == via and not self._workers) else ():
                self._ask(neighbour, host)
        self._loop.soon(int)

    def _on_lost(self, host: str, ending: wire.ExitReason) -> None:
        for port in [port for port, (_, via) in self._awaited.items() if via == host]:
            self._note_silence(self._awaited.pop(port)[0])

    def _note_silence(self, host: str) -> None:
        url = wire.url_and_key(host)[0]
        self._picture.silent.append(self._workers.get(host) or ("a controller" if url.startswith("ipc") else url))


def saved(current: Status) -> Picture:
    """Return the stacks that the daemons kept at the latest fault or signal."""
    hosts = []
    for path in [*current.server.logs.glob("stacks-*.json"), *current.server.logs.glob("*/stacks-*.json")]:
        try:
            hosts.append(msgspec.json.decode(path.read_bytes(), type=HostStats))
        except wire.Malformed:
            status.say(f"{path} is damaged, and is left out.")
    if not hosts:
        state = current.explain(quote_log=False) if current.over else f"{current.server.handle} has had no fault."
        raise UsageError(f"{state} No stacks were saved: that takes procs that are running at a fault or a time limit.")
    latest = max(host.time for host in hosts)
    status.say(
        f"these stacks of {current.server.handle} were saved on {time.strftime('%F at %T', time.localtime(latest))}."
    )
    return Picture([host for host in hosts if host.time > latest - _SAME_EVENT])
