"""How a server is doing: what SLURM says of its job, joined with what the store holds."""

from __future__ import annotations

import contextlib
import os
import random
import re
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from monarch_hpc.errors import UsageError
from monarch_hpc.launch import slurm, store
from monarch_hpc.launch.store import LOCAL, SLURM, DamagedRecord, End, Hosts, Run, Server, ServerRecord

LONGEST_PAUSE = 30.0
_STARTING = "the daemons are starting"
_SCHEDULERS = {"slurm": SLURM, "local": LOCAL, "local_cwd": LOCAL}
_ID = r"[0-9a-z][\w.-]{0,127}"

Queue = dict[str, slurm.Job] | slurm.SlurmError


class UnknownServer(UsageError):
    def __init__(self, handle: str) -> None:
        super().__init__(f"Server: {handle} does not exist. `monarch list --all` shows yours.")


class ServerEnded(RuntimeError):
    """The server that was waited for will never be ready."""


@dataclass
class Status:
    server: Server
    record: ServerRecord
    state: str  # The name of a TorchX AppState. It is RUNNING only once every daemon is up.
    reason: str = ""
    hosts: Hosts | None = None
    job: slurm.Job | None = None
    exit_code: int | None = None

    @property
    def over(self) -> bool:
        return self.state not in ("PENDING", "RUNNING")

    @property
    def time_left(self) -> float | None:
        return self.job.time_left() if self.job and not self.over else None

    def explain(self, quote_log: bool = True) -> str:
        """Say how the server ended, with the last lines of its log if it never got ready."""
        text = f"{self.server.handle} has ended ({self.state}" + (f": {self.reason})." if self.reason else ").")
        log = Path(self.record.log)
        if self.hosts or self.state != "FAILED" or not self.record.log:
            return text
        if not log.is_file():
            setting = "MONARCH_HOME" if log.parent == self.server.path.parent else "the job's --output"
            return (
                f"{text} It wrote nothing to {log}, so the nodes probably cannot see that folder. "
                f"Set {setting} to a place that they share with this machine."
            )
        lines = list(dict.fromkeys(log.read_text(errors="replace").splitlines()))[-8:]
        return "\n  ".join([f"{text} The end of {log}:", *lines]) if quote_log and lines else text


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # The log may be on a full disk.
        print(f"monarch: {text}", file=sys.stderr, flush=True)


def scheduler_named(name: str) -> str:
    if name.strip().lower() not in _SCHEDULERS:
        raise UsageError(f"Unknown scheduler {name!r}. Use slurm or local_cwd.")
    return _SCHEDULERS[name.strip().lower()]


def _ask_slurm(job_id: str | None = None) -> Queue:
    try:
        return slurm.queue(job_id)
    except slurm.SlurmError as error:
        return error


def _marked_end(server: Server, run: Run) -> End | None:
    return server.load("killed", End) or run.load("end", End)


def _ended(server: Server, record: ServerRecord, run: Run, end: End, job: slurm.Job | None = None) -> Status:
    return Status(server, record, end.state, end.reason, run.load("hosts", Hosts), job, end.exit_code)


def _alive(server: Server, record: ServerRecord, run: Run, reason: str = "", job: slurm.Job | None = None) -> Status:
    hosts = run.load("hosts", Hosts)
    state = "RUNNING" if hosts else "PENDING"
    return Status(server, record, state, reason or ("" if hosts else _STARTING), hosts, job)


def _local_status(server: Server, record: ServerRecord) -> Status:
    run = server.last_run()
    if end := _marked_end(server, run):
        return _ended(server, record, run, end)
    started = run.processes()
    alive = [process.alive() for process in started]
    if any(alive) if run.has("hosts") else all(alive) and (started or time.time() - record.created < 60):
        return _alive(server, record, run)
    lost = End("FAILED", "its daemons are gone") if record.attachable else store.SCRIPT_ENDED
    return _ended(server, record, run, _marked_end(server, run) or lost)


def _end_of(job: slurm.Job) -> End:
    reason = f"SLURM says {job.state}" + (f", exit status {job.exit_code}" if job.exit_code else "")
    return End(job.outcome or "UNKNOWN", reason, job.exit_code or (0 if job.outcome == "SUCCEEDED" else None))


def _slurm_status(
    server: Server, record: ServerRecord | None, job_id: str, queue: Queue, seen_end: Path | None = None
) -> Status | None:
    if isinstance(queue, slurm.SlurmError):
        if record is None:
            raise queue
        run = server.last_run()
        end = server.load("final", End) or server.load("killed", End)
        if end := end or (None if server.has("requeue") else run.load("end", End)):
            return _ended(server, record, run, end)
        return _alive(server, record, run, f"as last known; {queue}")

    job = queue.get(job_id)
    if record is None:
        if not (job and server.owns_job and job.comment.startswith(slurm.TAG)):
            return None
        record = ServerRecord(job.name, job.comment.removeprefix(slurm.TAG), log=f"{server.path}.log")
    run = server.run(job.restarts) if job and server.owns_job and not job.outcome else server.last_run()
    end = _marked_end(server, run)
    if job and not job.outcome:
        if end and run.path != seen_end and server.has("requeue") and not server.has("killed"):
            # A requeue may have ended this run since SLURM answered.
            return _slurm_status(server, record, job_id, _ask_slurm(job_id), run.path)
        if end:
            return _ended(server, record, run, end, job)
        if job.state in ("RUNNING", "SUSPENDED"):
            return _alive(server, record, run, "suspended" if job.state == "SUSPENDED" else "", job)
        reason = job.reason if job.state == "PENDING" else job.state.lower()
        return Status(server, record, "PENDING", reason or "queued", job=job)

    final = server.load("final", End)
    if not (end or final or job):
        job = slurm.accounted([job_id]).get(job_id)
    end = end or (_end_of(job) if job and job.outcome else final)
    if end and end != final:
        if not server.has("server"):
            server.note("server", asdict(record))
        server.note("final", asdict(end))
    return _ended(server, record, run, end or End("UNKNOWN", "SLURM has forgotten it"), job)


def status(server: Server, queue: Queue | None = None) -> Status | None:
    """Return None if there is no such server. A failed query of SLURM ends nothing."""
    record = server.record()
    if server.job_id:
        return _slurm_status(server, record, server.job_id, _ask_slurm(server.job_id) if queue is None else queue)
    return _local_status(server, record) if record else None


def everything(ended_too: bool = False, warn: Callable[[str], None] = say) -> list[Status]:
    """Return the user's servers here, oldest first, for one query of SLURM."""
    servers = store.servers(LOCAL)
    queue: Queue = {}
    try:
        known = {server.id: server for server in store.servers(SLURM)}
        queue = _ask_slurm()
        if isinstance(queue, slurm.SlurmError):
            warn(f"{queue}. This list may be out of date.")
            servers += [server for server in known.values() if server.has("server")]
        else:
            known = {job_id: Server.at(SLURM, job_id) for job_id in queue} | known
            servers += [server for server in known.values() if ended_too or server.job_id in queue]
    except slurm.SlurmMissing:
        pass
    except slurm.SlurmError as error:
        warn(f"{error}. Only local servers are listed.")
    found = []
    for server in servers:
        try:
            found.append(status(server, queue))
        except UsageError as error:
            warn(str(error) if isinstance(error, DamagedRecord) else f"{server.handle}: {error}")
    return sorted((one for one in found if one and (ended_too or not one.over)), key=lambda one: one.record.created)


def server_at(handle: str) -> Server | None:
    """Return the place of a full handle or a job id, or None if `handle` is neither."""
    found = re.fullmatch(rf"(\w+)://(?:[^/]*/)?({_ID})(?:\+[0-9]+)?/?", handle.strip(), re.IGNORECASE)
    if found and found[1].lower() in _SCHEDULERS:
        scheduler = scheduler_named(found[1])
        if scheduler == LOCAL or re.fullmatch(r"[0-9]{1,10}(\.\w+)?", found[2]):
            return Server.at(scheduler, found[2])
    found = re.fullmatch(r"([0-9]{1,10}(?:\.\w{1,32})?)(?:\+[0-9]+)?", handle.strip())
    return Server.at(SLURM, found[1]) if found else None


def live(handle: str | None) -> Status | None:
    """Return the server of a full handle, unless it is unknown or has ended."""
    server = server_at(handle or "")
    current = server and status(server)
    return current if current and not current.over else None


def _only(choices: list[Status], which: str) -> Status:
    if len(choices) > 1:
        rows = [f"{one.server.handle}  {one.record.name!r}  {one.state}" for one in choices]
        raise UsageError("\n  ".join([f"You have {len(choices)} live servers{which}. Give one's handle:", *rows]))
    return choices[0]


def find(handle: str | int | None = None) -> Status:
    """Return the server that a handle, a job id or a name means. With none, return the only live one."""
    if handle is None:
        if choices := everything():
            return _only(choices, "")
        raise UsageError("You have no live server. `monarch create` starts one; `monarch list --all` shows past ones.")
    text = slurm.id_of(str(handle).strip())
    with contextlib.suppress(slurm.SlurmMissing):
        if (server := server_at(text)) and (found := status(server)):
            return found
    for ended_too in (False, True) if "://" not in text else ():
        known = everything(ended_too, lambda _: None)
        named = [one for one in known if text in (one.record.name, one.server.id, one.server.job_id)]
        if named:
            return named[-1] if ended_too else _only(named, f" named {text!r}")
    raise UnknownServer(text)


def find_or_latest(handle: str | None) -> Status:
    """Like `find`, but with no handle and no live server, return the one that was made last."""
    past = everything(ended_too=True) if handle is None else []
    return past[-1] if past and all(one.over for one in past) else find(handle)


def _marks(current: Status) -> object:
    server = current.server
    last = server.last_run()
    shown = last.names() & {"began", "hosts", "end"}
    return server.has("killed"), last.path, shown, os.path.exists(current.record.log)


def watch(current: Status, first_pause: float = 1.0) -> Iterator[Status]:
    """Yield the server's status again and again.

    The store is cheap to read, and its changes show at once. While nothing changes there, the pauses between
    queries of SLURM double.
    """
    seen = None if current.state == "PENDING" else _marks(current)
    quiet_since = time.monotonic()
    due = quiet_since + first_pause
    while True:
        yield current
        time.sleep(min(0.5, 0.01 + (time.monotonic() - quiet_since) / 100))
        marks, now = _marks(current), time.monotonic()
        if marks != seen or now >= due:
            quiet_since = quiet_since if marks == seen else now
            seen, due = marks, now + min(LONGEST_PAUSE, max(first_pause, now - quiet_since)) * random.uniform(1, 1.2)
            with contextlib.suppress(slurm.SlurmError):
                current = status(current.server) or replace(current, state="UNKNOWN", reason="it is gone")


class Progress:
    """Says why a server is not ready, whenever the reason changes. A short wait passes in silence."""

    def __init__(self) -> None:
        self._began, self._shown = time.monotonic(), ""

    def show(self, current: Status) -> None:
        short = 15 if current.reason == _STARTING and not self._shown else 1.5
        if current.state != "PENDING" or current.reason == self._shown or time.monotonic() - self._began < short:
            return
        self._shown, job = current.reason, current.job
        start = job.start_time if job and job.state == "PENDING" else None
        estimate = time.strftime("; SLURM expects it to start by %a %H:%M", time.localtime(start)) if start else ""
        say(f"waiting for {current.server.handle} ({current.reason}{estimate})")


def wait_until_ready(current: Status, timeout: float | None = None, or_starting: bool = False) -> Status:
    """Wait for as long as the queue takes, unless there is a `timeout`.

    Args:
        or_starting: Return as soon as the job's script has passed its setup, while the daemons are still starting.
    """
    began, progress = time.monotonic(), Progress()
    for current in watch(current):  # noqa: B020
        if current.state != "PENDING" or (or_starting and current.server.last_run().has("began")):
            break
        if timeout is not None and time.monotonic() - began > timeout:
            raise TimeoutError(f"{current.server.handle} is not ready after {timeout:g} s ({current.reason}).")
        progress.show(current)
    if current.over:
        raise ServerEnded(current.explain())
    return current
