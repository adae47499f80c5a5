"""Job files. They are JSON: a kind, what was asked for, and the handle of what runs.

A job of a user's own class is a pickle in there. It is signed with the user's key, and unpickled only if that holds.
"""

from __future__ import annotations

import base64
import hmac
import json
import os
import pickle
import pkgutil
import sys
from pathlib import Path
from typing import Any

from monarch_hpc.errors import UsageError
from monarch_hpc.keywords import aliases
from monarch_hpc.launch import store
from monarch_hpc.launch.store import DamagedRecord, contexts
from monarch_hpc.launch.store.contexts import JOB_CACHE

KINDS = {"LocalJob": "servers", "ProcessJob": "servers", "SlurmJob": "servers", "SPMDJob": "spmd"}  # And their files.
_PICKLED = "pickled"


def running() -> store.Folder:
    """Return the marks of the users' own jobs that were created and not killed. All copies of a job share one."""
    return store.Folder(store.home() / "jobs")


def _signature(content: dict[str, Any]) -> str:
    signed = json.dumps(["job file", content["spec"], content["handle"]], sort_keys=True)
    return hmac.new(store.user_secret(), signed.encode(), "sha256").hexdigest()


def pickled(job: object, handle: str | None) -> dict[str, Any]:
    """Return the content of the file for a job of the user's own class."""
    kind = type(job)
    try:
        data = pickle.dumps(job, protocol=5)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UsageError(f"A {kind.__name__} cannot be saved, since it cannot be pickled: {error}.") from error
    file = Path(getattr(sys.modules.get(kind.__module__), "__file__", None) or "script").absolute()
    depth = kind.__module__.count(".") + (file.stem == "__init__")
    spec = {
        "class": f"{kind.__module__}.{kind.__qualname__}",
        "folder": str(file.parents[min(depth, len(file.parents) - 1)]),  # To import it from.
        "pickle": base64.b64encode(data).decode(),
    }
    content = {"kind": _PICKLED, "spec": spec, "handle": handle}
    return content | {"signature": _signature(content)}


def _unpickled(content: dict[str, Any], origin: Path) -> Any:
    if not hmac.compare_digest(content["signature"], _signature(content)):
        raise DamagedRecord(origin, f"was not signed with your key in {store.home()}, so it is not loaded")
    spec = content["spec"]
    if spec["folder"] not in sys.path:
        sys.path.append(spec["folder"])
    try:
        return pickle.loads(base64.b64decode(spec["pickle"]))
    except Exception as error:
        is_of_script = spec["class"].startswith("__main__.")
        advice = "Call its kill() from the script that defines it." if is_of_script else "Restore that class."
        raise UsageError(
            f"The job in {origin} is a {spec['class']}, which cannot load here: {error}. {advice}"
        ) from error


def write(path: Path, content: dict[str, Any]) -> None:
    mode = 0o600 if content["kind"] == _PICKLED else 0o666  # A user's own attributes may be secret.
    store.write_json(path, content, mode)


def _restored(content: dict[str, Any], origin: Path) -> Any:
    try:
        kind, handle = content["kind"], content["handle"] and str(content["handle"])
        if kind == _PICKLED:
            job = _unpickled(content, origin)
        else:
            job = pkgutil.resolve_name(f"{__package__}.{KINDS[kind]}:{kind}")(**content["spec"])
    except (KeyError, TypeError, ValueError) as error:
        if isinstance(error, UsageError) and content.get("kind") == _PICKLED:
            raise
        raise DamagedRecord(origin) from None
    job._on_load(handle)
    return job


def load_unless_over(path: Path) -> Any:
    """Return a file's job, or None. A job of the user's own class that was killed may no longer load, and need not."""
    content = store.read_json(path)
    if content is None or (content.get("kind") == _PICKLED and not running().has(str(content.get("handle")))):
        return None
    return _restored(content, path)


def job_loads(data: bytes | str) -> Any:
    """Return the job that `dumps` has saved."""
    origin = Path("given to job_loads")
    return _restored(store.parse_json(data, origin), origin)


@aliases(path="filename")
def job_load(filename: str | os.PathLike[str] = JOB_CACHE) -> Any:
    """Return the job that `dump` has saved; by default the one that `state()` has noted in the working directory."""
    path = contexts.job_file(filename)
    return _restored(store.parse_json(path.read_bytes(), path), path)
