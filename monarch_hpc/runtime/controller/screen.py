"""The thread that writes procs' output, so that a slow terminal holds up only the procs that print.

What an endpoint prints should show before its result does. So the I/O thread waits for each write, but only out of an
allowance that a flood or a stuck terminal soon uses up.
"""

from __future__ import annotations

import _thread
import contextlib
import io
import sys
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import TextIO

_MOST_ALLOWANCE, _SHARE_OF_TIME = 0.5, 0.05
_MOST_BACKLOG = 32 << 20
_HOLD = 0.1  # How long an unfinished line waits on a stream that was unbuffered.
_TEXT_BUFFER = 64 << 20


class Screen:
    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], object], int]] = SimpleQueue()
        self._progress = threading.Condition()
        self._backlog = 0
        self._is_started = False
        self._were_unbuffered: list[TextIO] = []
        self._allowance, self._counted = _MOST_ALLOWANCE, 0.0

    def start(self) -> None:
        """Call this early: no thread can start while the interpreter exits."""
        for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            self._share(stream)
        with self._progress:
            if not self._is_started:
                self._is_started = True
                # Jupyter ties the output of a `threading.Thread` to the cell that started it.
                _thread.start_new_thread(self._serve, ())

    def _share(self, stream: object) -> None:
        """Make a file safe for this thread and the program's to write to together.

        Unless it is line-buffered, our lines land inside the program's. And on Python 3.10 and 3.11, a text buffer that
        overflows drops what another thread writes meanwhile.
        """
        with contextlib.suppress(OSError, ValueError):  # It is closed or broken.
            if type(stream) is io.TextIOWrapper and stream._CHUNK_SIZE != _TEXT_BUFFER:  # type: ignore[attr-defined]
                if stream.write_through:
                    self._were_unbuffered.append(stream)
                stream.reconfigure(line_buffering=True, write_through=False)
                stream._CHUNK_SIZE = _TEXT_BUFFER  # type: ignore[attr-defined]

    @property
    def is_behind(self) -> bool:
        return self._backlog > 0

    def write(self, stream: TextIO, text: str) -> None:
        def write() -> None:
            # ipykernel 6 goes by a thread's number, which one that has ended may have had before.
            for ties in ("_thread_to_parent", "_thread_to_parent_header"):
                getattr(stream, ties, {}).pop(threading.get_ident(), None)
            encoding = getattr(stream, "encoding", None) or "utf-8"
            stream.write(text.encode(encoding, "replace").decode(encoding))
            stream.flush()

        if text:
            self.then(write, len(text))

    def then(self, job: Callable[[], object], size: int = 0) -> None:
        """Run a job once all before it is written."""
        with self._progress:
            self._progress.wait_for(lambda: self._backlog < _MOST_BACKLOG)
            self._backlog += (cost := size + 256)
        self._jobs.put((job, cost))

    def catch_up(self) -> None:
        """Wait for the writes, as far as the allowance goes."""
        began = time.monotonic()
        self._allowance = min(self._allowance + (began - self._counted) * _SHARE_OF_TIME, _MOST_ALLOWANCE)
        self.flush(max(self._allowance, 0))
        self._counted = time.monotonic()
        self._allowance -= self._counted - began

    def flush(self, timeout: float | None = None) -> None:
        with self._progress:
            self._progress.wait_for(lambda: not self._backlog, timeout)

    def _serve(self) -> None:
        while True:
            try:
                job, cost = self._jobs.get(timeout=_HOLD if self._were_unbuffered else None)
            except Empty:
                for stream in self._were_unbuffered:
                    with contextlib.suppress(OSError, ValueError):
                        stream.flush()
                continue
            with contextlib.suppress(Exception):  # A stream may be closed, full or anything that a user has put there.
                job()
            del job
            with self._progress:
                self._backlog -= cost
                self._progress.notify_all()
