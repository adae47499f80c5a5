"""Python drops a Ctrl-C that lands in a finalizer, and each distributed tensor has one. This raises it again."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NoReturn

from monarch_hpc.tensor.base.patches import Changes, wrapping
from monarch_hpc.tensor.engine.shards import Shard

_FINALIZER = Shard.__del__.__qualname__


def _interrupt(*_: object) -> NoReturn:
    raise KeyboardInterrupt  # That also ends the tracing.


def _keeping_interrupts(hook: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def on_unraisable(report: Any) -> Any:
        frame = sys._getframe().f_back
        is_ours = report.exc_type is KeyboardInterrupt and _FINALIZER in f"{report.object!r} {report.err_msg}"
        if not is_ours or frame is None or sys.gettrace() or frame.f_code is Shard.__del__.__code__:
            return hook(report)
        frame.f_trace = _interrupt  # It is called at the frame's next line, or as that returns.
        return sys.settrace(lambda *_: None)

    return on_unraisable


CHANGES = Changes(while_running=[wrapping(sys, "unraisablehook", _keeping_interrupts)])
