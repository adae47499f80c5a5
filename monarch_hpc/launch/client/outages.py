"""What a controller does when all the hosts of its job fall silent at once: it waits, for as long as the job runs.

Its daemon notices the silence, and keeps the links for `outage_timeout`. Only this side can ask SLURM.
"""

from __future__ import annotations

import contextlib
import os
import queue
import socket
import threading
from functools import partial

from monarch_hpc import config
from monarch_hpc.extension.allocation import give_up, wait_out_outages
from monarch_hpc.launch import slurm
from monarch_hpc.launch.client.attachments import attachments
from monarch_hpc.launch.servers import lifecycle
from monarch_hpc.launch.store import End
from monarch_hpc.launch.store.status import Status, say

_PAUSE = 5  # Between two questions to SLURM.


def guard(current: Status) -> None:
    """Call this before the server's hosts are first dialled."""
    if current.server.job_id and current.hosts:
        here = (host.url for host in current.hosts.hosts if host.hostname == socket.gethostname())
        wait_out_outages(os.path.abspath(current.server.key_file), next(here, None), partial(_on_outage, current))


def _on_outage(current: Status, key_file: str, state: str) -> None:
    if state != "began":
        return attachments.outage_news[key_file].put(state)
    news = attachments.outage_news[key_file] = queue.SimpleQueue()
    with contextlib.suppress(RuntimeError):  # Python is exiting, and starts no more threads.
        threading.Thread(target=_sit_out, args=(current, key_file, news), name="monarch-outage", daemon=True).start()


def _why_gone(current: Status) -> str | None:
    assert current.hosts
    job_id = current.server.job_id or ""
    with contextlib.suppress(slurm.SlurmError):
        job = slurm.job(job_id)
        if job is None or job.state not in ("RUNNING", "SUSPENDED", "STOPPED"):
            return f"SLURM says that job {job_id} is {job.state if job else 'unknown'}"
        if current.hosts.step not in slurm.steps(job_id):
            return f"SLURM says that the daemons of job {job_id} have ended"
    return None


def _sit_out(current: Status, key_file: str, news: queue.SimpleQueue[str]) -> None:
    handle, limit = current.server.handle, config.current["outage_timeout"]
    say(f"no host of {handle} answers. Waiting while its job runs, for up to {limit} (outage_timeout).")
    state = ""
    while not state:
        if reason := _why_gone(current):
            return give_up(key_file, reason)
        with contextlib.suppress(queue.Empty):
            state = news.get(timeout=_PAUSE)
    if state == "back":
        say(f"{handle} answers again.")
    elif current.record.leased:
        with contextlib.suppress(slurm.SlurmError):  # Then the daemons find the mark, or miss the lease.
            lifecycle.kill(current.server, End("FAILED", f"its controller was cut off from it for {limit}"), 0)
