"""Turning a snapshot on in a process, and in every Python that it starts for the same job."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from importlib.machinery import SourceFileLoader
from typing import Any

from monarch_hpc.errors import UsageError
from monarch_hpc.runtime import snapshots
from monarch_hpc.runtime.snapshots import ARCHIVE_VARIABLE, reads, startup_path
from monarch_hpc.runtime.snapshots.view import View
from monarch_hpc.runtime.snapshots.writes import Writes

_JOB_VARIABLE = "MONARCH_SNAPSHOT_JOB"


def _job(env: Mapping[str, str]) -> list[str]:
    """A job that this one submits inherits its variables, but has another value for one of these."""
    return [env.get("SLURM_JOB_ID", ""), env.get("MONARCH_SERVER", "")]


def variables(archive: str, env: Mapping[str, str]) -> dict[str, str]:
    """Return what to add to an environment, so that a Python in it uses the snapshot."""
    return {ARCHIVE_VARIABLE: archive, _JOB_VARIABLE: ",".join(_job(env)), **startup_path(env)}


def _activate(archive: str) -> None:
    if snapshots.active_archive:
        return
    view = View(archive)
    snapshots.active_archive, handlers = archive, Writes(view).handlers
    handlers["cpython.run_file"] = lambda path: _run_if_outdated(view, path)

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event in handlers:
            handlers[event](*args)

    vars(audit)["__cantrace__"] = True  # Or no debugger would work in a script that it runs.
    reads.install(view)
    sys.addaudithook(audit)


def in_proc(archive: str) -> None:
    """Use the spawner's snapshot. A host that was started by hand may not share the store."""
    try:
        _activate(archive)
        os.environ.update(variables(archive, os.environ))
    except UsageError:
        print(f"monarch: this host cannot read {archive}, so it gets the project as it is now.", file=sys.stderr)


def at_startup() -> None:
    pairs = zip(_job(os.environ), os.environ.get(_JOB_VARIABLE, "").split(","), strict=False)
    # Programs delete SLURM's variables to hide them from a library.
    if (archive := os.environ.get(ARCHIVE_VARIABLE)) and all(now in ("", then) for now, then in pairs):
        try:
            _activate(archive)
        except UsageError as error:  # Python would go on after any exception, and run other code than was submitted.
            print(f"monarch: {error}", file=sys.stderr, flush=True)
            os._exit(1)


def _run_if_outdated(view: View, path: str) -> None:
    """Run the submitted text of the script that Python is about to read in C, and exit."""
    if (source := view.content(path)) is None:
        return
    main = vars(sys.modules["__main__"])
    main.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    try:
        exec(compile(source, path, "exec", dont_inherit=True), main)
    except SystemExit:
        raise
    except BaseException as error:
        error.__traceback__ = trace = error.__traceback__ and error.__traceback__.tb_next
        vars(sys).update(last_exc=error, last_type=type(error), last_value=error, last_traceback=trace)
        sys.excepthook(type(error), error, trace)
        raise SystemExit(130 if isinstance(error, KeyboardInterrupt) else 1) from None
    raise SystemExit
