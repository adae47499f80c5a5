"""What a process keeps so that it can be looked into later: its latest spans and log records.

Every proc imports this, and every call touches it. Whatever reads the records is elsewhere, and loads on demand.
"""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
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
from monarch_hpc.runtime.calls.messenger import NODE, handles
from monarch_hpc.runtime.calls.supervision import Owner
from monarch_hpc.runtime.execution import context
from monarch_hpc.runtime.protocol import wire

SPANS_KEPT = 20_000
ENDPOINT, SPAN, LOG = "endpoint", "span", "log"
TRACING = "opentelemetry.trace"  # Until the program has imported this, it has no SDK to send spans to.

ThreadKey = tuple[int, str, int]  # An actor's identity and name, and a thread. Spans outlive the actor.

# Kind, name, thread key, beginning and end. A plain tuple is much quicker to make than a named one.
spans: deque[tuple[str, str, ThreadKey, float, float]] = deque(maxlen=SPANS_KEPT)
# Users' spans and concurrent endpoints that have not ended. Any other running endpoint is its cell's `current`.
open_spans: dict[int, tuple[str, str, ThreadKey, float]] = {}


def start() -> None:
    """Call this once the node has started."""
    # The daemon aims the signal at the I/O thread, where it cuts none of the user's system calls short.
    fd = os.open(system.stacks_file(NODE._folder, NODE.name), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    os.write(fd, b"%d\n" % (NODE.inbox._thread.native_id or 0))
    faulthandler.register(system.STACKS_SIGNAL, fd, all_threads=True)
    _mark_log_records()


context.when_started.append(start)


@handles(wire.InspectRequest)
def _on_look(look: wire.InspectRequest) -> None:
    inside = importlib.import_module("monarch_hpc.runtime.execution.introspection").look_inside(look.what)
    NODE.post(NODE.daemon, wire.InspectReply(look.port, NODE.name, wire.encode(inside)))


def thread_key() -> ThreadKey | None:
    """Return where this code runs, without starting a controller."""
    owner = context.current_if_started()
    return thread_key_of(owner) if owner else None


def thread_key_of(owner: Owner) -> ThreadKey:
    return id(owner), owner.lineage[-1][0], threading.get_ident()


def _mark_log_records() -> None:
    """Every record comes from the factory, whichever logger and handlers it is for."""
    make_record = logging.getLogRecordFactory()
    is_traced = os.environ.get("MONARCH_PYTHON_LOG_TRACING") != "0"

    def mark(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        with contextlib.suppress(Exception):  # A message that cannot be formatted is for the handler to report.
            # Formatters for structured logs take a dict as it is.
            if (
                not isinstance(record.msg, Mapping)
                and (text := str(record.msg))
                and (owner := context.current_if_started())
            ):
                path = owner.path
                if config.current["prefix_python_logs_with_actor"] and owner.id != "proc":
                    record.msg = f"[actor={path.replace('%', '%%') if record.args else path}] {text}"
                if is_traced:
                    _trace_log(
                        f"{record.levelname}: {text % record.args if record.args else text}"[:200], thread_key_of(owner)
                    )
        return record

    logging.setLogRecordFactory(mark)


def _trace_log(text: str, here: ThreadKey) -> None:
    now = time.monotonic()
    spans.append((LOG, text, here, now, now))
    if tracing := sys.modules.get(TRACING):
        tracing.get_current_span().add_event(text)
