"""One format for the log lines of every process of a job."""

from __future__ import annotations

import logging
import os
import sys
import threading
from datetime import datetime
from pathlib import Path
from types import TracebackType

from monarch_hpc.errors import UsageError

_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")


class _Formatter(logging.Formatter):
    """Starts every line, those of a traceback too, with `I0627 12:00:01.123000 file.py:42] name:`."""

    def __init__(self, process_name: str | None) -> None:
        super().__init__()
        self._process_name = process_name

    def format(self, record: logging.LogRecord) -> str:
        letter = "VVIWEC"[min(max(record.levelno // 10, 0), 5)]
        when = datetime.fromtimestamp(record.created).strftime("%m%d %H:%M:%S.%f")
        start = f"{letter}{when} {record.filename}:{record.lineno}] {self._process_name or record.name}:"
        return "\n".join(f"{start} {line}" for line in super().format(record).split("\n"))


def _log_uncaught(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    logging.getLogger().error("Uncaught exception", exc_info=(kind, error, trace))


def _log_uncaught_in_thread(event: threading.ExceptHookArgs) -> None:
    if event.exc_value and event.exc_type is not SystemExit:
        _log_uncaught(event.exc_type, event.exc_value, event.exc_traceback)


def initialize_logging(process_name: str | None = None) -> None:
    """Send this process's log records and uncaught exceptions to stderr, or to a file.

    `TORCH_MONARCH_LOG_LEVEL` sets the level. With `TORCH_MONARCH_LOG_FOLDER`, the file is `NAME.log` there.
    """
    level = os.environ.get("TORCH_MONARCH_LOG_LEVEL", "").strip().upper() or "INFO"
    if not isinstance(logging.getLevelName(level), int):
        raise UsageError(f"TORCH_MONARCH_LOG_LEVEL is {level!r}. Use one of {', '.join(_LEVELS)}.")
    handler: logging.Handler = logging.StreamHandler()
    if folder := os.environ.get("TORCH_MONARCH_LOG_FOLDER"):
        Path(folder).mkdir(parents=True, exist_ok=True)
        name = (process_name or "monarch").replace("/", "_")
        handler = logging.FileHandler(Path(folder, f"{name}.log"), encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(_Formatter(process_name))
    root = logging.getLogger()
    for earlier in [one for one in root.handlers if isinstance(one.formatter, _Formatter)]:
        root.removeHandler(earlier)
        earlier.close()
    root.addHandler(handler)
    root.setLevel(level)
    sys.excepthook, threading.excepthook = _log_uncaught, _log_uncaught_in_thread
