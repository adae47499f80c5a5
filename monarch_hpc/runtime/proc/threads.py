"""Has other threads call a function before they go on, for state that only a thread itself can set.

A thread that is blocked makes the call when it wakes, which may be never. So the wait must cost the others nothing.
"""

from __future__ import annotations

import ctypes
import sys
import threading
from collections.abc import Callable
from types import CodeType
from typing import Any

if sys.version_info >= (3, 12):

    def handle() -> int:
        """Return what `summon` knows this thread by."""
        return threading.get_ident()

    def summon(handles: list[int], action: Callable[[], None]) -> None:
        """Watch only the functions that these threads are in: a profile function would slow all code of all threads."""
        monitoring, events = sys.monitoring, sys.monitoring.events
        tool = next(number for number in (4, 3, 2, 1, 0) if monitoring.get_tool(number) is None)
        watched: dict[int, list[CodeType]] = {ident: [] for ident in handles}

        def on_event(*_: Any) -> None:
            if (codes := watched.pop(threading.get_ident(), None)) is None:
                return
            action()
            for code in codes:
                if not any(code in others for others in list(watched.values())):
                    monitoring.set_local_events(tool, code, events.NO_EVENTS)

        monitoring.use_tool_id(tool, "monarch")
        for event in (events.INSTRUCTION, events.PY_UNWIND):
            monitoring.register_callback(tool, event, on_event)
        monitoring.set_events(tool, events.PY_UNWIND)  # An exception leaves a function without running any of it.
        while True:  # They may move on meanwhile.
            tops = [(watched.get(ident), frame.f_code) for ident, frame in sys._current_frames().items()]
            missing = [(codes, code) for codes, code in tops if codes is not None and code not in codes]
            if not missing:
                return
            for codes, code in missing:
                codes.append(code)
                monitoring.set_local_events(tool, code, events.INSTRUCTION)

else:
    _Profiler = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
    _set_profile = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, _Profiler, ctypes.py_object)(
        ("_PyEval_SetProfile", ctypes.pythonapi)
    )
    handle = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))

    @_Profiler
    def _on_event(action: Callable[[], None], *_: Any) -> int:
        sys.setprofile(None)
        action()
        return 0

    def summon(handles: list[int], action: Callable[[], None]) -> None:
        """The threads must not end during this call. Each loses its profile function, if it has one."""
        for state in handles:
            _set_profile(state, _on_event, action)
