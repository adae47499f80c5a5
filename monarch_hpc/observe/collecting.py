"""Finding a server in the store, and getting its stats: from its daemons, or from the files that they have saved."""

from __future__ import annotations

import os
import time

import msgspec

from monarch_hpc.errors import UsageError
from monarch_hpc.extension.inspection import HostStats, InspectClient, JobStats, Malformed
from monarch_hpc.launch import processes
from monarch_hpc.launch.store import status
from monarch_hpc.launch.store.status import Status
from monarch_hpc.observe import listing

_LISTING_TIME = 1.5  # A script lists itself a moment after it has started its first procs.
_SAME_EVENT = 60


def find(handle: str | None, or_latest: bool = False) -> Status:
    """Like `status.find`, with time for a script that is about to list itself.

    Args:
        or_latest: With no handle and no live server, return the one that was made last.
    """
    if handle is None and not (live := status.everything()):
        time.sleep(_LISTING_TIME / 2)
        return status.find_or_latest(None) if or_latest else status.find()
    return live[0] if handle is None and len(live) == 1 else status.find(handle)


def _local_controllers(current: Status) -> list[str]:
    return [controller.host for controller in listing.controllers(current.server) if controller.is_here]


class ServerInspector(InspectClient):
    """Links to the daemons of a live server. Close it after use."""

    def __init__(self, current: Status) -> None:
        if current.over:
            raise UsageError(f"{current.explain(quote_log=False)} `monarch logs` still has its output.")
        if not current.hosts:
            raise UsageError(
                f"{current.server.handle} is not ready ({current.reason}). `monarch info --wait` waits for it."
            )
        left, hosts = current.server.last_run().names(), enumerate(current.hosts.hosts)
        workers = {host.url: host.hostname for rank, host in hosts if f"left-{rank}" not in left}
        if not workers:
            processes.wait_for(lambda: _local_controllers(current), _LISTING_TIME)
        super().__init__(workers, os.path.abspath(current.server.key_file))
        self._current = current

    def collect(self, what: str) -> JobStats:
        """Like `inspect`, with the controllers that the store lists. It is an error if no host answers."""
        job = self.inspect(what, _local_controllers(self._current))
        if not job.hosts:
            now = status.find(self._current.server.handle)
            advice = "Check the route to its nodes with `monarch doctor`."
            raise UsageError(now.explain(quote_log=False) if now.over else f"{now.server.handle} is silent. {advice}")
        return job


def saved(current: Status) -> JobStats:
    """Return the stacks that the daemons kept at the latest fault or signal."""
    hosts = []
    for path in [*current.server.logs.glob("stacks-*.json"), *current.server.logs.glob("*/stacks-*.json")]:
        try:
            hosts.append(msgspec.json.decode(path.read_bytes(), type=HostStats))
        except Malformed:
            status.say(f"{path} is damaged, and is left out.")
    if not hosts:
        state = current.explain(quote_log=False) if current.over else f"{current.server.handle} has had no fault."
        raise UsageError(f"{state} No stacks were saved: that takes procs that are running at a fault or a time limit.")
    latest = max(host.time for host in hosts)
    status.say(
        f"these stacks of {current.server.handle} were saved on {time.strftime('%F at %T', time.localtime(latest))}."
    )
    return JobStats([host for host in hosts if host.time > latest - _SAME_EVENT])
