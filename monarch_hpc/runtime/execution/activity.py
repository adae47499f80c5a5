"""What a process keeps so that it can be looked into later: its latest spans and log records.

Every call touches this. `introspection.py` reads the records.
"""

from __future__ import annotations

import contextlib
import faulthandler
import logging
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from monarch_hpc import config
from monarch_hpc.runtime.base import system
from monarch_hpc.runtime.calls import context
from monarch_hpc.runtime.calls.supervision import Owner
from monarch_hpc.runtime.messaging.messenger import Messenger

SPANS_KEPT = 20_000
ENDPOINT, SPAN, LOG = "endpoint", "span", "log"
TRACING = "opentelemetry.trace"  # Until the program has imported this, it has no SDK to send spans to.

ThreadKey = tuple[int, str, int]  # An actor's identity and name, and a thread. Spans outlive the actor.


def thread_key_of(owner: Owner) -> ThreadKey:
    return id(owner), owner.lineage[-1][0], threading.get_ident()


def dump_stacks_on_signal(messenger: Messenger) -> None:
    """The daemon aims the signal at the I/O thread, where it cuts none of the user's system calls short."""
    fd = os.open(system.stacks_file(messenger.folder, messenger.name), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    os.write(fd, b"%d\n" % (messenger.inbox.thread.native_id or 0))
    faulthandler.register(system.STACKS_SIGNAL, fd, all_threads=True)


class SpanLog:
    def __init__(self) -> None:
        self.traces_logs = False
        # Kind, name, thread key, beginning and end. A plain tuple is much quicker to make than a named one.
        self.spans: deque[tuple[str, str, ThreadKey, float, float]] = deque(maxlen=SPANS_KEPT)
        # Users' spans and concurrent endpoints that have not ended. Any other running endpoint is its cell's `current`.
        self.open: dict[int, tuple[str, str, ThreadKey, float]] = {}

    def mark_log_records(self) -> None:
        """Every record comes from the factory, whichever logger and handlers it is for."""
        make_record = logging.getLogRecordFactory()
        self.traces_logs = os.environ.get("MONARCH_PYTHON_LOG_TRACING") != "0"

        def mark(*args: Any, **kwargs: Any) -> logging.LogRecord:
            record = make_record(*args, **kwargs)
            with contextlib.suppress(Exception):  # A message that cannot be formatted is for the handler to report.
                # Formatters for structured logs take a dict as it is.
                text = "" if isinstance(record.msg, Mapping) else str(record.msg)
                if text and (owner := context.current_if_started()):
                    path = owner.path
                    if config.current["prefix_python_logs_with_actor"] and owner.id != "proc":
                        record.msg = f"[actor={path.replace('%', '%%') if record.args else path}] {text}"
                    if self.traces_logs:
                        self.trace_log(record.levelname, text % record.args if record.args else text, owner)
            return record

        logging.setLogRecordFactory(mark)

    def trace_log(self, level: str, message: str, owner: Owner) -> None:
        now, text = time.monotonic(), f"{level}: {message}"[:200]
        self.spans.append((LOG, text, thread_key_of(owner), now, now))
        if tracing := sys.modules.get(TRACING):
            tracing.get_current_span().add_event(text)
