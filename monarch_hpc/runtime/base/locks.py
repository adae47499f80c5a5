"""A lock that Ctrl-C cannot leave held. See "Ctrl-C" in CONTRIBUTING.md."""

from __future__ import annotations

import _thread
import sys
from typing import Any

if sys.version_info < (3, 14):
    RLock: Any = _thread.RLock
else:

    class RLock(_thread.RLock):
        """Python 3.14 may raise an interrupt after a built-in `__enter__` and before the block that it guards."""

        def __enter__(self) -> None:
            taken: list[bool] = []
            try:
                taken.extend(map(self.acquire, (True,)))  # No Python runs between these two.
            except BaseException:
                if taken:
                    self.release()
                raise
