"""What a working directory keeps under `.monarch`: its contexts, which are named slots for one job each.

context.json          the name of the active context, if another than `default` was ever chosen
job_state.pkl         the latest job of `default`. The name is Monarch's; the content is JSON
job_state.pkl.d/      every live job that was noted there
applied.json          the MODULE.ATTR that `monarch apply` was given
contexts/NAME/        the last three, for another context
"""

from __future__ import annotations

import glob
import os
import re
from pathlib import Path

from monarch_hpc.errors import UsageError
from monarch_hpc.launch.store import DamagedRecord, Folder, write_json

DEFAULT = "default"
JOB_CACHE = ".monarch/job_state.pkl"  # As an argument, it stands for the job file of the active context.
_ROOT = Path(JOB_CACHE).parent
_NAME = re.compile(r"\w[\w.-]{0,63}")


class JobContext(Folder):
    """One context's folder, which need not exist yet."""

    @classmethod
    def named(cls, name: str) -> JobContext:
        if not _NAME.fullmatch(name):
            raise UsageError(f"{name!r} cannot name a context. Use up to 64 letters, digits, dots and hyphens.")
        return cls(_ROOT if name == DEFAULT else _ROOT / "contexts" / name)

    @property
    def name(self) -> str:
        return DEFAULT if self.path == _ROOT else self.path.name

    @property
    def job_file(self) -> Path:
        return self.path / Path(JOB_CACHE).name

    def has_job(self) -> bool:
        """Say whether a job was ever started here, alive or not."""
        return os.path.exists(self.job_file) or os.path.exists(self.path / "applied.json")

    def applied(self) -> str | None:
        """Return the name of the job object that was applied. To use it is to run code, so it must be the user's."""
        if (record := self.read("applied")) is None:
            return None
        facts = (path := self.path / "applied.json").lstat()
        if facts.st_uid != os.getuid() or facts.st_mode & 0o022:
            raise DamagedRecord(path, "could have been written by another user")
        return _text(record, "job", path)

    def remember(self, reference: str) -> None:
        write_json(self.path / "applied.json", {"job": reference}, mode=0o644)


def _text(record: dict[str, object], key: str, path: Path) -> str:
    if not isinstance(text := record.get(key), str):
        raise DamagedRecord(path)
    return text


def names() -> list[str]:
    found = (Path(folder).name for folder in glob.glob(f"{_ROOT}/contexts/*/"))
    return [DEFAULT, *sorted(filter(_NAME.fullmatch, found))]


def active() -> JobContext:
    record = Folder(_ROOT).read("context")
    return JobContext.named(DEFAULT if record is None else _text(record, "name", _ROOT / "context.json"))


def activate(context: JobContext) -> None:
    Folder(_ROOT).write("context", {"name": context.name})


def job_file(path: str | os.PathLike[str]) -> Path:
    """Return the file that an argument such as `cached_path` means."""
    return (active().job_file if path == JOB_CACHE else Path(path)).absolute()
