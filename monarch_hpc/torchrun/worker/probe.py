"""What a rank tells its agent: where it is, when asked, and the exception that ends it."""

from __future__ import annotations

import _thread
import contextlib
import faulthandler
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType, TracebackType
from typing import Any

from monarch_hpc.extension import system
from monarch_hpc.rendezvous import torch_client
from monarch_hpc.torchrun.worker.link import RankLink

# Torch imports this for the first optimizer, which takes as long as importing torch did.
LATE_MODULE = "torch._dynamo"
_LONGEST_TEXT, _DEEPEST_STACK, _MOST_THREADS, _MOST_SETTINGS = 16_000, 100, 4, 1000


def lacks_late_module() -> bool:
    return "torch" in sys.modules and LATE_MODULE not in sys.modules


class RankProbe:
    def __init__(self, link: RankLink, port: int, handlers: dict[str, Callable[..., object]]) -> None:
        self._link, self._port, self._handlers, self._pid = link, port, handlers, os.getpid()
        self._variables = set[tuple[bytes, bytes | None]]()
        self._late_importer = 0  # The variables that this thread sets are torch's, and not the script's.

    def start(self) -> None:
        self._handlers.update({"sys.excepthook": self._on_exception, "os.putenv": self._on_variable})
        self._handlers["os.unsetenv"] = self._on_variable
        if lacks_late_module():
            system.when_imported(LATE_MODULE, lambda _: None, self._importing_late)
        system.when_imported(torch_client.MODULE, lambda _: torch_client.allow_other_ports(self._port))
        faulthandler.register(system.STACKS_SIGNAL, dump := system.memory_file("stacks"), all_threads=True)
        # The script's signals must not go to this thread, and `threading` does not list it.
        before = signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {system.STACKS_SIGNAL})
        _thread.start_new_thread(self._answer, (dump,))
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def _tell(self, **message: Any) -> None:
        if os.getpid() == self._pid:  # A DataLoader's workers have the hooks too.
            self._link.send(**message)

    def _on_exception(self, _: object, kind: type, error: BaseException, trace: TracebackType | None) -> None:
        """Native code also has Python print exceptions that end nothing. Then there is a frame below the hook's."""
        hook = sys._getframe(1)
        if hook.f_back is None and _thread.get_ident() == threading.main_thread().ident:
            self._tell(raised="".join(traceback.format_exception(kind, error, trace))[-_LONGEST_TEXT:])

    def _on_variable(self, raw: bytes, value: bytes | None = None) -> None:
        if (
            (raw, value) not in self._variables
            and _thread.get_ident() != self._late_importer
            and os.environb.get(raw) != value
            and len(self._variables) < _MOST_SETTINGS
        ):
            self._variables.add((raw, value))
            self._tell(variable=os.fsdecode(raw), value=None if value is None else os.fsdecode(value)[:_LONGEST_TEXT])

    @contextlib.contextmanager
    def _importing_late(self) -> Iterator[None]:
        self._tell(late=True)
        self._late_importer = _thread.get_ident()
        try:
            yield
        finally:
            self._late_importer = 0

    def _answer(self, dump: int) -> None:
        self._link.send(thread=_thread.get_native_id(), dump=dump)
        while question := self._link.receive():
            handles, groups = _handled() if question["in_full"] else "", torch_client.process_groups()
            self._link.send(answer=question["ask"], threads=_stacks(), groups=groups, handles=handles)


def _handled() -> str:
    """Return the traceback of the exception for which the main thread is in an `except` or a `finally`."""
    found: Any = sys._current_exceptions().get(threading.main_thread().ident or 0)
    error = found[1] if isinstance(found, tuple) else found  # It is a tuple before Python 3.12.
    is_failure = error is not None and not (isinstance(error, SystemExit) and not error.code)
    return "".join(traceback.format_exception(error))[-_LONGEST_TEXT:] if is_failure else ""


def _stacks() -> list[tuple[str, list[tuple[str, int, str]]]]:
    """Return those of the threads that Python waits for, the main one first."""
    tops = sys._current_frames()
    threads = [thread for thread in threading.enumerate() if not thread.daemon and thread.ident in tops]
    threads.sort(key=lambda thread: thread is not threading.main_thread())
    return [(thread.name, _frames(tops[thread.ident or 0])) for thread in threads[:_MOST_THREADS]]


def _frames(top: FrameType) -> list[tuple[str, int, str]]:
    found = [(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in traceback.walk_stack(top)]
    return found[:_DEEPEST_STACK][::-1]
