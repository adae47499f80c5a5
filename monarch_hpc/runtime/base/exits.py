"""Tells a `SystemExit` that stands for an exception or a signal from a script's normal end. No exit hook can see it."""

from __future__ import annotations

import functools
import signal
import sys
import threading
import traceback
from typing import Any

was_abrupt = threading.Event()


class _Witness:
    """If its exception is dropped with no Python code running, that has ended the script."""

    def __del__(self) -> None:
        if sys._getframe().f_back is None:
            was_abrupt.set()


def abrupt(leaving: SystemExit) -> SystemExit:
    """Have the end be prompt if this exception brings it about."""
    vars(leaving)["_witness"] = _Witness()
    return leaving


def _is_in_signal_handler() -> bool:
    handlers = [getattr(signal.getsignal(number), "__code__", None) for number in (signal.SIGINT, signal.SIGTERM)]
    return any(frame.f_code in handlers for frame, _ in traceback.walk_stack(sys._getframe()))


def watch_sys_exit() -> None:
    """Hydra and click turn an exception into `sys.exit(1)`, and many scripts do the same with a signal."""
    usual = sys.exit

    @functools.wraps(usual)
    def exit(status: Any = None, /) -> Any:
        try:
            usual(status)
        except SystemExit as leaving:
            is_main = threading.current_thread() is threading.main_thread()
            if is_main and ((status and leaving.__context__) or _is_in_signal_handler()):
                abrupt(leaving)
            raise

    sys.exit = exit
