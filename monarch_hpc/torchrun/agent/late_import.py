"""Preloading the part of torch that a script does not import itself, for restarts.

That part reads variables as it loads, and a script may set those at any time before. So it is preloaded only after
ranks have been seen to load it with none of them set, and if the script names none. A later rank that sets one all the
same has to start again.
"""

from __future__ import annotations

import re

from monarch_hpc.torchrun.agent.children import RankCommand
from monarch_hpc.torchrun.agent.preloaders import PreloaderHandle, Preloaders
from monarch_hpc.torchrun.preload.expressions import setting
from monarch_hpc.torchrun.worker.probe import LATE_MODULE

_READ_NATIVELY = re.compile("TORCH(?!ELASTIC|_NCCL_|_FR_)|TRITON")
_STEP = f"import {LATE_MODULE}  # Torch does, later."


class LateImports:
    def __init__(self, preloaders: Preloaders) -> None:
        self._preloaders, self._is_wanted = preloaders, False
        self._set_before: set[str] = set()
        self._set_after: set[str] = set()

    def on_import(self, command: RankCommand, local_rank: int) -> None:
        self._is_wanted = True
        self._preloaders.warm_up(command, local_rank, (_STEP,))

    def on_variable(self, parent: PreloaderHandle, name: str, value: str | None, has_imported: bool) -> bool:
        """Hear that a rank sets a variable, and say whether that is too late."""
        is_preloaded = _STEP in parent.steps
        if setting(name, value) in parent.steps or (is_preloaded and name in self._set_after):
            return False
        (self._set_after if has_imported else self._set_before).add(name)
        return is_preloaded and _matters(name, parent)

    async def best_of(self, parent: PreloaderHandle, command: RankCommand, local_rank: int) -> PreloaderHandle | None:
        if not (self._is_wanted and parent.state["lacks_late"]):
            return parent
        late = await self._preloaders.ready_for(command, local_rank, (_STEP,))
        expected = self._set_before | (self._preloaders.plan(command).settable - self._set_after)
        if late and not any(_matters(name, late) for name in expected):
            return late
        return await self._preloaders.ready_for(command, local_rank)


def _matters(name: str, late: PreloaderHandle) -> bool:
    return name in late.state["names"] or bool(_READ_NATIVELY.search(name))
