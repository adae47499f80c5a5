"""A daemon's answer to an `InspectRequest`: it asks each of its processes, and adds what the operating system knows.

A process that holds the GIL cannot answer. Its stacks then come from `faulthandler`, on a signal. That is the second
choice, because it reads other threads' frames with no lock, which is safe only while they stand still.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import msgspec

from monarch_hpc.runtime.base import system
from monarch_hpc.runtime.daemon.proc_manager import ProcManager
from monarch_hpc.runtime.protocol import stats, wire
from monarch_hpc.runtime.protocol.stats import HostStats, Inside, ProcStats
from monarch_hpc.runtime.sockets.loop import Loop

_PATIENCE = {stats.STACKS: 0.5, stats.LOAD: 0.5, stats.SPANS: 2.0}
_DUMP_TIME = 0.2
_SAME_EVENT = 60  # Saved stacks are not replaced so soon by those of the teardown.


@dataclass
class _Inspection:
    request: wire.InspectRequest
    procs: dict[str, ProcStats]
    awaited: set[str]
    dump_starts: dict[str, int] = field(default_factory=dict)


class Inspector:
    """Serves the inspect requests that reach one daemon.

    Args:
        write: Runs an action that may wait for the file system.
        deliver: Sends a frame to a process of this host.
        neighbours: Returns the hosts that a client may ask next.
    """

    def __init__(
        self,
        loop: Loop,
        folder: str,
        proc_manager: ProcManager,
        write: Callable[[Callable[[], None]], None],
        post: Callable[[str, wire.Message], None],
        deliver: Callable[[str, bytes], None],
        neighbours: Callable[[], list[str]],
    ) -> None:
        self._loop, self._folder, self._proc_manager = loop, folder, proc_manager
        self.has_controller = False  # Whether the daemon's parent is a controller, which is asked too.
        self._write, self._post, self._deliver, self._neighbours = write, post, deliver, neighbours
        self._inspections: dict[int, _Inspection] = {}
        self._numbers = itertools.count()
        self._saved: dict[str, float] = {}

    def on_request(self, request: wire.InspectRequest) -> None:
        procs = {
            name: ProcStats(name, stats.printable(proc.launch.spawn.name), proc.launch.rank, proc.pid)
            for name, proc in self._proc_manager.procs.items()
        }
        if not request.sender:
            now = time.monotonic()
            self._saved = {name: when for name, when in self._saved.items() if when > now - _SAME_EVENT}
            procs = {name: proc for name, proc in procs.items() if name not in self._saved}
            if not (procs and self._proc_manager.keeps_logs):
                return
            self._saved.update(dict.fromkeys(procs, now))
        elif self.has_controller:
            procs[wire.CONTROLLER] = ProcStats(wire.CONTROLLER, "", 0, os.getppid())
        for name, proc in procs.items():
            known = self._proc_manager.procs.get(name)
            proc.trouble = "starting" if not proc.pid else "stopped" if known and known.stopped_for is not None else ""
        number = next(self._numbers)
        awaited = {name for name, proc in procs.items() if not proc.trouble}
        self._inspections[number] = _Inspection(request, procs, awaited)
        for name in awaited:
            self._deliver(name, wire.encode(wire.InspectRequest(request.what, port=number)))
        self._loop.later(_PATIENCE[request.what] * bool(awaited), partial(self._on_late, number))

    def on_reply(self, reply: wire.InspectReply) -> None:
        if inspection := self._inspections.get(reply.port):
            inspection.procs[reply.name].inside = wire.decode_as(reply.body, type=Inside)
            self._count(reply.port, reply.name)

    def forget(self, name: str) -> None:
        """A process has ended."""
        for number, inspection in list(self._inspections.items()):
            if name in inspection.awaited:
                inspection.procs[name].trouble = "ended"
                self._count(number, name)

    def _count(self, number: int, name: str) -> None:
        awaited = self._inspections[number].awaited
        awaited.discard(name)
        if not awaited:
            self._finish(number)

    def _on_late(self, number: int) -> None:
        if inspection := self._inspections.get(number):
            for name in inspection.awaited if inspection.request.what == stats.STACKS else ():
                with contextlib.suppress(OSError, ValueError):  # It is just starting, or has just ended.
                    inspection.dump_starts[name] = self._ask_for_dump(name)
            self._loop.later(_DUMP_TIME * bool(inspection.dump_starts), partial(self._finish, number))

    def _ask_for_dump(self, name: str) -> int:
        with open(system.stacks_file(self._folder, name), "rb") as file:
            thread, size = int(file.readline()), file.seek(0, os.SEEK_END)
        caught = re.findall(r"SigCgt:\s*(\w+)", Path(f"/proc/{thread}/status").read_text(errors="replace"))[0]
        if int(caught, 16) >> (system.STACKS_SIGNAL - 1) & 1:  # After an exec, the signal would kill it.
            os.kill(thread, system.STACKS_SIGNAL)
        return size

    def _finish(self, number: int) -> None:
        if (inspection := self._inspections.pop(number, None)) is None:
            return
        for name in inspection.awaited:
            proc = inspection.procs[name]
            proc.trouble = "holds the GIL"
            if name in inspection.dump_starts:
                with open(system.stacks_file(self._folder, name), errors="replace") as file:
                    file.seek(inspection.dump_starts[name])
                    proc.inside = Inside(threads=stats.parse_dump(file.read()))
        request, procs = inspection.request, list(inspection.procs.values())
        if request.what == stats.LOAD:
            _measure(procs)
        found = HostStats(socket.gethostname(), time.time(), procs, self._neighbours())
        if not request.sender:
            return self._write(partial(self._save, found))
        reply = wire.Reply(request.port, 0, wire.OK, wire.encode(found))
        if request.via:
            return self._post(wire.address(request.via), wire.Routed(request.sender, wire.encode(reply)))
        self._post(request.sender, reply)

    def _save(self, found: HostStats) -> None:
        found.neighbours = []
        draft = Path(self._proc_manager.log_dir, f"stacks-{os.urandom(6).hex()}.draft")
        try:
            draft.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft.write_bytes(msgspec.json.encode(found))
            draft.rename(draft.with_suffix(".json"))
        except OSError as error:
            print(f"monarch: cannot save the stacks in {draft.parent}: {error.strerror}.", file=sys.stderr)


def _measure(procs: list[ProcStats]) -> None:
    import psutil

    for proc in [proc for proc in procs if proc.pid]:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(proc.pid)
            proc.cpu_seconds, proc.memory_bytes = sum(process.cpu_times()[:2]), process.memory_info().rss
