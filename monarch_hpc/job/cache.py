"""The cache through which a rerun finds its job: a job file for the latest job, and a folder with all live ones."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from monarch_hpc.errors import UsageError
from monarch_hpc.job import files
from monarch_hpc.launch.store import status


def folder_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.d")


def note(job: Any, path: Path) -> None:
    job.dump(folder_of(path) / (re.sub(r"\W+", "-", job.apply_id or "") + ".json"))


def live_jobs(path: Path) -> list[Any]:
    """Return the cache's live jobs, the latest first, and forget those that have ended."""
    found: dict[str | None, Any] = {}
    for file in [path, *sorted(folder_of(path).glob("*.json"))]:
        try:
            cached = files.load_unless_over(file)
        except UsageError as error:
            status.say(f"{error} Its job is left as it is.")
            continue
        if cached is not None and cached.apply_id not in found:
            found[cached.apply_id] = cached if cached.active else None
        is_live = cached is not None and found[cached.apply_id] is not None
        if not is_live and file != path:
            file.unlink(missing_ok=True)
        elif is_live and file == path:  # It may come from `dump`, or from a version that kept no folder.
            note(cached, path)
    return [job for job in found.values() if job is not None]


def _can_run(cached: Any, spec: Any) -> bool:
    try:
        return cached.can_run(spec)
    except AttributeError:  # It has taken a job of another class for one of its own.
        if isinstance(spec, type(cached)):
            raise
        return False


def reuse_or_clear(spec: Any, path: Path) -> Any:
    """Return a live job of the cache that can run `spec`. If there is none, end its jobs that are not in use."""
    jobs = live_jobs(path)
    for cached in jobs:
        if _can_run(cached, spec):
            return cached
    for cached in jobs:
        cached._make_way()
    return None
