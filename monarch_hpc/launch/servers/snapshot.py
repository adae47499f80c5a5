"""The project as it is at submission, so that edits do not change a batch job. `runtime.snapshots` serves it."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from monarch_hpc.errors import UsageError
from monarch_hpc.launch import processes
from monarch_hpc.launch.servers.project_files import IGNORE_FILE, ProjectFiles
from monarch_hpc.launch.store import KEEP_SECONDS
from monarch_hpc.launch.store.status import say
from monarch_hpc.runtime.base import keys
from monarch_hpc.runtime.snapshots import activation, archive, disk, journal
from monarch_hpc.runtime.snapshots.view import View

_ARCHIVE = "files.zip"


def _copies() -> Path:
    return keys.home() / "code"


def _root(script: str) -> str:
    """Return the project: the working directory if the script is in it, or else the script's folder."""
    script, here = disk.resolved(script), os.getcwd()
    is_here = disk.is_within(script, here) and not Path.home().resolve().is_relative_to(here)
    return here if is_here else os.path.dirname(script)


def take(script: str, arguments: Sequence[str]) -> Path:
    """Return the new archive, which has a folder to itself."""
    root, path = _root(script), _copies() / os.urandom(6).hex() / _ARCHIVE
    try:
        project = ProjectFiles(root)
        path.parent.mkdir(parents=True)
        archive.write(str(path), root, project.ignored, project.files(script, arguments))
    except BaseException as error:
        shutil.rmtree(path.parent, ignore_errors=True)
        if isinstance(error, OSError):
            raise UsageError(f"Cannot copy the code into {path.parent}: {error}") from None
        raise
    if project.left_out:
        say(
            f"{root} holds more small files than a batch job copies, so the job reads {project.left_out} and others "
            f"as they are when it runs. List the folders of data and results in {IGNORE_FILE}."
        )
    return path


def forget_old_writes() -> None:
    """Delete the journal's records from before the oldest archive, since no job asks about those."""
    with contextlib.suppress(OSError):
        oldest = min((path.stat().st_mtime for path in _copies().glob(f"*/{_ARCHIVE}")), default=time.time())
        journal.Journal(str(_copies())).forget(oldest - 86400)


@contextlib.contextmanager
def _noted_as_running(book: journal.Journal, root: str, is_watched: bool) -> Iterator[None]:
    """Keep a record that a job runs in the project. A store that fails or stalls does not end the job."""
    ended, record = threading.Event(), ""

    def beat() -> None:
        while not ended.wait(journal.BEAT_SECONDS):
            with contextlib.suppress(OSError):
                journal.touch(record)
        with contextlib.suppress(OSError):
            book.end_run(record)

    thread = threading.Thread(target=beat, name="monarch-journal", daemon=True)
    with contextlib.suppress(OSError), processes.signals_held({*signal.valid_signals()}):
        record = book.begin_run(root)
        thread.start()  # It inherits the held signals, which leaves them to the main thread.
        if not is_watched:
            book.mark(root, journal.UNSEEN)
    try:
        yield
    finally:
        ended.set()
        if record:
            thread.join(3)


@contextlib.contextmanager
def running(path: str, env: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Surround a batch job's script. Yields its environment, which is `env` if there is no archive."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(UsageError):  # The script's Python then fails with that, and the job ends as usual.
            if path:
                view = View(path)
                with contextlib.suppress(OSError):
                    view.note_deletions()
                stack.enter_context(_noted_as_running(view.journal, view.root, is_watched=True))
        yield {**env, **(activation.variables(path, env) if path else {})}


def beside_batch_jobs(script: str) -> contextlib.AbstractContextManager[None]:
    """Surround a script that is no batch job, so that any which are queued do not take its output for edits."""
    with contextlib.suppress(OSError):
        if time.time() - _copies().stat().st_mtime < KEEP_SECONDS:
            return _noted_as_running(journal.Journal(str(_copies())), _root(script), is_watched=False)
    return contextlib.nullcontext()
