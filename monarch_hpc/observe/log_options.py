"""`ProcMesh.logging_option`."""

from __future__ import annotations

import logging
import math
import sys

from monarch_hpc.actor.procs.proc_mesh import ProcMesh, mesh_of, run_on
from monarch_hpc.runtime.calls import membership
from monarch_hpc.runtime.calls.future import Background, Future
from monarch_hpc.runtime.calls.messenger import NODE
from monarch_hpc.runtime.controller import console
from monarch_hpc.runtime.execution import cell
from monarch_hpc.shape import Shape


def _set_level(level: int) -> None:
    logging.getLogger().setLevel(level)
    if logging.lastResort:
        logging.lastResort.setLevel(level)
    sys.stdout.flush()
    sys.stderr.flush()
    cell.printed[0] = True  # So that all output until now reaches the controller before this answer.


def _forward(group: str, ranks: list[int], is_on: bool, window: float | None) -> None:
    console.choose(group, ranks, console.Forwarding(is_on, window))._result()


def apply(procs: ProcMesh, stream_to_client: bool, window: float | None, level: int) -> Future[None]:
    if not isinstance(level, int) or not 0 <= level <= 255:
        raise ValueError(f"Invalid logging level {level!r}. Give a number from 0 to 255, such as logging.INFO.")
    if window is not None and not (isinstance(window, int | float) and 0 <= window < math.inf):
        raise ValueError(f"aggregate_window_sec is a number of seconds, or None for no window, not {window!r}.")
    levels_set = run_on(procs, _set_level, level)

    def finish() -> None:
        levels_set._result()
        controller = mesh_of(membership.group_of_node(NODE.controller), Shape.of({}))
        ranks = procs._shape.ranks()
        run_on(controller, _forward, procs._group.id, ranks, bool(stream_to_client), window or None)._result()

    return Background("the procs to change their logging.", finish)
