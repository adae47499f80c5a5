"""The user's private folder of servers.

    SCHEDULER/SITE/ID/        SITE is a cluster's name, or a machine's for local servers
        server.json  key      what was asked for, and the secret that lets controllers in
        killed.json  requeue.json  final.json      marks: never run again; may run again; how it ended
        batch-host.json       on held nodes: the node whose batch script started the server
        start.sh              with no job of its own: the setup lines, and what starts the daemons
        logs/                 output of daemons and ranks
        run-N/                one start of the job: hosts.json, end.json, lease.json, and marks of single daemons
    slurm/SITE/.leases/       the lease that all the jobs of one task pool share
    maps/                     what each `monarch map --batch` is to run
    jobs/                     a mark for each live job of a user's own class

It takes no locks, so it is safe on NFS: every file is written whole and then renamed.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from monarch_hpc.components.meshes import MeshRequest, format_meshes, parse_meshes
from monarch_hpc.errors import UsageError
from monarch_hpc.launch import slurm
from monarch_hpc.launch.processes import ProcessId
from monarch_hpc.runtime.base import keys

if TYPE_CHECKING:
    from monarch_hpc.components.jobspec import JobSpec

FORMAT = 1
SLURM = "slurm"
LOCAL = "local_cwd"
SERVER_VARIABLE = "MONARCH_SERVER"
KEEP_SECONDS = 30 * 86400  # For local servers and copies of code, once they are no longer in use.
_STALL_SECONDS = 4


class DamagedRecord(UsageError):
    def __init__(self, path: Path, why: str = "is damaged") -> None:
        super().__init__(f"The record {path} {why}. Delete it to go on without it.")


class StoreUnwritable(UsageError, OSError):
    """The store is full or read-only."""


@contextlib.contextmanager
def writing() -> Iterator[None]:
    """Surround writes that a launch cannot do without."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES):
            raise
        raise StoreUnwritable(
            f"Cannot write {error.filename or keys.home()}: {error.strerror}. "
            "Free some space there, or set MONARCH_HOME to another folder of yours."
        ) from None


def _attempt(change: Callable[[], object]) -> bool:
    """Make a change, unless the store refuses or stalls, which must not keep nodes held. Say whether it was made."""
    done = threading.Event()

    def attempt() -> None:
        with contextlib.suppress(OSError):
            change()
            done.set()

    thread = threading.Thread(target=attempt, name="monarch-store", daemon=True)
    try:
        thread.start()
        thread.join(_STALL_SECONDS)
    except RuntimeError:  # Python is exiting, and starts no more threads.
        attempt()
    return done.is_set()


def write_json(path: Path, content: dict[str, Any], mode: int = 0o666) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.urandom(8).hex()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w") as file:
            file.write(json.dumps({"format": FORMAT, **content}, indent=1) + "\n")
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise


def parse_json(data: bytes | str, origin: Path) -> dict[str, Any]:
    try:
        content = json.loads(data)
        version = content.pop("format")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise DamagedRecord(origin) from None
    if version != FORMAT:
        raise DamagedRecord(origin, f"has format {version}, and this version of monarch-hpc reads format {FORMAT}")
    return content


def read_json(path: Path) -> dict[str, Any] | None:
    try:
        return parse_json(path.read_bytes(), path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise DamagedRecord(path, f"cannot be read ({error.strerror})") from None


def _listing(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


@dataclass(frozen=True)
class Folder:
    """A folder of records, each known by a name."""

    path: Path

    def names(self) -> set[str]:
        # NFS remembers for a while that a file is missing. Listing its folder makes it look again.
        return {name.removesuffix(".json") for name in _listing(self.path)}

    def has(self, name: str) -> bool:
        return name in self.names()

    def read(self, name: str) -> dict[str, Any] | None:
        return read_json(self.path / f"{name}.json") if self.has(name) else None

    def load(self, name: str, kind: type[Any]) -> Any:
        """Return the record as the dataclass `kind`, or None."""
        content = self.read(name)
        try:
            return None if content is None else msgspec.convert(content, kind)
        except (msgspec.ValidationError, UnicodeError):
            raise DamagedRecord(self.path / f"{name}.json") from None

    def write(self, name: str, content: dict[str, Any] | None = None) -> None:
        write_json(self.path / f"{name}.json", content or {})

    def note(self, name: str, content: dict[str, Any] | None = None) -> bool:
        """Write a record if the store takes it, and say whether it did."""
        return _attempt(lambda: self.write(name, content))

    def remove(self, name: str) -> None:
        _attempt((self.path / f"{name}.json").unlink)


@dataclass
class ServerRecord:
    """What was asked for."""

    name: str
    meshes: str
    port: int = 0
    image: str = ""
    log: str = ""  # The job's own output.
    log_dir: str = ""
    batch: bool = False  # The controller runs in the job.
    leased: bool = False  # It ends when its owner stops renewing the lease.
    attachable: bool = True  # False for a plain script, which has no daemons but its own.
    notice: float | None = None
    created: Annotated[float, msgspec.Meta(ge=0, le=2**40)] = field(default_factory=time.time)

    def __post_init__(self) -> None:
        self.layout()

    @classmethod
    def of(cls, spec: JobSpec, log: str = "") -> ServerRecord:
        """Return what the store keeps of a job. That has neither `env` nor `setup`, which may hold secrets."""
        return cls(
            name=spec.name,
            meshes=format_meshes(spec.meshes),
            port=spec.port,
            image=spec.image,
            log=log,
            log_dir=spec.options.get("log_dir", ""),
            batch=bool(spec.script),
            leased=spec.leased or bool(spec.script),
            notice=spec.notice,
        )

    def layout(self) -> list[MeshRequest]:
        """Return the meshes in the order in which ranks are dealt to them."""
        return parse_meshes(self.meshes)


@dataclass
class HostRecord:
    mesh: str
    hostname: str
    url: Annotated[str, msgspec.Meta(pattern=r"^tcp://[][0-9a-f.:]{2,47}:[0-9]{1,5}$")]
    node: str  # SLURM's name for it.
    gpus: int


@dataclass
class Hosts:
    """Every daemon of one run, in rank order. Its record's presence means that the server is ready."""

    hosts: list[HostRecord]
    ranks_from: str
    why_not_mpi: str = ""
    step: str = ""


@dataclass
class End:
    state: Annotated[str, msgspec.Meta(pattern=r"^(SUCCEEDED|FAILED|CANCELLED|UNKNOWN)\Z")]
    reason: str = ""
    exit_code: int | None = None

    @classmethod
    def of_script(cls, status: int) -> End:
        return cls("FAILED" if status else "SUCCEEDED", f"the script exited with status {status}", status)


SCRIPT_ENDED = End("UNKNOWN", "the script has ended")


class Run(Folder):
    """One start of a server. A requeued job has several."""

    def end(self, end: End) -> None:
        """Record why the run ends. The first cause stands."""
        if not self.has("end"):
            self.note("end", asdict(end))

    def renew_lease(self) -> None:
        self.note("lease", {"time": time.time()})

    def add_process(self, pid: int) -> None:
        self.write(f"pid-{pid}", asdict(ProcessId.of(pid)))

    def processes(self) -> list[ProcessId]:
        return [self.load(name, ProcessId) for name in self.names() if name.startswith("pid-")]


class Server(Folder):
    """One server's folder, which need not exist yet."""

    @classmethod
    def at(cls, scheduler: str, server_id: str) -> Server:
        return cls(site(scheduler) / server_id)

    @property
    def scheduler(self) -> str:
        return self.path.parent.parent.name

    @property
    def id(self) -> str:
        return self.path.name

    @property
    def handle(self) -> str:
        return f"{self.scheduler}:///{self.id}"

    @property
    def job_id(self) -> str | None:
        return self.id.partition(".")[0] if self.scheduler == SLURM else None

    @property
    def owns_job(self) -> bool:
        """False for a local server, and for one on nodes that the user already held, whose id is `JOB.RANDOM`."""
        return self.job_id == self.id

    @property
    def key_file(self) -> Path:
        return self.path / "key"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    def run(self, restarts: int) -> Run:
        return Run(self.path / f"run-{restarts}")

    def runs(self) -> list[int]:
        return sorted(int(name[4:]) for name in self.names() if re.fullmatch("run-[0-9]+", name))

    def last_run(self) -> Run:
        return self.run(max(self.runs(), default=0))

    def record(self) -> ServerRecord | None:
        return self.load("server", ServerRecord)

    @writing()
    def register(self, record: ServerRecord) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            if record.log_dir:
                Path(record.log_dir, self.id).mkdir(mode=0o700, parents=True, exist_ok=True)
                self.logs.symlink_to(Path(record.log_dir, self.id))
            else:
                self.logs.mkdir()
        keys.make_key(self.key_file)
        self.write("server", asdict(record))

    def retire(self) -> None:
        """Move aside the folder of an earlier job that had this id."""
        with contextlib.suppress(FileNotFoundError):
            self.path.rename(self.path.with_name(f".{self.id}.{os.urandom(4).hex()}"))


def _cluster() -> str:
    """Return the cluster's name; while SLURM does not answer, the one that it last gave on this machine."""
    if "SLURM_JOB_ID" in os.environ and "SLURM_CLUSTER_NAME" in os.environ:
        return os.environ["SLURM_CLUSTER_NAME"]
    memory, machine = Folder(keys.home() / "machines"), socket.gethostname()
    known = {}
    with contextlib.suppress(DamagedRecord):
        known = memory.read(machine) or {}
    try:
        name = slurm.configuration().get("ClusterName", "unnamed")
    except slurm.SlurmError:
        if not isinstance(known.get("cluster"), str):
            raise
        return known["cluster"]
    if known.get("cluster") != name:
        memory.note(machine, {"cluster": name})
    return name


def home() -> Path:
    return keys.home()


def user_secret() -> bytes:
    return keys.read_key(keys.user_key())


def site(scheduler: str) -> Path:
    """Return the folder of this cluster's servers, or this machine's."""
    return keys.home() / scheduler / (_cluster() if scheduler == SLURM else socket.gethostname())


def servers(scheduler: str) -> list[Server]:
    folder = site(scheduler)
    return [Server(folder / name) for name in _listing(folder) if name[0] != "." and (folder / name).is_dir()]
